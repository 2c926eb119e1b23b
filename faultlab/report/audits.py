"""Reports an audit: in the terminal, as JSON, as a page and as a Markdown summary.

Each report gives the answers first, then each cause, and then what to type next.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rich.text import Text

from faultlab.audit.audit import STATUSES, Answer, Audit, status_of
from faultlab.audit.questions import CLEAN
from faultlab.audit.symptoms import culprits_of
from faultlab.grouping import grouped
from faultlab.report import diagnostics, github
from faultlab.report.diagnostics import Diagnostic
from faultlab.report.excerpts import relevant_output, relevant_tracebacks
from faultlab.report.html.page import link_from, render, write_files, write_whole
from faultlab.report.text import (
    HEADINGS,
    PAGE_FILE,
    as_markdown,
    notes_to_show,
    one_line,
    printable,
    short_path,
    with_warnings,
)
from faultlab.runner.result import Run, finding_json
from faultlab.search.experiments import Bug, Symptom, Trial
from faultlab.search.job import MOST_EXAMPLES
from faultlab.wording import counted, describe_ranks, source_text

AUDIT_PAGE = "audit.html"

_STYLES = {"pass": "green", "warning": "yellow", "fail": "bold red", "not tested": "yellow"}
_LONGEST_LINE = 400
_INDENT = 23  # The text beside an answer starts in this column.
_CSS_CLASSES = {"pass": "pass", "fail": "fail", "warning": "warning", "not tested": "invalid"}


class _Row(NamedTuple):
    point: str
    site: str
    cells: list[list[Trial]]  # There is one cell for each question.


def heading(audit: Audit) -> tuple[str, str]:
    """Return the verdict's word, and its style in a terminal."""
    return ("INCOMPLETE", "bold yellow") if audit.outcome in ("invalid", "skip") else HEADINGS[audit.outcome]


def _counts(audit: Audit) -> dict[str, int]:
    """Count the bugs. One that is accepted is neither a failure nor a warning."""
    counting = audit.unaccepted_bugs
    failures = sum(bug.is_failure for bug in counting)
    accepted = len(audit.bugs) - len(counting)
    return {"failures": failures, "warnings": len(counting) - failures, "accepted": accepted}


def tally(audit: Audit) -> str:
    counts = _counts(audit)
    parts = [counted(counts["failures"], "failure") if counts["failures"] else "no failure"]
    if counts["warnings"]:
        parts.append(counted(counts["warnings"], "warning"))
    if counts["accepted"]:
        parts.append(f"{counts['accepted']} accepted")
    if untested := sum(answer.status == "not tested" for answer in audit.answers()):
        parts.append(f"{counted(untested, 'question')} not tested")
    return f"{', '.join(parts)} ({counted(audit.runs, 'run')}, {audit.seconds:.0f} s)"


def reasons(audit: Audit) -> list[str]:
    """Return what cut the audit short. Why a job cannot be audited at all is said in the answers."""
    lines = [reason.message for reason in audit.untested() if reason is not audit.job.blocker]
    return lines + [f"faultlab broke in a run: {error}" for error in audit.errors[:MOST_EXAMPLES]]


def warnings(audit: Audit) -> list[str]:
    return [*audit.warnings(), *map(str, audit.idle_acceptances().values())]


def notes(audit: Audit) -> list[str]:
    return with_warnings(_remarks(audit), warnings(audit))


def _remarks(audit: Audit) -> list[str]:
    """Return how the runs were made, and what the checks left out of the profile's runs and of the bugs'."""
    profile = audit.job.learned
    runs = [*(profile.runs.values() if profile else ()), *(bug.run for bug in audit.bugs)]
    return list(dict.fromkeys([*audit.notes(), *(note for run in runs for note in run.judgement.notes)]))


def diagnostic_of(audit: Audit, bug: Bug, replay: str = "faultlab run") -> Diagnostic:
    """Present a bug. One that is accepted keeps only its title, the place of its line, and the reason."""
    excerpts = _error_with_no_fault(bug) if bug.planner == CLEAN and audit.job.blocker else []
    diagnostic = replace(diagnostics.of_bug(bug, has_traceback=bool(excerpts)), remark=f"under {bug.planner}")
    if (reason := audit.reason_to_accept(bug)) is not None:
        line = diagnostic.to_change and diagnostic.to_change._replace(lines=(), label="")
        return replace(diagnostic, to_change=line, places=(), evidence=(), help=None, accepted=reason)
    lines = []
    if bug.is_failure and (culprits := culprits_of(bug.symptom)):
        lines.append(f"culprit: {describe_ranks(culprits)}")
    if bug.planner != CLEAN and (window := audit.window(bug)):
        actions = " and ".join(fault.do for fault in bug.experiment.faults)
        lines.append(f"fault: {actions} {window}" if actions else f"run: {window}")
    lines += excerpts
    if reproduced(bug)[1] > 1:
        lines.append(confirmation(bug))
    return replace(diagnostic, evidence=(*diagnostic.evidence, *lines), replay=replay_command(bug, replay))


