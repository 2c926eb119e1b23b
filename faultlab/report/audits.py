"""What every report of an audit says, and the files that it leaves: pages, and a Markdown summary."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from faultlab.audit.audit import Audit
from faultlab.audit.results import STATUSES, Bug
from faultlab.report.text import HEADINGS, details, one_line, with_warnings
from faultlab.runner.result import Run
from faultlab.wording import counted, describe_ranks

AUDIT_PAGE = "audit.html"

_MOST_DETAILS = 6
_LONGEST_LINE = 600
_MARKDOWN = re.compile(r"[!-/:-@\[-`{-~]")  # all of ASCII's punctuation, which a backslash makes plain


def heading(audit: Audit) -> tuple[str, str]:
    """The word, and its style in a terminal."""
    return ("INCOMPLETE", "bold yellow") if audit.outcome in ("invalid", "skip") else HEADINGS[audit.outcome]


def tally(audit: Audit) -> str:
    failures = sum(bug.is_failure for bug in audit.bugs)
    parts = [counted(failures, "failure") if failures else "no failure"]
    if warnings := len(audit.bugs) - failures:
        parts.append(counted(warnings, "warning"))
    if untested := sum(answer.status == "not tested" for answer in audit.answers()):
        parts.append(f"{counted(untested, 'question')} not tested")
    return f"{', '.join(parts)} ({counted(audit.runs, 'run')}, {audit.seconds:.0f} s)"


def troubles(audit: Audit) -> Iterator[str]:
    if audit.interrupted:
        yield "interrupted; this is what was found so far"
    yield from (f"faultlab broke in a run: {error}" for error in list(dict.fromkeys(audit.errors))[:3])


def notes(audit: Audit) -> list[str]:
    return with_warnings(audit.subject.notes(), audit.subject.warnings())


def evidence(bug: Bug) -> list[str]:
    """The lines below its message."""
    findings = bug.symptom.findings
    lines = [line for finding in findings[:1] for line in details(finding)][:_MOST_DETAILS]
    culprits, site = bug.culprit()
    if culprit := " at ".join(filter(None, [describe_ranks(culprits), site])):
        lines.append(f"culprit: {culprit}")
    if bug.probe:
        lines.append(f"fault: {bug.probe.faults[0].do} {bug.window()}")
    return lines


def replay_command(bug: Bug, replay: str = "faultlab run") -> str:
    return f"{replay} {shlex.quote(short_path(bug.reproducer))}"


def short_path(path: Path) -> str:
    """From the current folder, if it is below that."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith((os.pardir, "-")) else relative


def summary_json(audits: Sequence[Audit]) -> dict[str, Any]:
    """Of several jobs, each question has its worst answer."""
    cases = [_case_json(audit) for audit in audits]
    totals = {key: sum(case[key] for case in cases) for key in ("runs", "failures", "warnings")}
    answers = [answer for audit in audits for answer in audit.answers()]
    questions = {
        answer.question: min((a.status for a in answers if a.question == answer.question), key=STATUSES.index)
        for answer in answers
    }
    return {"summary": totals, "questions": questions, "cases": cases}


def _case_json(audit: Audit) -> dict[str, Any]:
    failures, answers = sum(bug.is_failure for bug in audit.bugs), audit.answers()
    return {
        "scenario": audit.name,
        "verdict": audit.outcome,
        "runs": audit.runs,
        "failures": failures,
        "warnings": len(audit.bugs) - failures,
        "questions": {answer.question: answer.status for answer in answers},
        "not_tested": {answer.question: gaps for answer in answers if (gaps := answer.untested())},
        "seconds": round(audit.seconds, 3),
        "seed": audit.subject.seed,
        "dir": str(audit.folder),
        "page": str(audit.folder / AUDIT_PAGE),
        "notes": notes(audit),
        "reasons": list(troubles(audit)),
    } | ({"gpus": gpus} if (gpus := audit.subject.runner.scenario.gpus) else {})


def publish_run(run: Run) -> None:
    """Writes its timeline. A full disk costs only that."""
    from faultlab.report.html.page import write_files

    if run.dir and run.history.launches:
        with contextlib.suppress(OSError):
            write_files(run.scenario, run.history, run.judgement, run.dir)


def publish_audit(audit: Audit) -> None:
    from faultlab.report.html.audit_page import write_page

    with contextlib.suppress(OSError):
        write_page(audit)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(markdown(audit))


def markdown(audit: Audit) -> str:
    lines = [f"### {heading(audit)[0]} audit of {_plain(audit.name)}: {tally(audit)}", ""]
    lines += ["| Question | Answer | |", "|---|---|---|"]
    for answer in audit.answers():
        status = "**fail**" if answer.status == "fail" else answer.status
        lines.append(f"| {answer.question} | {status} | {_plain('; '.join([answer.detail, *answer.gaps]))} |")
    for bug in audit.bugs:
        lines += ["", f"**{bug.question}, {bug.symptom.severity}:** {_plain(bug.symptom.message)}", ""]
        lines += [f"- {_plain(line)}" for line in filter(None, [*evidence(bug), bug.symptom.remedy])]
        lines.append(f"- replay: {_plain(replay_command(bug))}")
    lines += [f"\n{_plain(note)}" for note in (*troubles(audit), *notes(audit))]
    return "\n".join([*lines, "", ""])


def _plain(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text, _LONGEST_LINE))
