"""Every report gives a finding's code, severity and line, and warnings do not change a verdict."""

from dataclasses import replace

from faultlab import codes
from faultlab.checks.verdict import REGISTERED, judge
from faultlab.findings import Finding, Judgement
from faultlab.protocol.events import Site
from faultlab.report.html.page import write_files
from faultlab.report.terminal.run_report import describe
from faultlab.report.text import shortened
from faultlab.runner.result import finding_json
from tests.history.builder import Story
from tests.report import runs

SITE, LIBRARY = Site("/p/train.py", 7), Site("/lib/site-packages/transformers/trainer.py", 9)
FAILURE = Finding("resume", 1, "it is torn", "torn-checkpoint", site=SITE, library=LIBRARY)
WARNING = Finding("resume", 1, "no generator", "random-state", "warning", hint="Save it.")


def shown(judgement, folder):
    plan, history, _ = runs.kill()
    return describe(plan, history, judgement, None).plain, write_files(
        plan, history, judgement, folder
    ).read_text()


def test_the_code_and_the_line_are_in_the_terminal_on_the_page_and_in_json(tmp_path):
    for report in shown(Judgement("fail", (FAILURE,), warnings=(WARNING,)), tmp_path):
        assert "error[torn-checkpoint]" in report
        assert FAILURE.title in report
        assert report.count("line to change") == report.count("faultlab explain") == 1
        assert "train.py:7 (transformers, trainer.py:9)" in report
        assert "warning[random-state]" in report
    fields = [finding_json(FAILURE)[key] for key in ("code", "severity", "site", "library")]
    assert fields == ["torn-checkpoint", "failure", "train.py:7", "trainer.py:9"]
    assert finding_json(FAILURE)["title"] == codes.title("torn-checkpoint")
    assert finding_json(WARNING)["site"] is None


def test_only_a_pass_lists_what_was_checked(tmp_path):
    passed = Judgement("pass", checked=("exits", "replicas"))
    assert all("checked: exits and replicas" in report for report in shown(passed, tmp_path))
    failed = replace(passed, verdict="fail", findings=(FAILURE,))
    assert not any("checked: exits" in report for report in shown(failed, tmp_path))


def test_a_shortened_traceback_keeps_its_exception():
    frames = [line for n in range(5) for line in (f'  File "a.py", line {n}', "    f()")]
    lines = ["rank 0 read state.pt", *frames, "RuntimeError: bad zip", "Set a variable to see more."]
    assert shortened(lines, 5) == [lines[0], *lines[-4:]]
    assert shortened(lines, 20) == lines


def test_a_warning_passes_and_reaches_pytest_and_the_result(lab, monkeypatch):
    warned = []
    monkeypatch.setitem(REGISTERED, "store", lambda facts: iter([WARNING]))
    monkeypatch.setattr("faultlab.plugin.running.warn", lambda item, problem: warned.append(problem.message))
    run = lab.run(lambda: None, ranks=1)
    assert (run.verdict, run.warnings, run.findings) == ("pass", (WARNING,), ())
    assert run.to_json()["warnings"] == [finding_json(WARNING)]
    assert warned == [f"warning[random-state]: {WARNING.title}\n   = no generator\n   = help: Save it."]


def test_a_traceback_that_the_program_printed_is_shown_up_to_its_exception():
    story = Story(1)
    frames = "".join(f'  File "/p/train.py", line {n}, in f\n    f()\n' for n in range(40))
    advice = "".join(f"advice {n}\n" for n in range(20))
    story.output(0, stderr=f"Traceback (most recent call last):\n{frames}ValueError: bad zip\n{advice}")
    story.exit(0, 1)
    plan, history = runs.scenario(ranks=1), story.history()
    report = describe(plan, history, judge(plan, history), None).plain
    assert report.partition("traceback of")[2].count("ValueError: bad zip") == 1