def _error_with_no_fault(bug: Bug) -> list[str]:
    launch, findings = bug.run.history.launches[0], bug.symptom.findings
    excerpts = relevant_tracebacks(launch, findings) or relevant_output(launch, findings)
    return [excerpt.text for excerpt in excerpts[:1]]


def label(bug: Bug) -> str:
    return f"{diagnostics.announced(bug.symptom)} (under {bug.planner})"


def site_of(symptom: Symptom) -> str:
    """Return the line to change, or "" if no evidence shows it."""
    place = symptom.place_to_change
    return source_text(place.site, place.library) if place else ""


def reproduced(bug: Bug) -> tuple[int, int]:
    """Count the runs that showed a bug, and all runs that were made for it, the cold one included."""
    return bug.rate.failures + (bug.cold is True), bug.rate.runs + (bug.cold is not None)


def confirmation(bug: Bug) -> str:
    failures, runs = reproduced(bug)
    cold = {None: "", True: ", one from a cold start", False: "; not from a cold start"}[bug.cold]
    return f"failed in {failures} of {counted(runs, 'run')}{cold}"


def bug_json(audit: Audit, bug: Bug) -> dict[str, Any]:
    culprits = culprits_of(bug.symptom)
    return {
        "scenario": audit.name,
        "question": bug.planner,
        "code": bug.symptom.public_code,
        "title": bug.symptom.title,
        "severity": bug.symptom.severity,
        "accepted": audit.reason_to_accept(bug),
        "message": bug.symptom.message,
        "remedy": bug.symptom.hint,
        "findings": [finding_json(finding) for finding in bug.symptom.findings],
        "culprits": sorted({process.rank for process in culprits if process.rank is not None}),
        "site": site_of(bug.symptom) or None,
        "window": audit.window(bug),
        "reproducer": str(bug.reproducer),
        "reproduced": list(reproduced(bug)),
        "cold": bug.cold,
        "dir": str(bug.run.dir),
    }


def replay_command(bug: Bug, replay: str = "faultlab run") -> str:
    return f"{replay} {shlex.quote(short_path(bug.reproducer))}"


def summary_json(audits: Sequence[Audit]) -> dict[str, Any]:
    """Sum up the audits of several jobs. Each question gets its worst answer."""
    cases = [_case_json(audit) for audit in audits]
    totals = {key: sum(case[key] for case in cases) for key in ("runs", "failures", "warnings", "accepted")}
    answers = [answer for audit in audits for answer in audit.answers()]
    questions = {
        answer.question: min((a.status for a in answers if a.question == answer.question), key=STATUSES.index)
        for answer in answers
    }
    return {"summary": totals, "questions": questions, "cases": cases}


def _case_json(audit: Audit) -> dict[str, Any]:
    answers = audit.answers()
    return {
        "scenario": audit.name,
        "verdict": audit.outcome,
        "runs": audit.runs,
        **_counts(audit),
        "questions": {answer.question: answer.status for answer in answers},
        "not_tested": {answer.question: _untested(answer) for answer in answers if _untested(answer)},
        "seconds": round(audit.seconds, 3),
        "seed": audit.job.seed,
        "dir": str(audit.folder),
        "page": str(audit.folder / AUDIT_PAGE),
        "notes": notes(audit),
        "reasons": reasons(audit),
    } | ({"gpus": gpus} if (gpus := audit.job.scenario.gpus) else {})


def _untested(answer: Answer) -> list[str]:
    return [answer.detail] if answer.status == "not tested" else list(answer.untested)


def publish_run(trial: Trial, run: Run) -> None:
    """Write a run's timeline, with the audit's verdict on it. If the disk is full, only the page is lost."""
    if not (run.dir and run.history.launches):
        return
    judgement = run.judgement
    if status_of(trial) == "pass":  # The job may have failed loudly, which is correct after a fault.
        accepted = (f"the audit accepts this: {finding.message}" for finding in judgement.findings)
        judgement = replace(
            judgement, verdict="pass", findings=(), untested=(), notes=(*judgement.notes, *accepted)
        )
    with contextlib.suppress(OSError):
        write_files(run.scenario, run.history, judgement, run.dir)


