"""`completion`, `divergence` and `finite` where the scenario does not name them."""

import pytest

from faultlab.checks import judge, needs_fault_free_runs
from faultlab.history.model import History
from faultlab.scenario import Scenario
from tests.checks.judging import only, passes
from tests.checks.training import KILL, TrainingStory
from tests.history.builder import CLOSED, Story

RAISE = {"do": "raise", "rank": 1, "at": "step"}
PREEMPT = {"do": "preempt", "rank": 1, "at": "step"}
CORRUPT = {"do": "corrupt", "rank": 1, "at": "step"}


def scenario(*faults, **keys):
    return Scenario(**{"run": "train.py", "faults": list(faults)} | keys)


def judged(story, *faults, baselines=2, **keys):
    fault_free = [TrainingStory().train().history() for _ in range(baselines)]
    return judge(scenario(*faults, **keys), History([story.launch()], fault_free))


def needs_runs(story, *faults, **keys):
    return needs_fault_free_runs(scenario(*faults, **keys), story.history(), trains_or_saves=False)


def stops_early():
    """Return a job that exits 0 after the third of its four steps. Its last save is from the second."""
    story = TrainingStory().train(last=3)
    story.fault(0, 1, at="step")
    return story


def test_success_with_work_undone_fails():
    assert needs_runs(stops_early(), RAISE)
    assert only(judged(stops_early(), RAISE), "completion").code == "false-success"


def test_a_job_that_recovers_is_listed_as_checked():
    judgement = judged(stops_early().train(first=4), RAISE)
    assert passes(judgement)
    assert {"outcome", "hang", "completion"} <= set(judgement.checked)


@pytest.mark.parametrize(
    ("fault", "expect"),
    [
        (RAISE, {"complete_on_success": False}),
        (RAISE, {"ignore": ["completion"]}),
        (RAISE, {"ranks": {"all": {"exit": 0}}}),
        ({"do": "delay", "rank": 1, "at": "step", "duration": 1}, {}),
        ({"do": "skip", "rank": 1, "at": "step"}, {}),
        ({"do": "exit", "rank": 1, "at": "step", "code": 0}, {}),
    ],
)
def test_a_success_that_needs_no_proof_costs_no_run(fault, expect):
    assert not needs_runs(stops_early(), fault, expect=expect)
    judgement = judged(stops_early(), fault, baselines=0, expect=expect)
    assert passes(judgement)
    assert ("completion" in judgement.checked, judgement.notes) == (False, ())


@pytest.mark.parametrize("fault", [PREEMPT, CORRUPT])
def test_a_job_may_stop_early_only_if_it_saves(fault):
    assert only(judged(stops_early(), fault), "completion")
    story = stops_early()
    story.save(3)
    assert not needs_runs(story, fault)
    assert not judged(story, fault).findings


def test_a_success_that_outcome_forbids_is_one_finding():
    judgement = judged(stops_early(), RAISE, expect={"ranks": {0: {"exit": "nonzero"}}})
    assert [finding.check for finding in judgement.findings] == ["outcome"]


def test_a_save_does_not_excuse_a_swallowed_error():
    story = stops_early()
    story.save(3)
    assert only(judged(story, RAISE), "completion")


def test_a_survivor_that_hides_the_death_of_its_peer_fails():
    story = stops_early()
    story.exit(1, signal="SIGKILL")
    story.finish(story.block(0, "all_reduce"), error=CLOSED)
    finding = only(judged(story, KILL), "completion")
    assert (finding.ranks, "rank 0 reported success, but ckpt-4" in finding.message) == ((0,), True)


def test_a_survivor_that_saw_no_error_claims_nothing():
    story = stops_early()
    story.exit(1, signal="SIGKILL")
    assert not needs_runs(story, KILL)


def test_a_function_may_catch_its_own_faults_but_not_those_of_a_search():
    assert not needs_runs(stops_early(), RAISE, run="train.py:main")
    assert passes(judged(stops_early(), RAISE, run="train.py:main"))
    assert only(judged(stops_early(), RAISE, run="train.py:main", sandbox=True), "completion")


def test_no_run_is_made_among_the_users_files(tmp_path):
    assert not needs_runs(stops_early(), RAISE, cwd=tmp_path)
    assert needs_runs(stops_early(), RAISE, cwd=tmp_path, copy_cwd=True)
    story = stops_early()
    story.write("/data/model.pt", weight="3")
    assert not needs_runs(story, RAISE)
    judgement = judged(story, RAISE, baselines=0)
    assert passes(judgement)
    assert "completion was not checked: the job writes /data/model.pt" in judgement.notes[0]


def test_fault_free_runs_that_fail_leave_a_note():
    failing = TrainingStory().train()
    failing.exit(0, 1)
    judgement = judge(scenario(RAISE), History([stops_early().launch()], [failing.history()]))
    assert passes(judgement)
    assert judgement.notes[0].startswith("completion was not checked")


def spoiled():
    story = TrainingStory()
    story.step(1, non_finite="NaN")
    return story


def diverged():
    story = TrainingStory().train(last=1)
    story.step(2, weights=["a", "b"])
    return story


def test_replicas_and_weights_are_checked():
    assert only(judged(diverged()), "divergence")
    assert only(judged(spoiled()), "finite")
    assert passes(judged(diverged(), expect={"replicas_agree": False}))
    assert passes(judged(spoiled(), expect={"ignore": ["finite"]}))


def test_a_program_with_no_weights_lists_only_the_other_checks():
    judgement = judged(Story(), baselines=0)
    assert passes(judgement)
    assert judgement.checked == ("mismatch", "hang", "outcome", "cleanup", "leak")


def test_a_run_of_an_earlier_release_gets_only_what_it_asked_for():
    story = spoiled()
    del story.events[0]["defaults"]
    assert passes(judged(story))
    assert only(judged(story, expect={"finite": True}), "finite")
