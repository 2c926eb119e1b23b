"""Whole audits on scripted runs, with depth and confirmation turned on."""

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.findings import Untested
from faultlab.report import audits
from faultlab.runner.case import Case
from faultlab.scenario import Fault, Scenario, load
from faultlab.search.experiments import Experiment, Priority
from tests.search.scripted import HANDLER_LINE, STEPS, Script


@pytest.fixture
def audit_of(tmp_path, monkeypatch):
    def run(has_bug, resume_args=None, **options):
        Script(monkeypatch, has_bug)
        (tmp_path / "job.py").touch()
        scenario = Scenario(run=[str(tmp_path / "job.py")], ranks=3)
        job = AuditedJob(scenario, out=tmp_path / "out", seed=0, resume_args=resume_args)
        audit = Audit(job, **{"only": ["crash"], "budget_s": 3600} | options)
        audit.run()
        return audit

    return run


def in_the_first_iteration(faults, *_):
    return (faults[0].at, faults[0].nth) == ("all_reduce", 1)


def after_a_kill_at_either_end(faults, *_):
    return (faults[0].do, faults[0].at) == ("kill", "all_reduce") and faults[0].nth in (1, STEPS)


def test_a_sound_job_passes_with_each_point_tried_before_any_depth(audit_of):
    audit = audit_of(lambda *_: False)
    priorities = [trial.experiment.priority for trial in audit.trials]
    assert (audit.outcome, [answer.status for answer in audit.answers()]) == ("pass", ["pass"])
    assert priorities == sorted(priorities)
    assert set(priorities) == {Priority.EVERY_POINT, Priority.DEPTH}


def test_a_handler_gets_an_error_when_it_is_first_reached(audit_of):
    assert audit_of(in_the_first_iteration, budget_s=None).outcome == "fail"


def test_depth_finds_a_bug_of_some_iterations_and_it_is_confirmed(audit_of):
    audit = audit_of(after_a_kill_at_either_end, jobs=2)
    (bug,) = audit.bugs
    fields = audits.bug_json(audit, bug)
    assert (audit.outcome, bug.experiment.priority) == ("fail", Priority.DEPTH)
    assert (fields["reproduced"], fields["cold"], fields["site"]) == (
        [3, 3],
        True,
        f"train.py:{HANDLER_LINE}",
    )
    assert fields["window"].startswith("at 2 points, the first before all_reduce")
    assert load(bug.reproducer)[0].faults == bug.experiment.faults


def test_with_no_budget_an_audit_ends_when_each_point_has_been_tried(audit_of):
    audit = audit_of(after_a_kill_at_either_end, budget_s=None)
    assert (audit.outcome, all(trial.experiment.is_required for trial in audit.trials)) == ("pass", True)


def test_a_failure_that_does_not_show_again_stays_and_its_reproducer_repeats(audit_of):
    chances = iter([True])
    (bug,) = audit_of(lambda *_: next(chances, False)).bugs
    assert audits.confirmation(bug) == "failed in 1 of 3 runs; not from a cold start"
    assert load(bug.reproducer)[0].repeat == 10


def test_points_that_there_was_no_time_for_are_not_tested(audit_of):
    audit = audit_of(lambda *_: False, budget_s=1e-9)
    (answer,) = audit.answers()
    assert (audit.outcome, answer.status, audit.trials) == ("invalid", "not tested", [])
    assert "not reached in time" in answer.detail


def test_repeatability_is_judged_even_if_the_kill_at_the_end_never_fires(audit_of, monkeypatch):
    monkeypatch.setattr("faultlab.audit.questions.clean.reference_of", lambda _: Untested("", "it varies"))
    audit = audit_of(lambda *_: False, resume_args="--resume", only=["clean"], strict=True)
    assert not audit.job.learned.again.history.launches[0].firings
    assert (audit.outcome, [bug.symptom.signature for bug in audit.bugs]) == ("fail", ["not repeatable"])


def test_a_relaunch_in_one_audit_does_not_stand_for_those_of_the_next(audit_of, monkeypatch):
    job, run_scripted, relaunches = audit_of(lambda *_: False).job, Case.run, []

    def run(case, *args, before_relaunch, **options):
        made = run_scripted(case, *args, **options)
        relaunches.append(before_relaunch([], made.history.launches[0]))
        return made

    monkeypatch.setattr(Case, "run", run)
    for _ in range(2):
        relaunches.clear()
        Audit(job, only=["crash"], budget_s=3600).run()
        assert set(relaunches) == {True, False}


def test_the_run_of_a_shrunk_bug_gets_a_timeline(audit_of, monkeypatch):
    delay = Fault(do="delay", rank=0, at="all_reduce", duration=0.01)
    experiment = Experiment.of(delay, Fault(do="kill", rank=1, at="barrier"))
    job = audit_of(lambda *_: True, only=["clean"]).job
    monkeypatch.setattr("faultlab.audit.questions.crash.plan", lambda _: [experiment])
    audit = Audit(job, only=["crash"])
    audit.on_trial = audits.publish_run
    audit.run()
    (bug,) = audit.bugs
    assert (len(bug.experiment.faults), (bug.run.dir / "report.html").exists()) == (1, True)
