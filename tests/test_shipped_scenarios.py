"""Every scenario under scenarios/ ends as it says, and no shortcut for speed changes how it ends."""

import importlib.util
import os

import pytest
import torch.distributed as dist

from faultlab.scenario import load
from faultlab.scenario.loader import find
from faultlab.search.repeat import outcome_of
from tests.support import ROOT

EXTRAS = {name: name for name in ("lightning", "accelerate", "torchft", "deepspeed")} | {
    "trainer": "transformers"
}
# CI has these in the slow set with the rest, so that none runs more than twice there.
IN_THE_DEFAULT_SUITE = set() if os.environ.get("CI") else {"forced_exit", "peer_death", "error_handlers"}
# Whether these show their bug depends on a race, so two runs of one cannot be compared.
RACES = {
    "exit-right-after-init",  # The order of two random ports decides which rank dials.
    "killed-during-reconfigure",  # That order decides how the survivors fail, too.
    "lazy-connect-ignores-timeout",  # That order also decides whether the survivor is the listener.
    "stale-filestore",  # It also decides whether any rank dials an old address.
    "torchrun-restart-race",  # A new worker may read an address before or after its peer has replaced it.
    "torchrun-restart-stale-keys",  # This is the same race.
}
# This always shows its bug, but both ranks wait with the same timeout, and the first to fail is the cause.
RACE_FOR_THE_CAUSE = "init-retry-out-of-step"
COLD_START_S = 10


def cases():
    for path in find([ROOT / "scenarios"]):
        for case in load(path, check_files=False):
            is_slow = path.parent.name not in IN_THE_DEFAULT_SUITE
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(case, is_slow, id=f"{path.parent.name}/{case.name}", marks=marks)


def causes(run):
    return {finding.signature for finding in run.findings if not finding.consequence}


@pytest.fixture(scope="module")
def cold_cases():
    """The cold runs of one program share their baselines, which take most of their time."""
    return {}


@pytest.mark.parametrize(("case", "both_ways"), list(cases()))
def test_scenario(lab, cold_cases, case, both_ways):
    for extra in EXTRAS.keys() & set(case.tags):
        if not (importlib.util.find_spec(EXTRAS[extra]) or os.environ.get("CI")):
            pytest.skip(f"needs faultlab[{extra}]")
    if "reconfigure" in case.tags and not hasattr(dist, "_reconfigure"):
        pytest.skip("needs torch 2.14 or later; `make test-cuda` runs it")
    verdicts = {"pass"} if case.known_bug is None else {"fail"} if case.known_bug.strict else {"fail", "pass"}
    if case.name == "lazy-connect-ignores-timeout":
        # Each run that shows this bug takes 10 s, so the real clock gets only as many as it needs.
        assert lab.run(case.replace(clock="virtual")).verdict == "fail"
        runs = (lab.run(case.replace(repeat=1), check=False) for _ in range(case.repeat))
        assert any(outcome_of(run) == "known" for run in runs)
        return
    if case.name in RACES:
        assert lab.run(case).verdict in verdicts
        return
    warm = lab.run(case.replace(start_method="warm", clock="virtual"))
    assert warm.verdict in verdicts
    if both_ways:
        keys = {"start_method": "cold", "preload": (), "clock": "real"}
        cold_case = lab._case(case.replace(**keys, time_limit=case.time_limit + COLD_START_S), None)
        cold = cold_cases.setdefault(case.program_keys, cold_case).run(variant=cold_case.scenario)
        assert outcome_of(cold) == outcome_of(warm), (cold.reasons, cold.findings)
        if case.name != RACE_FOR_THE_CAUSE:
            assert causes(cold) == causes(warm)
