"""Every scenario under scenarios/ ends as it says, and no shortcut for speed changes how it ends."""

import importlib.util
import os

import pytest

from faultlab.report.terminal.cases import describe_case
from faultlab.scenario import find, load
from tests.support import ROOT

EXTRAS = {name: name for name in ("lightning", "accelerate", "torchft", "deepspeed")} | {
    "trainer": "transformers"
}
# CI has these in the slow set with the rest, so that none runs more than twice there.
IN_THE_DEFAULT_SUITE = set() if os.environ.get("CI") else {"forced_exit", "peer_death", "error_handlers"}
# What these find depends on which process is first. They run once, as they are written.
RACES = {
    "exit_right_after_init",
    "lazy_connect_ignores_timeout",
    "restart_race",
    "stale_filestore",
    "torchrun_restart_stale_keys",
}
COLD_START_S = 10


def cases():
    for path in find([ROOT / "scenarios"]):
        for case in load(path, check_files=False):
            is_slow = path.parent.name not in IN_THE_DEFAULT_SUITE
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(case, is_slow, id=f"{path.parent.name}/{case.name}", marks=marks)


def unmatched_causes(run, other):
    """Of two waits with one timeout, either can fail first, and so be the cause of the other."""
    causes = {finding.signature for finding in run.findings if not finding.consequence}
    return causes - {finding.signature for finding in other.findings}


@pytest.mark.parametrize(("case", "both_ways"), list(cases()))
def test_scenario(lab, case, both_ways):
    for extra in EXTRAS.keys() & set(case.tags):
        if not (importlib.util.find_spec(EXTRAS[extra]) or os.environ.get("CI")):
            pytest.skip(f"needs faultlab[{extra}]")
    verdicts = {"pass"} if case.known_bug is None else {"fail"} if case.known_bug.strict else {"fail", "pass"}
    if case.source.stem in RACES:
        assert lab.run(case).verdict in verdicts
        return
    warm = lab._case(case.replace(start_method="warm", clock="virtual"), None)
    tally = lab._run_case(warm)
    assert tally.outcome in ("pass", "known"), describe_case(tally).plain
    fast = tally.deciding
    assert fast.verdict in verdicts
    if both_ways:  # as a variant, the cold run is also held to the warm baselines
        keys = {"start_method": "cold", "clock": "real", "time_limit": case.time_limit + COLD_START_S}
        slow = warm.run(variant=warm.scenario.replace(**keys))
        assert slow.verdict == fast.verdict, (slow.reasons, slow.findings)
        assert unmatched_causes(slow, fast) == unmatched_causes(fast, slow) == set()
