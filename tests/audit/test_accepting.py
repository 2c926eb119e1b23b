"""An accepted finding changes no verdict, and hides nothing. The runs are scripted."""

from dataclasses import replace

import pytest

from faultlab.audit import questions, symptoms
from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.findings import Untested
from faultlab.report.audits import notes
from faultlab.scenario import Fault, Scenario, load
from faultlab.search.experiments import LaunchPlan
from tests.audit.test_answers import LINE, experiment, showing, symptom
from tests.history.builder import Story
from tests.search.scripted import Script

TORN = {"code": "torn-checkpoint", "reason": "known"}
SCALER = {"code": "state-not-restored", "match": "scaler", "reason": "known"}


@pytest.fixture
def audit_with(tmp_path, monkeypatch):
    """Each keyword is a question, with what it plans and with the symptoms of each of its runs."""
    Script(monkeypatch)

    def run(*accept, strict=False, **asked):
        for name, (planned, found) in asked.items():
            judge = found if callable(found) else lambda *_, found=found: found
            monkeypatch.setattr(questions.module_of(name), "plan", lambda _, planned=planned: planned)
            monkeypatch.setattr(questions.module_of(name), "judge", judge)
        (tmp_path / "job.py").touch()
        scenario = Scenario(run=[str(tmp_path / "job.py")], audit={"accept": accept})
        job = AuditedJob(scenario, out=tmp_path / "out", seed=0)
        audit = Audit(job, only=list(asked) or ["clean"], strict=strict)
        audit.run(confirm=False)
        return audit

    return run


def in_turn(*found, **fields):
    """Plan one run for each symptom."""
    kills = (Fault(do="kill", rank=1, at="all_reduce", nth=nth) for nth in range(1, len(found) + 1))
    planned = [experiment(LaunchPlan((kill,)), **fields) for kill in kills]
    return planned, lambda _, run: [found[run.scenario.faults[0].nth - 1]]


def lost(thing, site=None):
    return symptom(f"lost the {thing}", site, "state-not-restored")


@pytest.mark.parametrize("severity", ["failure", "warning"])
def test_it_is_listed_and_changes_no_verdict(audit_with, severity):
    audit = audit_with(TORN, strict=True, resume=showing(symptom("torn", severity=severity)))
    assert (audit.outcome, list(map(audit.reason_to_accept, audit.bugs))) == ("pass", ["known"])
    assert (audit.answers()[0].detail, audit.idle_acceptances()) == ("1 point; accepted: torn-checkpoint", {})


@pytest.mark.parametrize("found", [lost("optimizer"), symptom("the scaler is torn")])
def test_an_entry_that_matches_nothing_accepts_nothing_and_gets_a_warning(audit_with, found):
    audit = audit_with(SCALER, resume=showing(found))
    assert (audit.outcome, audit.reason_to_accept(audit.bugs[0])) == ("fail", None)
    assert "found no state-not-restored that matches 'scaler'" in audit.idle_acceptances()[0].message
    assert any("found no state-not-restored" in note for note in notes(audit))


def test_match_also_reads_the_line_to_change(audit_with):
    assert audit_with(TORN | {"match": "train.py:7"}, resume=showing(symptom("torn", LINE))).outcome == "pass"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "both",
    [
        (lost("scaler", LINE), lost("optimizer", LINE)),
        (lost("scaler"), replace(symptom("torn"), signature="lost the scaler")),
    ],
    ids=["one cause", "one signature"],
)
@pytest.mark.parametrize("runs", [in_turn, showing])
def test_no_other_finding_is_grouped_into_it(audit_with, runs, both, order):
    audit = audit_with(SCALER, resume=runs(*both[::order]))
    assert (audit.outcome, len(audit.bugs), len(audit.unaccepted_bugs)) == ("fail", 2, 1)


def test_it_does_not_settle_the_other_kills_in_its_save(audit_with):
    resume = in_turn(symptom("torn"), lost("optimizer"), family="save")
    assert [len(audit_with(*accept, resume=resume).bugs) for accept in ([], [TORN])] == [1, 2]


def test_it_does_not_excuse_a_point_that_proved_nothing(audit_with):
    audit = audit_with(TORN, resume=showing(symptom("torn"), Untested("not-observed", "why")))
    assert (audit.outcome, len(audit.answers()[0].bugs)) == ("invalid", 1)


def test_a_job_that_never_resumes_has_not_had_its_state_compared(audit_with, monkeypatch):
    monkeypatch.setattr(symptoms, "fails_to_resume", lambda _: True)
    assert audit_with(TORN, resume=showing(symptom("torn"))).outcome == "invalid"


def test_a_job_that_fails_on_two_nodes_has_had_no_fault_there(audit_with, monkeypatch):
    monkeypatch.setattr(questions.module_of("nodes"), "follow_ups", lambda *_: [])
    assert audit_with(TORN, nodes=([experiment(LaunchPlan())], [symptom("torn")])).outcome == "invalid"


def test_a_job_that_fails_with_no_fault_stays_incomplete(audit_with, monkeypatch):
    story = Story(2)
    story.crash(0, "KeyError", "'lr'", line=3)
    monkeypatch.setattr(Script, "_launch", lambda *_: story.launch())
    audit = audit_with({"code": "uncaught-exception", "reason": "known"})
    assert (audit.outcome, len(audit.bugs), audit.unaccepted_bugs) == ("invalid", 1, [])


def test_a_reproducer_accepts_the_other_findings_but_not_its_own(audit_with):
    planned = [experiment(expect={"resumes": True})]
    (bug,) = audit_with(TORN, SCALER, resume=(planned, [symptom("torn")])).bugs
    assert [entry.code for entry in load(bug.reproducer)[0].expect.resumes.accept] == [SCALER["code"]]
