import os

import pytest

from faultlab import RunFailed
from faultlab.report.terminal.run_report import describe_case
from faultlab.search.repeat import Tally
from tests.search.searching import case_of, run_folders
from tests.support import fault


def repeated(case, runs, **options):
    tally = Tally(case, runs, **options)
    tally.run()
    return tally


def test_failures_are_counted_by_signature_and_passing_runs_are_pruned(tmp_path):
    (work := tmp_path / "work").mkdir()
    tally = repeated(case_of("every_other_run", tmp_path / "out", cwd=str(work)), 6)
    report = describe_case(tally).plain
    assert "3 of 6 runs failed: 50% (95% interval: 19% to 81%)" in report
    assert "2x rank 0 raised KeyError: 'run 1'" in report
    assert "1x rank 0 raised ValueError: run 3" in report
    assert [folder.name for folder in run_folders(tmp_path / "out")] == ["0001", "0002", "0004", "0006"]


def test_invalid_runs_give_no_bound(tmp_path):
    tally = repeated(case_of("healthy", tmp_path, faults=[{"do": "kill", "rank": 0, "at": "send"}]), 2)
    report = describe_case(tally).plain
    assert "2 more with the verdict invalid" in report
    assert "failure rate" not in report


def test_pruning_does_not_cost_new_baselines(tmp_path):
    (work := tmp_path / "work").mkdir()
    case = case_of("saves", tmp_path / "out", cwd=str(work), expect={"same_as_baseline": ["result"]})
    assert repeated(case, 3).counts == {"pass": 3}
    assert len(list(work.glob("state-0-*"))) == 2 * (3 + 2)  # ranks, runs and baselines
    assert len(run_folders(tmp_path / "out")) == 1


def crash():
    raise KeyError("typo")


def test_a_known_bug_is_not_shown_by_a_run_whose_fault_never_fired(lab):
    keys = {"ranks": 1, "known_bug": {"fails": "outcome"}}
    assert lab.run(crash, faults=[fault("delay", 0, "start", duration=0)], **keys).verdict == "fail"
    for idle in (fault("kill", 0), fault("abort", 0, "start", via="faultlab")):
        with pytest.raises(RunFailed, match="proves nothing, as a fault did not take place"):
            lab.run(crash, faults=[idle], **keys)


def test_each_strict_bug_must_show_in_some_launch(lab):
    def crash_once():
        if not os.path.exists("crashed"):
            os.mkdir("crashed")
            crash()

    bug = {"fails": "outcome"}
    assert lab.run(crash_once, ranks=1, known_bug=bug, then=[{"env": {}}]).findings
    with pytest.raises(RunFailed, match="did not show"):
        lab.run(crash_once, ranks=1, known_bug=bug, then=[{"known_bug": {"fails": "hang"}}])
