"""The report on an audit: the answers first, then each cause, then what to type next."""

from __future__ import annotations

from rich.text import Text

from faultlab.audit.audit import Audit
from faultlab.audit.results import Answer, Bug
from faultlab.report import audits
from faultlab.report.excerpts import relevant_output, relevant_tracebacks
from faultlab.report.text import one_line, printable

_STYLES = {"pass": "green", "warning": "yellow", "fail": "bold red", "not tested": "yellow"}
_LONGEST_ANSWER = 110
_LONGEST_LINE = 400
_INDENT = 23  # of the text beside an answer


def announcement(bug: Bug) -> str:
    """One line, for the moment at which it is found."""
    return (
        f"found a {bug.symptom.severity} under {bug.question}: {one_line(bug.symptom.message, _LONGEST_LINE)}"
    )


def describe_audit(audit: Audit, *, replay: str = "faultlab run") -> Text:
    """`replay` is the command that takes a reproducer."""
    title = Text.assemble(
        audits.heading(audit), " audit of ", (one_line(audit.name), "bold"), f": {audits.tally(audit)}"
    )
    answers = audit.answers()
    table = [line for n, answer in enumerate(answers) for line in _answer(answer, answers[:n])]
    notes = [Text(printable(trouble), "yellow") for trouble in audits.troubles(audit)]
    notes += [Text(one_line(note, _LONGEST_LINE), "dim") for note in audit.subject.notes()]
    if (page := audit.folder / audits.AUDIT_PAGE).exists():
        notes.append(Text(f"page: {printable(audits.short_path(page))}"))
    blocks = [[title], table, *(_bug(bug, audit, replay) for bug in audit.bugs), notes]
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def _answer(answer: Answer, earlier: list[Answer]) -> list[Text]:
    """A reason is given in full, and once. A bug is only named here."""
    detail = one_line(answer.detail, _LONGEST_ANSWER if answer.bugs else _LONGEST_LINE)
    same = next((one for one in earlier if (one.status, one.detail) == (answer.status, answer.detail)), None)
    if same and answer.status == "not tested":
        detail = f"as under {same.question}"
    status = "FAIL" if answer.status == "fail" else answer.status
    line = Text.assemble(f"  {answer.question:<9}", (f"{status:<12}", _STYLES[answer.status]), detail)
    line.rstrip()
    return [line, *(Text(" " * _INDENT + one_line(gap, _LONGEST_LINE), "yellow") for gap in answer.gaps)]


def _bug(bug: Bug, audit: Audit, replay: str) -> list[Text]:
    label = f"{bug.question}: " if bug.is_failure else f"{bug.question} (warning): "
    lines = [
        Text.assemble((label, "bold red" if bug.is_failure else "yellow"), printable(bug.symptom.message))
    ]
    if bug.is_failure:
        lines += [Text(f"  {one_line(line, _LONGEST_LINE)}") for line in audits.evidence(bug)]
    if bug.probe is None and audit.subject.obstacle:
        lines += _error_with_no_fault(bug)
    if bug.symptom.remedy:
        lines.append(Text(f"  {printable(bug.symptom.remedy)}", "cyan"))
    confirmation = f"  ({bug.confirmation()})" if bug.reproduced[1] > 1 else ""
    return [
        *lines,
        Text.assemble(f"  replay: {printable(audits.replay_command(bug, replay))}", (confirmation, "dim")),
    ]


def _error_with_no_fault(bug: Bug) -> list[Text]:
    launch, findings = bug.run.history.launches[0], bug.symptom.findings
    excerpts = relevant_tracebacks(launch, findings) or relevant_output(launch, findings)
    return [Text(f"    {line}") for one in excerpts[:1] for line in printable(one.text).split("\n")]
