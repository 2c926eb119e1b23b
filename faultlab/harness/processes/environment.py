"""The environment of the processes that faultlab starts."""

from __future__ import annotations

import os
import sys

from faultlab.adapters.torchrun import PLACEMENT_VARIABLES, worker_variables
from faultlab.harness.spec import LaunchSpec
from faultlab.protocol.plan import SITE_FOLDER
from faultlab.system.loopback import LOOPBACK

# A harness that is itself inside a job must not pass its place on; and pytest's changes with each test.
_NOT_INHERITED = ("FAULTLAB_", "TORCHELASTIC_", "PYTEST_CURRENT_TEST")  # prefixes
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}  # as under torchrun
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def shared(spec: LaunchSpec) -> dict[str, str]:
    """What is the same in every run, and so can be a warm parent's."""
    env = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(_NOT_INHERITED) and k not in PLACEMENT_VARIABLES
    }
    env = _DEFAULTS | env | _ON_LOOPBACK
    # So that `python` and `torchrun` are those of the environment that faultlab runs in.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    if path := env.get("PYTHONPATH"):  # the working folder is about to change
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    return env | {name: text for name, text in spec.env.items() if "${" not in text}


def own(spec: LaunchSpec, rank: int | None) -> dict[str, str]:
    """What depends on the run or the rank."""
    filled = {name: spec.fill(text, rank) for name, text in spec.env.items() if "${" in text}
    return {"PWD": spec.settings.workdir} | filled


def as_under_torchrun(spec: LaunchSpec, rank: int) -> dict[str, str]:
    port = spec.settings.store_port
    variables = worker_variables(rank, spec.ranks, LOOPBACK, port, agent_store=spec.external_store)
    return {name: text for name, text in variables.items() if name not in spec.env}


def observed(env: dict[str, str]) -> dict[str, str]:
    """With faultlab's `sitecustomize`, through which a new interpreter comes to be observed."""
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [SITE_FOLDER, env.get("PYTHONPATH")]))}
