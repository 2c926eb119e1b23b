"""Draws the map of a sweep, in the terminal and as a page.

Each point is a row, and there is a column for each action and rank.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from faultlab.grouping import grouped
from faultlab.report.text import PAGE_FILE, one_line, with_warnings
from faultlab.search.engine import Search
from faultlab.search.experiments import Trial

MAP_FILE = "map.html"

_MARKS = {"pass": ".", "known": "k", "invalid": "?", "skip": "?", "error": "!"}
_STYLES = {"pass": "green", "known": "cyan", "fail": "bold red", "error": "bold red"}
_LEGEND = {"pass": "passed", "known": "known bug", "invalid": "proved nothing", "error": "faultlab broke"}
_MOST_ROWS = 60  # A longer map shows only the rows that did not pass in the terminal.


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
        point, site, rank, (_, order) = target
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
            Entry(
                bug.symptom.signature, bug.symptom.message, f"{bug.run.dir}/{PAGE_FILE}", str(bug.reproducer)
            )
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
        grid: dict[str, Any] = {
            "actions": actions,
            "ranks": ranks,
            "rows": rows,
            "legend": list(self._legend()),
        }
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

    def _legend(self) -> Iterator[str]:
        outcomes = {cell.outcome for cell in self.cells}
        yield from (f"{_MARKS[outcome]} {words}" for outcome, words in _LEGEND.items() if outcome in outcomes)
        if "fail" in outcomes:
            yield "N failure N"
        yield "blank: not tried"


def _by_number(rank: str) -> tuple[bool, list[int]]:
    return "#" in rank, [int(number) for number in re.findall(r"\d+", rank)]


def _mark(cell: Cell | None) -> str:
    return "" if cell is None else str(cell.failure or _MARKS[cell.outcome])


def _is_notable(row: _Row) -> bool:
    return any(cell and cell.outcome != "pass" for cell in row.cells)
