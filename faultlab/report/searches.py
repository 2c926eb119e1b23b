"""Reports a sweep or a hunt: each distinct failure, the verdict, and a sweep's map.

On the map, each point is a row, and there is a column for each action and rank.
"""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from faultlab.grouping import grouped
from faultlab.report import diagnostics, github
from faultlab.report.diagnostics import Diagnostic
from faultlab.report.terminal import run_report
from faultlab.report.terminal.run_report import publish
from faultlab.report.text import (
    HEADINGS,
    PAGE_FILE,
    in_brief,
    notes_to_show,
    one_line,
    printable,
    tag,
    with_warnings,
)
from faultlab.runner.result import finding_json
from faultlab.search.engine import Search
from faultlab.search.experiments import Bug, Outcome, Trial, bound, percent
from faultlab.search.job import MOST_EXAMPLES
from faultlab.wording import counted

_COUNTS: dict[Outcome, str] = {
    "pass": "passed",
    "fail": "failed",
    "known": "showed the known bug",
    "invalid": "proved nothing",
    "error": "broke faultlab",
}
_MOST_IN_FULL = 5  # Further failures are shown without the report of their run.
MAP_FILE = "map.html"
_MARKS = {"pass": ".", "known": "k", "invalid": "?", "skip": "?", "error": "!"}
_STYLES = {"pass": "green", "known": "cyan", "fail": "bold red", "error": "bold red"}
_LEGEND = {"pass": "passed", "known": "known bug", "invalid": "proved nothing", "error": "faultlab broke"}
_MOST_ROWS = 60  # A longer map shows only the rows that did not pass in the terminal.


def publish_search(search: Search) -> None:
    """Write the failures' pages and annotations, and a sweep's map. A full disk loses only the pages."""
    github.annotate(_diagnostic(bug, "faultlab run") for bug in search.bugs)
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
        "code": bug.symptom.public_code,
        "title": bug.symptom.title,
        "severity": bug.symptom.severity,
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


def describe_search(
    search: Search, *, replay: str = "faultlab run", with_map: bool = True, verbose: bool = False
) -> Text:
    """Return the whole report. `replay` is the command that takes a reproducer."""
    found = [_diagnostic(bug, replay, is_in_full=bug.number <= _MOST_IN_FULL) for bug in search.bugs]
    blocks = [_describe_bug(*pair, verbose=verbose) for pair in zip(search.bugs, found, strict=True)]
    notes = [Text(f"  {printable(reason)}", "yellow") for reason in reasons(search)]
    notes += [Text(f"  {one_line(note)}", "dim") for note in notes_to_show(search.notes(), verbose=verbose)]
    if with_map and search.trials:
        blocks.append(SweepMap.of(search).describe())
        notes.append(Text(f"  map: {printable(str(search.folder / MAP_FILE))}"))
    if pointer := diagnostics.pointer_for(found):
        notes.append(Text(f"  {pointer}", "dim"))
    return Text("\n\n").join([*blocks, Text("\n").join([headline(search), *notes])])


def announcement(bug: Bug) -> str:
    """Return the line that is printed as soon as a failure is found."""
    what = diagnostics.announced(bug.symptom)
    return f"found failure {bug.number}: {what} ({printable(str(bug.reproducer))})"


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


def _summary(bug: Bug) -> str:
    symptom = bug.symptom
    return f"{tag(symptom.severity, symptom.public_code)}: {in_brief(symptom.message, symptom.title)}"


def _diagnostic(bug: Bug, replay: str, *, is_in_full: bool = False) -> Diagnostic:
    """Present a bug, with the faults that bring it out. Its number is its mark on the map."""
    experiment, diagnostic = bug.experiment, diagnostics.of_bug(bug, has_traceback=is_in_full)
    lines = [f"fault: {fault.describe()}" for fault in experiment.faults]
    if not lines:
        lines.append("fails without an injected fault")
    if experiment.ranks:
        lines.append(f"ranks: {experiment.ranks}")
    lines += [f"check: {f.check}" for f in bug.symptom.findings[:1] if f.check != diagnostic.code]
    lines.append(f"seen in {counted(bug.seen, 'run')}; reproducer: {bug.describe_confirmation()}")
    return replace(
        diagnostic,
        remark=f"failure {bug.number}",
        evidence=(*diagnostic.evidence, *lines),
        replay=f"{replay} {shlex.quote(str(bug.reproducer))}",
    )


def _describe_bug(bug: Bug, diagnostic: Diagnostic, *, verbose: bool) -> Text:
    if bug.number > _MOST_IN_FULL:
        return diagnostics.describe(diagnostic)
    run = bug.run
    others = tuple(finding for finding in run.findings if finding not in bug.symptom.findings[:1])
    also = run_report.diagnostics_of(
        run.scenario, run.history, replace(run.judgement, findings=others), run.dir, replay=None
    )
    judged = run.scenario, run.history, run.judgement, run.dir
    return Text("\n\n").join(run_report.body([diagnostic, *also], *judged, verbose=verbose))


