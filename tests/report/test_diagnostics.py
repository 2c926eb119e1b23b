"""An audit's findings in the terminal, in Markdown, in JSON and as annotations. The runs are scripted."""

import time
from dataclasses import replace

import pytest

from faultlab import codes
from faultlab.audit import questions
from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.checks import judge
from faultlab.findings import Finding, Place, Routine
from faultlab.history.origins import Origins
from faultlab.protocol.events import Error, Site
from faultlab.report import audits, diagnostics, github
from faultlab.report.terminal.run_report import annotate_case, describe
from faultlab.runner.case import Case
from faultlab.runner.result import finding_json
from faultlab.scenario import Fault, Scenario
from faultlab.search.experiments import Experiment, Symptom, Target
from faultlab.search.repeat import Tally
from faultlab.wording import error_text
from tests.history.builder import Story
from tests.report import runs
from tests.search import scripted

KILL = Fault(do="kill", rank=1, at="barrier")
SAVE, LOAD = Site("/project/train.py", 2), Site("/project/train.py", 1)
PROGRAM = 'state = torch.load("state.pt")\ntorch.save(state,  # <b>```\n           "state.pt")\n'
TORN = Finding(
    "resume", 1, "rank 0 was killed (early; twice); the relaunch failed at 100%", "torn-checkpoint",
    site=SAVE, hint="Rename it.", signature="torn",
)  # fmt: skip
LOST = Finding(
    "resume", 1, "it lost the scaler", "state-not-restored",
    signature="lost", own_title="no scaler, no: luck",
    places=(Place("the checkpoint was saved here", SAVE), Place("the checkpoint was loaded here", LOAD)),
)  # fmt: skip


@pytest.fixture
def audit_of(tmp_path, monkeypatch):
    """Audits a job in the folder `job` of a checkout. Its one run shows these findings."""
    scripted.Script(monkeypatch)
    (folder := tmp_path / "job").mkdir()
    (folder / "train.py").write_text(PROGRAM)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def audit_of(*findings, **keys):
        module, target = questions.module_of("crash"), Target("before barrier", "", "1", (0, 0))
        symptoms = [Symptom.of(finding, severity=finding.severity) for finding in findings]
        monkeypatch.setattr(module, "plan", lambda _: [Experiment.of(KILL, target=target)])
        monkeypatch.setattr(module, "judge", lambda *_: symptoms)
        job = AuditedJob(Scenario(run=[str(folder / "train.py")], **keys), out=folder / "out", seed=0)
        audit = Audit(job, only=["crash"])
        audit.run(confirm=False)
        for bug in audit.bugs:
            Origins.of(str(folder), time.time_ns(), {"/project": str(folder)}).store(bug.run.dir)
        return audit

    return audit_of


@pytest.fixture
def in_github(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))


def test_a_finding_reads_like_a_compilers_error(audit_of):
    audit = audit_of(TORN)
    _, table, finding, footer = audits.describe_audit(audit).plain.split("\n\n")
    assert table == f"  crash    FAIL        1 of 1 point: {TORN.title}"
    assert finding.split("\n") == [
        f"error[torn-checkpoint]: {TORN.title} (under crash)",
        "  --> train.py:2",
        "   |",
        " 2 | torch.save(state,  # <b>```",
        "   | ^ this is the line to change",
        ' 3 |            "state.pt")',
        "   = rank 0 was killed (early; twice)",
        "   = the relaunch failed at 100%",
        "   = fault: kill before barrier on rank 1",
        "   = help: Rename it.",
        "   = replay: faultlab run out/audit-scenario/0001/failure-1.yaml",
    ]
    assert footer.endswith("run `faultlab explain torn-checkpoint`.")
    assert audits.announcement(audit.bugs[0]) == f"found a failure under crash: {TORN.title}"


def test_the_places_of_the_evidence_are_not_the_line_to_change(audit_of):
    audit = audit_of(LOST)
    report = audits.describe_audit(audit).plain
    assert ' 1 | state = torch.load("state.pt")\n   | ^ the checkpoint was loaded here\n' in report
    assert not any(words in report for words in ("-->", "line to change"))
    fields = audits.bug_json(audit, audit.bugs[0])
    assert [fields[key] for key in ("title", "site", "accepted")] == [LOST.own_title, None, None]


def test_a_findings_own_title_does_not_follow_it_to_another_code():
    assert replace(Symptom.of(LOST), code="replicas-differ").title == codes.title("replicas-differ")


def test_source_stays_text_in_markdown(audit_of):
    summary = audits.markdown(audit_of(TORN, LOST))
    assert "\n````\n  --> train.py:2\n   |\n 2 | torch.save(state,  # <b>```\n" in summary
    assert "\n- the relaunch failed at 100\\%\n" in summary
    assert summary.count("faultlab explain") == 1


