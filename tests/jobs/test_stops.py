"""`stop_after`, on real ranks."""

import pytest

from faultlab import Scenario
from faultlab.checks.verdict import END_NOT_TESTED
from faultlab.runner.case import Case
from faultlab.training.model import Training
from tests.jobs.helpers import TORCHRUN, program
from tests.support import fault

ENDLESS = program("endless.py")
KILL = fault("kill", at="step", nth=7)
FULL_DISK = fault("io_error", 0, "write:state.tmp", nth=3, bytes=100)
STOP = 13
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def case_of(out, **keys):
    keys = {"stop_after": {"steps": STOP}, "time_limit": 300} | keys
    return Case(Scenario(**keys if "command" in keys else {"run": ENDLESS, **keys}), out=out)


@pytest.fixture(scope="module")
def trainer(out):
    return case_of(out, preload="torch._dynamo")


def env_of(way):
    """A variable with a placeholder is set after the fork, so it needs no warm parent of its own."""
    return {"WAY": way + ":${workdir}"}


def varied(case, way, *faults, **expect):
    return case.run(variant=case.scenario.replace(faults=faults, env=env_of(way), expect=expect))


def passed(run):
    assert (run.verdict, run.findings, run.reasons, run.judgement.warnings) == ("pass", (), (), ())
    assert END_NOT_TESTED in run.judgement.notes
    return Training(run.history.launches)


@slow
def test_a_relaunch_stops_at_the_step_at_which_the_fault_free_runs_did(trainer):
    run = varied(trainer, "", KILL, resumes=True)
    training = passed(run)
    assert (training.attempts[-1].resumed_from, training.turns) == (4, STOP)
    assert [Training(baseline.launches).turns for baseline in run.history.baselines] == [STOP, STOP]


@slow
@pytest.mark.parametrize(
    ("way", "code", "message"),
    [
        ("starts over", "checkpoint-lost", "started over"),
        ("forgets count", "state-not-restored", "step"),
        ("repeats a step", "state-not-restored", "step"),
        ("skips a step", "state-not-restored", "step"),
        ("forgets momentum", "state-not-restored", "optimizer"),
    ],
)
def test_a_bad_resume_is_found_although_the_job_never_ends(trainer, way, code, message):
    (finding,) = varied(trainer, "", KILL, resumes={"env": env_of(way)}).findings
    assert finding.code == code
    assert message in finding.message


@slow
def test_a_job_that_leaves_with_status_0_before_its_stop_reports_a_false_success(trainer):
    run = varied(trainer, "swallows", fault("raise", at="step", nth=STOP), complete_on_success=True)
    (finding,) = [finding for finding in run.findings if finding.check == "completion"]
    assert (
        "reported success, but against a fault-free run, rank 0 did 13 steps, and not 14" in finding.message
    )


@slow
def test_a_job_gets_the_steps_to_react_to_a_fault_just_before_its_stop(trainer):
    run = varied(trainer, "", fault("preempt", "all", "step", nth=STOP), ranks={"all": {"exit": 143}})
    assert (run.verdict, Training(run.history.launches).turns) == ("pass", 20)


@slow
def test_going_on_after_a_failed_save_is_a_warning_unless_a_later_save_makes_up_for_it(trainer):
    run = varied(trainer, "tolerates", FULL_DISK, complete_on_success=True)
    assert (run.verdict, [f.code for f in run.judgement.warnings]) == ("pass", ["failed-save-ignored"])
    passed(varied(trainer, "tolerates", FULL_DISK | {"nth": 2}, complete_on_success=True))


@slow
def test_a_save_in_the_background_is_let_finish(trainer):
    training = passed(varied(trainer, "background"))
    assert (training.turns, len(training.saves)) == (STOP, 3)
    assert list(training.folder.present) == ["state.pt"]


@slow
def test_replicas_that_are_never_reduced_are_found(trainer):
    assert [f.code for f in varied(trainer, "bypass", replicas_agree=True).findings] == ["replicas-differ"]


@slow
def test_what_a_job_prints_at_its_end_is_not_tested(trainer):
    run = varied(trainer, "", ranks={0: {"output": "done after"}})
    assert (run.verdict, [reason.code for reason in run.untested]) == ("invalid", ["stopped"])


@slow
def test_a_job_is_stopped_soon_after_a_number_of_saves(out):
    training = passed(case_of(out, stop_after={"saves": 2}, preload="torch._dynamo").run())
    assert (len(training.saves), training.turns) == (2, 9)


@slow
@pytest.mark.parametrize(
    "command",
    [
        f"sh -ec '{TORCHRUN} {ENDLESS}; exit 7'",
        f"env MASTER_ADDR=127.0.0.1 MASTER_PORT=${{port}} python {ENDLESS} --spawn",
    ],
    ids=["torchrun in a script", "spawn"],
)
def test_a_launcher_does_not_see_the_stop(out, command):
    assert passed(case_of(out, command=command).run()).turns == STOP
