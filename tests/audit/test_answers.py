"""When an audit passes, and how its symptoms add up to findings. The runs are scripted."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from faultlab.audit import questions
from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.audit.limits import RealLimit
from faultlab.findings import Finding, Judgement, Untested
from faultlab.history.model import History
from faultlab.protocol.events import Site
from faultlab.runner.case import Case
from faultlab.scenario import Fault, Scenario
from faultlab.search.experiments import Experiment, LaunchPlan, Symptom, Target
from tests.history.builder import Story
from tests.search.scripted import Script

KILL = Fault(do="kill", rank=1, at="barrier")
LINE, OTHER_LINE = Site("train.py", 7), Site("train.py", 8)


def experiment(*launches, **fields):
    return Experiment(launches or (LaunchPlan((KILL,)),), target=Target("", "", "1", (0, 0)), **fields)


def symptom(signature, site=None, code="torn-checkpoint", severity="failure", check="resume"):
    finding = Finding(check, 1, signature, code, severity, site, signature=signature)
    return Symptom.of(finding, severity=severity)


@pytest.fixture
def audit_with(tmp_path, monkeypatch):
    """Each keyword is a question, with what it plans and with the symptoms of each of its runs."""
    Script(monkeypatch)

    def run(confirm=False, **asked):
        for name, (planned, found) in asked.items():
            module = questions.module_of(name)
            monkeypatch.setattr(module, "plan", lambda _, planned=planned: planned)
            if found is not None:
                judge = found if callable(found) else lambda *_, found=found: found
                monkeypatch.setattr(module, "judge", judge)
        (tmp_path / "job.py").touch()
        job = AuditedJob(Scenario(run=[str(tmp_path / "job.py")]), out=tmp_path / "out", seed=0)
        audit = Audit(job, only=list(asked))
        audit.run(confirm=confirm)
        return audit

    return run


def statuses(audit):
    return [answer.status for answer in audit.answers()]


def showing(*symptoms):
    return [experiment()], symptoms


@pytest.mark.parametrize(
    ("code", "outcome"), [("never-loads", "invalid"), ("unreached-save", "invalid"), ("no-saves", "pass")]
)
def test_a_pass_needs_an_answer_to_each_question_that_applies(audit_with, code, outcome):
    assert audit_with(crash=showing(), resume=([Untested(code, "why")], [])).outcome == outcome


def test_a_warning_fails_nothing_and_hides_no_gap(audit_with):
    warning = symptom("generators", severity="warning")
    assert audit_with(resume=showing(warning)).outcome == "pass"
    audit = audit_with(resume=([experiment(), Untested("not-repeatable", "why")], [warning]))
    assert (audit.outcome, audit.answers()[0].untested) == ("invalid", ("why",))


@pytest.mark.parametrize(("may_not_fire", "outcome"), [(False, "invalid"), (True, "pass")])
def test_a_point_that_proved_nothing_leaves_the_audit_incomplete(audit_with, may_not_fire, outcome):
    idle = experiment(LaunchPlan((Fault(do="kill", rank=1, at="send"),)), may_not_fire=may_not_fire)
    assert audit_with(crash=([experiment(), idle], [])).outcome == outcome


@pytest.mark.parametrize("order", [1, -1])
def test_a_warning_does_not_replace_a_failure_with_its_signature(audit_with, order):
    both = [symptom("one"), symptom("one", severity="warning")][::order]
    assert audit_with(resume=showing(*both)).outcome == "fail"


def test_shrinking_does_not_turn_a_failure_into_a_warning(audit_with):
    def judge(_, run):
        return [symptom("one", severity="failure" if len(run.scenario.faults) == 2 else "warning")]

    delay = Fault(do="delay", rank=0, at="all_reduce", duration=0.01)
    assert audit_with(confirm=True, resume=([experiment(LaunchPlan((delay, KILL)))], judge)).outcome == "fail"


def test_a_failure_counts_although_the_second_fault_never_fired(audit_with):
    twice = experiment(LaunchPlan((KILL,)), LaunchPlan((Fault(do="kill", rank=1, at="send"),)))
    assert audit_with(resume=([twice], [symptom("one")])).outcome == "fail"


def test_a_run_that_fails_before_any_fault_has_fired_fails_clean(audit_with, monkeypatch):
    story = Story(2)
    story.crash(0, "KeyError", "'lr'", line=3)
    scripted = Script._launch

    def launch(script, scenario, *others):
        return story.launch() if scenario.faults else scripted(script, scenario, *others)

    monkeypatch.setattr(Script, "_launch", launch)
    audit = audit_with(crash=([experiment(may_not_fire=True)], None))
    assert [(bug.planner, bug.run.scenario.faults) for bug in audit.bugs] == [("clean", ())]
    assert audit.outcome == "fail"


def test_a_bad_relaunch_that_its_own_question_ignores_fails_the_one_that_shares_it(audit_with, monkeypatch):
    scripted, found = Case.run, symptom("one")

    def run(case, *args, before_relaunch=None, **options):
        made = scripted(case, *args, **options)
        is_relaunched = before_relaunch and before_relaunch([], made.history.launches[0])
        return replace(made, judgement=Judgement("fail", found.findings)) if is_relaunched else made

    monkeypatch.setattr(Case, "run", run)
    monkeypatch.setattr("faultlab.audit.symptoms.bad_resume", lambda *_: [found])
    assert statuses(audit_with(crash=showing(), resume=showing())) == ["pass", "fail"]


def test_a_race_is_not_blamed_on_warm_starts_after_two_failures(audit_with, monkeypatch):
    story = Story(2)
    story.crash(0, "KeyError", "'lr'", line=3)
    scripted, numbers = Script._launch, itertools.count()

    def launch(script, scenario, *others):
        is_warm_try = "time_limit" in scenario.model_fields_set and scenario.start_method == "warm"
        return story.launch() if is_warm_try and next(numbers) < 2 else scripted(script, scenario, *others)

    monkeypatch.setattr(Script, "_launch", launch)
    assert statuses(audit_with(crash=showing())) == ["fail", "pass"]


def test_one_code_at_one_line_is_one_finding_under_the_question_that_fits(audit_with):
    audit = audit_with(
        crash=showing(symptom("restarted", LINE)),
        resume=showing(symptom("killed", LINE)),
        disk=showing(symptom("disk full", LINE)),
    )
    assert [(bug.planner, bug.symptom.signature) for bug in audit.bugs] == [("resume", "killed")]
    assert statuses(audit) == ["fail"] * 3
    assert audit.answers()[2].detail.endswith("the same as under resume")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (symptom("average"), symptom("best")),
        (symptom("average", LINE), symptom("best", OTHER_LINE)),
        (symptom("average", LINE), symptom("best", LINE, code="checkpoint-lost")),
    ],
    ids=["no line", "other lines", "other codes"],
)
def test_different_causes_stay_apart(audit_with, first, second):
    assert len(audit_with(resume=showing(first), disk=showing(second)).bugs) == 2


def test_two_things_that_one_run_loses_at_one_line_stay_apart(audit_with):
    lost = symptom("average", LINE), symptom("best", LINE)
    assert len(audit_with(resume=showing(*lost), disk=showing(*lost[::-1])).bugs) == 2


def test_failures_of_one_run_share_their_confirmation(audit_with):
    one = audit_with(confirm=True, resume=showing(symptom("average")))
    two = audit_with(confirm=True, resume=showing(symptom("average"), symptom("best")))
    assert [(bug.rate.failures, bug.cold) for bug in two.bugs] == [(2, True)] * 2
    assert two.runs == one.runs


def test_only_the_first_failures_are_confirmed_from_a_cold_start(audit_with):
    asked = {name: showing(symptom(name)) for name in ("crash", "stall", "nan")}
    confirmed = [(bug.rate.failures, bug.cold) for bug in audit_with(confirm=True, **asked).bugs]
    assert confirmed == [(2, True), (2, True), (2, None)]


@pytest.mark.parametrize(("found", "trials"), [([symptom("torn")], 1), ([symptom("x", code="samples")], 2)])
def test_a_save_that_is_not_atomic_is_not_torn_again(audit_with, found, trials):
    kills = [LaunchPlan((Fault(do="kill", rank=rank, at="barrier"),)) for rank in (0, 1)]
    audit = audit_with(resume=([experiment(kill, family="save") for kill in kills], found))
    assert (len(audit.trials), audit.answers()[0].untested) == (trials, ())


def test_an_endless_run_leaves_later_ones_time_to_finish():
    story = Story()
    story.stuck(early=False)
    limit = RealLimit.after(SimpleNamespace(seconds=10))
    limit.learn(SimpleNamespace(history=History([story.launch()])))
    assert limit.seconds(is_unusually_cold=False) == 30
