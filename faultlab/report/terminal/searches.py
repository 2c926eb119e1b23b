"""Describes a sweep or a hunt: each distinct failure, the map, and the verdict."""

from __future__ import annotations

import contextlib
import shlex
from typing import Any

from rich.text import Text

from faultlab.report.sweep_map import MAP_FILE, SweepMap
from faultlab.report.terminal import run_report
from faultlab.report.terminal.cases import publish
from faultlab.report.text import HEADINGS, one_line, printable, with_warnings
from faultlab.runner.result import finding_json
from faultlab.search.engine import Search
from faultlab.search.experiments import Bug
from faultlab.search.job import MOST_EXAMPLES
from faultlab.search.outcomes import Outcome, bound, percent
from faultlab.wording import counted

_COUNTS: dict[Outcome, str] = {
    "pass": "passed",
    "fail": "failed",
    "known": "showed the known bug",
    "invalid": "proved nothing",
    "error": "broke faultlab",
}
_MOST_IN_FULL = 5  # Further failures get only their message and their replay command.
_LONGEST_ANNOUNCEMENT = 300


def publish_search(search: Search) -> None:
    """Write the pages of the failures, and a sweep's map. If the disk is full, only the pages are lost."""
    for bug in search.bugs:
        publish(bug.run)
    if search.trials:
        with contextlib.suppress(OSError):
            SweepMap.of(search).write_page(search.folder)


def summary_json(search: Search) -> dict[str, Any]:
    page = search.folder / MAP_FILE
    return {
        "scenario": search.name,
        "verdict": search.outcome,
        "runs": search.counts.total(),
        "failures": len(search.bugs),
        "verdicts": dict(search.counts),
        "seconds": round(search.seconds, 3),
        "seed": search.job.seed,
        "dir": str(search.folder),
        "map": str(page) if page.exists() else None,
        "notes": with_warnings(search.notes(), search.warnings()),
        "reasons": reasons(search),
    }


def bug_json(bug: Bug) -> dict[str, Any]:
    return {
        "scenario": bug.run.scenario.name,
        "findings": [finding_json(finding) for finding in bug.symptom.findings],
        "reproducer": str(bug.reproducer),
        "reproduced": [bug.rate.failures, bug.rate.runs],
        "cold": bug.cold,
        "seen": bug.seen,
        "dir": str(bug.run.dir),
    }


def reasons(search: Search) -> list[str]:
    """Return the reasons why the search proved less than it might have."""
    return [
        *(reason.message for reason in search.untested()),
        *(f"a run proved nothing: {reason}" for reason in search.invalid_runs),
        *(f"a run broke faultlab: {reason}" for reason in search.errors[:MOST_EXAMPLES]),
    ]


def describe_search(search: Search, *, replay: str = "faultlab run", with_map: bool = True) -> Text:
    """Return the whole report. `replay` is the command that takes a reproducer."""
    blocks = [_describe_bug(bug, replay) for bug in search.bugs]
    notes = [Text(f"  {printable(reason)}", "yellow") for reason in reasons(search)]
    notes += [Text(f"  {one_line(note)}", "dim") for note in search.notes()]
    if with_map and search.trials:
        blocks.append(SweepMap.of(search).describe())
        notes.append(Text(f"  map: {printable(str(search.folder / MAP_FILE))}"))
    return Text("\n\n").join([*blocks, Text("\n").join([headline(search), *notes])])


def announcement(bug: Bug) -> str:
    """Return the line that is printed as soon as a failure is found."""
    message = one_line(bug.symptom.message, _LONGEST_ANNOUNCEMENT)
    return f"found failure {bug.number}: {message} ({printable(str(bug.reproducer))})"


def title(search: Search) -> str:
    return f"{search.planners[0].name} of {search.name}"


def headline(search: Search) -> Text:
    counts, runs, kind = search.counts, search.counts.total(), search.planners[0].name
    found = counted(len(search.bugs), "distinct failure") if search.bugs else "no failure"
    tally = ", ".join(f"{counts[outcome]:,} {words}" for outcome, words in _COUNTS.items() if counts[outcome])
    text = f"{found} in {counted(runs, 'run')} ({tally})" if runs else "no fault was injected"
    if kind == "hunt" and search.outcome == "pass" and not counts["known"]:
        text += f", so under {percent(bound(counts['pass']))} of such schedules fail (95% confidence)"
    name = (one_line(search.name), "bold")
    details = (f" [{search.seconds:.1f} s, seed {search.job.seed}]", "dim")
    return Text.assemble(HEADINGS[search.outcome], f" {kind} of ", name, f": {text}", details)


def _describe_bug(bug: Bug, replay: str) -> Text:
    run, experiment = bug.run, bug.experiment
    command = f"{replay} {shlex.quote(str(bug.reproducer))}"
    if bug.number <= _MOST_IN_FULL:
        report = run_report.describe(run.scenario, run.history, run.judgement, run.dir, replay=command)
    else:
        report = Text(printable(f"{bug.symptom.message}\n  replay: {command}"))
    lines = [f"fault: {fault.describe()}" for fault in experiment.faults] or [
        "fails without an injected fault"
    ]
    if experiment.ranks:
        lines.append(f"ranks: {experiment.ranks}")
    lines.append(f"seen in {counted(bug.seen, 'run')}; reproducer: {bug.describe_confirmation()}")
    return Text.assemble(
        (f"[{bug.number}] ", "bold red"), report, *(f"\n  {printable(line)}" for line in lines)
    )