def publish_audit(audit: Audit) -> None:
    """Write the audit's page and, under GitHub Actions, its summary and annotations."""
    github.annotate(diagnostic_of(audit, bug) for bug in audit.bugs)
    with contextlib.suppress(OSError):
        write_whole(audit.folder / AUDIT_PAGE, _page(audit))
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(markdown(audit))


def _page(audit: Audit) -> str:
    """Render the answers, each bug, and a map of the points with links to their runs."""
    targets = {trial: trial.experiment.target for trial in audit.trials if trial.experiment.target}
    trials = sorted(targets, key=lambda trial: targets[trial].position)
    questions = [name for name in audit.questions if any(trial.planner == name for trial in trials)]
    rows = []
    points = {trial: ", ".join((target.point, *target.setting)) for trial, target in targets.items()}
    for row in grouped(trials, lambda trial: (points[trial], targets[trial].site)):
        cells = [[trial for trial in row if trial.planner == name] for name in questions]
        rows.append(_Row(points[row[0]], targets[row[0]].site, cells))
    found = [diagnostic_of(audit, bug) for bug in audit.bugs]
    return render(
        "audit.html",
        styles=["map.css", "audit.css"],
        audit=audit,
        found=found,
        pointer=diagnostics.pointer_for(found),
        words=sys.modules[__name__],
        classes=_CSS_CLASSES,
        questions=questions,
        rows=rows,
        page_file=PAGE_FILE,
        link=lambda path: link_from(audit.folder, path),
    )


def markdown(audit: Audit) -> str:
    lines = [f"### {heading(audit)[0]} audit of {as_markdown(audit.name)}: {tally(audit)}", ""]
    lines += ["| Question | Answer | |", "|---|---|---|"]
    for answer in audit.answers():
        status = "**fail**" if answer.status == "fail" else answer.status
        detail = as_markdown("; ".join([answer.detail, *answer.untested]))
        lines.append(f"| {answer.question} | {status} | {detail} |")
    found = [diagnostic_of(audit, bug) for bug in audit.bugs]
    lines += [line for diagnostic in found for line in ("", *diagnostics.markdown(diagnostic))]
    lines += [f"\n{as_markdown(note)}" for note in (*reasons(audit), *notes(audit))]
    if pointer := diagnostics.pointer_for(found):
        lines.append(f"\n{pointer}")
    return "\n".join([*lines, "", ""])


def announcement(bug: Bug) -> str:
    """Return the line that is printed as soon as a bug is found."""
    return f"found a {bug.symptom.severity} under {bug.planner}: {one_line(bug.symptom.title)}"


def describe_audit(audit: Audit, *, replay: str = "faultlab run", verbose: bool = False) -> Text:
    """Return the whole report. `replay` is the command that takes a reproducer."""
    title = Text.assemble(heading(audit), " audit of ", (one_line(audit.name), "bold"), f": {tally(audit)}")
    answers = audit.answers()
    table = [line for n, answer in enumerate(answers) for line in _answer(answer, answers[:n])]
    footer = [Text(printable(reason), "yellow") for reason in reasons(audit)]
    remarks = notes_to_show(_remarks(audit), verbose=verbose)
    footer += [Text(one_line(note, _LONGEST_LINE), "dim") for note in remarks]
    if (page := audit.folder / AUDIT_PAGE).exists():
        footer.append(Text(f"page: {printable(short_path(page))}"))
    found = [diagnostic_of(audit, bug, replay) for bug in audit.bugs]
    if pointer := diagnostics.pointer_for(found):
        footer.append(Text(pointer, "dim"))
    found.sort(key=lambda diagnostic: diagnostic.accepted is not None)
    blocks = [[title], table, *([diagnostics.describe(diagnostic)] for diagnostic in found), footer]
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def _answer(answer: Answer, earlier: list[Answer]) -> list[Text]:
    """Describe one answer. Each reason is given once and in full, whereas a bug is only named here."""
    detail = one_line(answer.detail, _LONGEST_LINE)
    same = next(
        (other for other in earlier if (other.status, other.detail) == (answer.status, answer.detail)), None
    )
    if same and answer.status == "not tested":
        detail = f"as under {same.question}"
    status = "FAIL" if answer.status == "fail" else answer.status
    line = Text.assemble(f"  {answer.question:<9}", (f"{status:<12}", _STYLES[answer.status]), detail)
    line.rstrip()
    return [line, *(Text(" " * _INDENT + one_line(why, _LONGEST_LINE), "yellow") for why in answer.untested)]