class Cell(NamedTuple):
    """One run on the map. It is plain data, so that an xdist worker on another host can send it."""

    order: int  # This is the fault's position in the program.
    point: str
    site: str
    rank: str
    action: str
    outcome: str
    failure: int | None
    fault: str

    @classmethod
    def of(cls, trial: Trial) -> Cell:
        target, (fault,) = trial.experiment.target, trial.experiment.faults
        assert target
        point, site, rank, (_, order), _ = target
        failure = trial.bugs[0].number if trial.bugs else None
        return cls(order, point, site, rank, fault.do, trial.outcome, failure, fault.describe())


class Entry(NamedTuple):
    """A failure in the map's legend. Its number is its position there, counted from 1."""

    signature: str
    message: str
    page: str
    reproducer: str


class _Row(NamedTuple):
    point: str
    site: str
    cells: list[Cell | None]  # These are sorted by action, and then by rank.


@dataclass
class SweepMap:
    name: str
    cells: list[Cell]
    entries: list[Entry]
    notes: list[str]

    @classmethod
    def of(cls, sweep: Search) -> SweepMap:
        entries = [
            Entry(bug.symptom.signature, _summary(bug), f"{bug.run.dir}/{PAGE_FILE}", str(bug.reproducer))
            for bug in sweep.bugs
        ]
        cells = [Cell.of(trial) for trial in sweep.trials]
        return cls(sweep.name, cells, entries, with_warnings(sweep.notes(), sweep.warnings()))

    def absorb(self, other: SweepMap) -> None:
        """Add the cells and failures of another worker's share of the same sweep."""
        known = {entry.signature for entry in self.entries}
        self.entries += [entry for entry in other.entries if entry.signature not in known]
        numbers = {entry.signature: number for number, entry in enumerate(self.entries, 1)}
        self.cells += [
            cell._replace(failure=cell.failure and numbers[other.entries[cell.failure - 1].signature])
            for cell in other.cells
        ]

    def describe(self) -> Text:
        actions, ranks, rows = self._grid()
        shown = rows if len(rows) <= _MOST_ROWS else [row for row in rows if _is_notable(row)][:_MOST_ROWS]
        labels = [(one_line(row.point, 60), one_line(row.site, 40)) for row in shown]
        point_width, site_width = (max((len(label[i]) for label in labels), default=4) for i in (0, 1))
        width = max(len(text) for text in (*ranks, str(len(self.entries)))) + 1
        block = max(width * len(ranks), *(len(action) + 1 for action in actions)) + 2
        indent = point_width + site_width + 4
        numbers = "".join(rank.ljust(width) for rank in ranks).ljust(block)
        lines = [
            Text(" " * indent + "".join(action.ljust(block) for action in actions), "bold"),
            Text("rank  ".rjust(indent) + numbers * len(actions), "dim"),
        ]
        for (point, site), row in zip(labels, shown, strict=True):
            line = Text.assemble(point.ljust(point_width + 2), (site.ljust(site_width + 2), "cyan"))
            for index, cell in enumerate(row.cells):
                line.pad_right(indent + index // len(ranks) * block + index % len(ranks) * width - len(line))
                line.append(_mark(cell), _STYLES.get(cell.outcome, "yellow") if cell else "")
            lines.append(line)
        if len(shown) < len(rows):
            lines.append(Text(f"({len(rows) - len(shown):,} more rows are on the page)", "dim"))
        lines.append(Text("   ".join(self._legend()), "dim"))
        for line in lines:
            line.rstrip()
        return Text("\n").join(Text("  ") + line for line in lines)

    def write_page(self, folder: Path) -> Path:
        from faultlab.report.html.page import link_from, render, write_whole

        link = functools.partial(link_from, folder)
        actions, ranks, rows = self._grid()
        grid: dict[str, Any] = {"actions": actions, "ranks": ranks, "rows": rows, "legend": self._legend()}
        page = render("map.html", styles=["map.css"], map=self, mark=_mark, link=link, **grid)
        write_whole(folder / MAP_FILE, page)
        return folder / MAP_FILE

    def _grid(self) -> tuple[list[str], list[str], list[_Row]]:
        cells = sorted(self.cells)
        actions = list(dict.fromkeys(cell.action for cell in cells))
        ranks = sorted({cell.rank for cell in cells}, key=_by_number)
        rows = []
        for row in grouped(cells, lambda cell: (cell.point, cell.site)):
            found = {(cell.action, cell.rank): cell for cell in row}
            rows.append(_Row(row[0].point, row[0].site, [found.get((a, r)) for a in actions for r in ranks]))
        return actions, ranks, rows

    def _legend(self) -> list[str]:
        outcomes = {cell.outcome for cell in self.cells}
        marks = [f"{_MARKS[outcome]} {words}" for outcome, words in _LEGEND.items() if outcome in outcomes]
        if "fail" in outcomes:
            marks.append("N failure N")
        return [*marks, "blank: not tried"]


def _by_number(rank: str) -> tuple[bool, list[int]]:
    return "#" in rank, [int(number) for number in re.findall(r"\d+", rank)]


def _mark(cell: Cell | None) -> str:
    return "" if cell is None else str(cell.failure or _MARKS[cell.outcome])


def _is_notable(row: _Row) -> bool:
    return any(cell and cell.outcome != "pass" for cell in row.cells)
