"""Describes an audit in the terminal: the answers first, then each cause, and then what to type next."""

from __future__ import annotations

from rich.text import Text

from faultlab.audit.audit import Answer, Audit
from faultlab.audit.questions import CLEAN
from faultlab.report import audits
from faultlab.report.excerpts import relevant_output, relevant_tracebacks
from faultlab.report.text import one_line, printable
from faultlab.search.experiments import Bug

_STYLES = {"pass": "green", "warning": "yellow", "fail": "bold red", "not tested": "yellow"}
_LONGEST_ANSWER = 110
_LONGEST_LINE = 400
_INDENT = 23  # The text beside an answer starts in this column.


def announcement(bug: Bug) -> str:
    """Return the line that is printed as soon as a bug is found."""
    return (
        f"found a {bug.symptom.severity} under {bug.planner}: {one_line(bug.symptom.message, _LONGEST_LINE)}"
    )


def describe_audit(audit: Audit, *, replay: str = "faultlab run") -> Text:
    """Return the whole report. `replay` is the command that takes a reproducer."""
    title = Text.assemble(
        audits.heading(audit), " audit of ", (one_line(audit.name), "bold"), f": {audits.tally(audit)}"
    )
    answers = audit.answers()
    table = [line for n, answer in enumerate(answers) for line in _answer(answer, answers[:n])]
    notes = [Text(printable(reason), "yellow") for reason in audits.reasons(audit)]
    notes += [Text(one_line(note, _LONGEST_LINE), "dim") for note in audit.notes()]
    if (page := audit.folder / audits.AUDIT_PAGE).exists():
        notes.append(Text(f"page: {printable(audits.short_path(page))}"))
    blocks = [[title], table, *(_bug(bug, audit, replay) for bug in audit.bugs), notes]
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def _answer(answer: Answer, earlier: list[Answer]) -> list[Text]:
    """Describe one answer. Each reason is given once and in full, whereas a bug is only named here."""
    detail = one_line(answer.detail, _LONGEST_ANSWER if answer.bugs else _LONGEST_LINE)
    same = next(
        (other for other in earlier if (other.status, other.detail) == (answer.status, answer.detail)), None
    )
    if same and answer.status == "not tested":
        detail = f"as under {same.question}"
    status = "FAIL" if answer.status == "fail" else answer.status
    line = Text.assemble(f"  {answer.question:<9}", (f"{status:<12}", _STYLES[answer.status]), detail)
    line.rstrip()
    return [line, *(Text(" " * _INDENT + one_line(why, _LONGEST_LINE), "yellow") for why in answer.untested)]


def _bug(bug: Bug, audit: Audit, replay: str) -> list[Text]:
    label = f"{bug.planner}: " if bug.is_failure else f"{bug.planner} (warning): "
    lines = [
        Text.assemble((label, "bold red" if bug.is_failure else "yellow"), printable(bug.symptom.message))
    ]
    if bug.is_failure:
        lines += [Text(f"  {one_line(line, _LONGEST_LINE)}") for line in audits.evidence(audit, bug)]
    if bug.planner == CLEAN and audit.job.blocker:
        lines += _error_with_no_fault(bug)
    if bug.symptom.hint:
        lines.append(Text(f"  {printable(bug.symptom.hint)}", "cyan"))
    confirmation = f"  ({audits.confirmation(bug)})" if audits.reproduced(bug)[1] > 1 else ""
    return [
        *lines,
        Text.assemble(f"  replay: {printable(audits.replay_command(bug, replay))}", (confirmation, "dim")),
    ]


def _error_with_no_fault(bug: Bug) -> list[Text]:
    launch, findings = bug.run.history.launches[0], bug.symptom.findings
    excerpts = relevant_tracebacks(launch, findings) or relevant_output(launch, findings)
    return [Text(f"    {line}") for line in printable(excerpts[0].text).split("\n")] if excerpts else []
