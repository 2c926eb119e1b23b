"""Interprets the `--fault-*` options.

Under xdist, a worker takes from its controller whatever must be the same everywhere, such as the seed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import pytest

if TYPE_CHECKING:
    from faultlab.scenario import AuditFlags, SandboxFlags, Scenario

MARKER = "faultlab"
INPUT = "faultlab"  # the key in xdist's `workerinput`

_SEED = pytest.StashKey[int]()


class Share(NamedTuple):
    """The part of a search that one test carries out.

    A sweep or a hunt has as many shares as xdist has workers, and every worker collects the same tests for
    them. An audit has one for each question.
    """

    kind: str
    number: int  # from 0
    of: int
    is_question: bool = False  # `kind` is then a question of an audit

    def __str__(self) -> str:
        return self.kind if self.of == 1 else f"{self.kind}-{self.number + 1}of{self.of}"


def refuse(message: str) -> NoReturn:
    """Stop pytest with the exit code that the `faultlab` command has for bad input."""
    pytest.exit(message, 2)


def is_any_given(config: pytest.Config) -> bool:
    """Return whether the command line or the project's settings ask anything of faultlab."""
    values = (value for name, value in vars(config.option).items() if name.startswith("fault_"))
    is_given = any(value is not False and value not in (None, []) for value in values)
    return is_given or bool(config.getini("fault_scenarios"))


def is_verbose(config: pytest.Config) -> bool:
    return config.get_verbosity() > 0


def shares(config: pytest.Config, cases: Iterable[Scenario]) -> list[Share]:
    """Return the shares of all searches that the options ask for in any of these cases, which may be none."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    asked = {"sweep": config.getoption("fault_sweep"), "hunt": config.getoption("fault_hunt") is not None}
    found = [Share(kind, number, workers) for kind in asked if asked[kind] for number in range(workers)]
    if config.getoption("fault_audit"):
        from faultlab.audit.questions import QUESTIONS, questions_of

        asked_of_any = {name for case in cases for name in questions_of(audit_flags(config).apply(case))}
        found += [Share(name, 0, 1, is_question=True) for name in QUESTIONS if name in asked_of_any]
    return found


def from_controller(config: pytest.Config) -> dict[str, Any]:
    return dict(getattr(config, "workerinput", {}).get(INPUT, {}))


def session_seed(config: pytest.Config) -> int:
    drawn = from_controller(config).get("seed", int.from_bytes(os.urandom(4), "big") >> 1)
    given: int | None = config.getoption("fault_seed")
    return config.stash.setdefault(_SEED, drawn) if given is None else given


def seed_for(config: pytest.Config, scenario_seed: int | None) -> int:
    """Return the value of `--fault-seed`, or else the scenario's seed, or else the session's random one."""
    if scenario_seed is not None and config.getoption("fault_seed") is None:
        return scenario_seed
    return session_seed(config)


def out_folder(config: pytest.Config) -> Path:
    from faultlab.history.folders import DEFAULT_OUT

    if given := config.getoption("fault_out"):
        return config.invocation_params.dir / on_this_host(config, given)
    return config.rootpath / DEFAULT_OUT


def sandbox_flags(config: pytest.Config) -> SandboxFlags:
    """Return the sandbox's options, or stop pytest if one has a bad value."""
    from faultlab.scenario import SandboxFlags, ScenarioError

    try:
        return SandboxFlags.parse(
            [on_this_host(config, path) for path in config.getoption("fault_allow_write")],
            config.getoption("fault_allow_network"),
            off=config.getoption("fault_no_sandbox"),
            prefix="--fault-",
            here=str(config.invocation_params.dir),
        )
    except ScenarioError as error:
        refuse(str(error))


def audit_flags(config: pytest.Config) -> AuditFlags:
    """Return the audit's options, or stop pytest if one has a bad value."""
    from faultlab.audit.questions import questions_in
    from faultlab.scenario import AuditFlags, ScenarioError

    keys = ("resume", "saves", "storage", "scheduler", "for", "strict")
    values = {key: config.getoption(f"fault_{key}") for key in keys}
    try:
        flags = AuditFlags.parse(values | {"only": config.getoption("fault_only") or None}, prefix="--fault-")
        questions_in(flags.settings.only, "--fault-only")
    except ScenarioError as error:
        refuse(str(error))
    return flags


def cluster_keys(config: pytest.Config) -> dict[str, Any]:
    """Return the scenario keys that `--fault-nodes`, `--fault-storage` and `--fault-scheduler` replace."""
    given = {key: config.getoption(f"fault_{key}") for key in ("nodes", "storage", "scheduler")}
    return {key: value for key, value in given.items() if value}


def scratch_folders(config: pytest.Config) -> list[Path]:
    """Return pytest's base temporary folder, which counts as a run's own in the sandbox."""
    factory = getattr(config, "_tmp_path_factory", None)  # It is missing with `-p no:tmpdir`.
    return [factory.getbasetemp()] if factory else []


def with_own_flags(refusal: str) -> str:
    """Return a message of the sandbox with the flags that it names spelled as pytest's options."""
    return re.sub(r"(?<![\w/-])--(?:(allow-(?:write|network)) |(no-sandbox))", _own_flag, refusal)


def _own_flag(flag: re.Match[str]) -> str:
    return f"--fault-{flag[1]}=" if flag[1] else f"--fault-{flag[2]}"


def on_this_host(config: pytest.Config, path: str) -> str:
    """Translate a path below the controller's root folder for a worker that has a root folder of its own."""
    controller = from_controller(config)
    if not controller.get("is_remote"):
        return path
    there, root = Path(os.path.normpath(os.path.join(controller["cwd"], path))), controller["root"]
    return str(config.rootpath / there.relative_to(root)) if there.is_relative_to(root) else path