def test_an_accepted_finding_is_brief_and_counts_apart(audit_of, in_github, capsys):
    audit = audit_of(TORN, LOST, audit={"accept": [{"code": "torn-checkpoint", "reason": "rare"}]})
    audits.publish_audit(audit)
    report = audits.describe_audit(audit).plain
    assert ": 1 failure, 1 accepted (" in report
    assert (
        f"accepted[torn-checkpoint]: {TORN.title} (under crash)\n  --> train.py:2\n   = reason: rare\n\n"
        in report
    )
    assert report.index("error[") < report.index("accepted[")
    assert "- reason\\: rare" in audits.markdown(audit)
    assert "<b>Reason:</b> rare" in (audit.folder / audits.AUDIT_PAGE).read_text()
    assert [audits.bug_json(audit, bug)["accepted"] for bug in audit.bugs] == ["rare", None]
    summary = audits.summary_json([audit])["summary"]
    assert (summary["failures"], summary["accepted"]) == (1, 1)
    assert "torn-checkpoint" not in capsys.readouterr().err


def test_a_routine_note_is_shown_only_on_request(audit_of):
    audit = audit_of()
    audit.job.cold_starts[Routine("not preloaded: <it>")] = None
    audit.job.adopt("not preloaded, but chosen for the user")
    assert "chosen for the user" in audits.describe_audit(audit).plain
    assert "<it>" not in audits.describe_audit(audit).plain
    assert "<it>" in audits.describe_audit(audit, verbose=True).plain
    notes = audits.summary_json([audit])["cases"][0]["notes"]
    assert "not preloaded: <it>" in notes
    assert set(map(type, notes)) == {str}  # xdist cannot send a subclass.
    audits.publish_audit(audit)
    assert "not preloaded: &lt;it&gt;" in (audit.folder / audits.AUDIT_PAGE).read_text()


def crashed_with(message):
    story = Story(1)
    story.crash(0, "RuntimeError", message)
    plan, history = runs.scenario(ranks=1), story.history()
    return plan, history, judge(plan, history)


def test_an_exception_of_several_lines_shows_its_cause(audit_of):
    message = "\x1b[1mError(s) in loading state_dict:\x1b[0m\n\tMissing key a.\n\tUnexpected key b.\n"
    assert error_text(Error("E", message)) == "E: Error(s) in loading state_dict: Missing key a."
    (finding,) = crashed_with(message + "more\n" * 20)[2].findings
    report = audits.describe_audit(audit_of(finding)).plain
    assert "error[uncaught-exception]: rank 0 raised RuntimeError (under crash)\n" in report
    assert "\n       Missing key a.\n       Unexpected key b.\n" in report
    assert "(15 more lines left out)" in report


def test_an_exceptions_line_is_to_be_changed_only_under_its_own_code():
    (finding,) = crashed_with("boom")[2].findings
    assert finding_json(finding)["site"] == audits.site_of(Symptom.of(finding)) == "train.py:31"
    assert audits.site_of(replace(Symptom.of(finding), code="sigterm-kills-workers")) == ""


def test_a_long_message_is_no_headline():
    assert describe(*crashed_with("x" * 150), None).plain.startswith(
        "FAILED demo: rank 0 raised RuntimeError\n"
    )


def test_a_message_is_split_only_between_its_clauses():
    assert diagnostics.clauses("a (b; c [d; e]); f; so g") == ["a (b; c [d; e])", "f", "so g"]


def test_annotations_name_the_file_from_the_workspace(audit_of, in_github, capsys):
    audits.publish_audit(audit_of(TORN, replace(LOST, severity="warning")))
    out, err = capsys.readouterr()
    error, warning = err.splitlines()
    assert out == ""
    assert error.startswith(
        f"::error file=job/train.py,line=2,title=error[torn-checkpoint]%3A {TORN.title} (under crash)"
        "::train.py:2: this is the line to change%0Arank 0 was killed (early; twice)"
        "%0Athe relaunch failed at 100%25%0A"
    )
    assert warning.startswith(
        "::warning file=job/train.py,line=2,title=warning[state-not-restored]%3A no scaler%2C no%3A luck "
        "(under crash)::The run does not show which line to change.%0A"
    )


def test_a_line_outside_the_workspace_has_no_file(audit_of, in_github, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "jo"))
    audits.publish_audit(audit_of(TORN))
    assert capsys.readouterr().err.startswith("::error title=")


def test_there_is_no_annotation_elsewhere(audit_of, capsys):
    audits.publish_audit(audit_of(TORN))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("keys", "count"), [({}, 1), ({"known_bug": {"fails": ["outcome"]}}, 0)])
def test_a_failed_case_is_annotated_unless_its_bug_is_known(monkeypatch, tmp_path, in_github, keys, count):
    scripted.Script(monkeypatch, lambda *_: True)
    tally = Tally(Case(scripted.scenario(faults=[KILL], **keys), out=tmp_path))
    tally.run()
    with github.collecting() as commands:
        annotate_case(tally)
    assert [line.partition("%3A")[0] for line in commands] == [
        "::error title=error[uncaught-exception]"
    ] * count
