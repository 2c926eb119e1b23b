"""The short timeline of the terminal report: the moments that matter, with equal ones merged."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.text import Text

from faultlab.checks import Finding, describe_ranks
from faultlab.checks.words import counted
from faultlab.history.model import Launch, Process
from faultlab.report.moments import Moment, instants, origin_s, troubles
from faultlab.report.text import one_line

if TYPE_CHECKING:
    from faultlab.scenario import Fault

_MOST_ROWS = 12
_WIDEST_WHO = 32
_WIDEST_WHAT = 64  # of the column: longer text pushes its own source line aside
_NOTABLE_SPREAD_S = 0.25
_STYLES = {"fault": "magenta", "abort": "yellow", "exit": "dim", "stuck": "dim"}
# What is kept when there are too many rows, lowest first. Evidence of a finding comes second.
_PRIORITIES = {"fault": 0, "stuck": 2, "abort": 2, "restart": 2, "leak": 2, "crash": 3}


@dataclass
class _Row:
    first: Moment
    evidence: bool
    last_t: float = 0.0
    processes: list[Process] = field(default_factory=list)

    @property
    def priority(self) -> int:
        return 1 if self.evidence and self.first.kind != "fault" else _PRIORITIES.get(self.first.kind, 4)


def chronicle(faults: Sequence[Fault], launch: Launch, findings: Sequence[Finding]) -> list[Text]:
    """One line a row, in order of time."""
    moments = sorted([*instants(faults, launch), *troubles(launch, findings)], key=lambda moment: moment.t)
    rows = _merged(_worth_telling(moments), findings)
    kept = _shortened(rows)
    lines = _table(kept, origin_s(launch))
    if len(kept) < len(rows):
        lines.append(Text(f"({counted(len(rows) - len(kept), 'more line')} left out)", "dim"))
    return lines


def _worth_telling(moments: list[Moment]) -> Iterator[Moment]:
    killed = {m.process for m in moments if m.kind == "fault" and m.text.startswith("killed")}
    for moment in moments:
        if moment.kind != "ended" and not (moment.kind == "crash" and moment.process in killed):
            yield moment


def _merged(moments: Iterator[Moment], findings: Sequence[Finding]) -> list[_Row]:
    calls = {call for finding in findings for call in finding.calls}
    rows: dict[Hashable, _Row] = {}
    for moment in moments:
        process, evidence = moment.process, moment.call in calls
        key = moment.text, moment.site, evidence, process and (process.role, process.attempt)
        row = rows.setdefault(key, _Row(moment, evidence))
        row.last_t = moment.t
        row.processes += [process] if process else []
    return list(rows.values())


def _shortened(rows: list[_Row]) -> list[_Row]:
    """A fault that fires again and again must not crowd out what it caused."""
    faults = [index for index, row in enumerate(rows) if row.first.kind == "fault"]
    repeats = set(faults[_MOST_ROWS // 4 : -1])
    by_priority = sorted(range(len(rows)), key=lambda index: (index in repeats, rows[index].priority))
    return [rows[index] for index in sorted(by_priority[:_MOST_ROWS])]


def _table(rows: list[_Row], origin: float) -> list[Text]:
    times = [f"{row.first.t - origin:+.3f}" for row in rows]
    whos = [one_line(describe_ranks(row.processes) or "faultlab", 2 * _WIDEST_WHO) for row in rows]
    whats = [_what(row, origin) for row in rows]
    time_width = max(map(len, times), default=0)
    who_width = max((len(who) for who in whos if len(who) <= _WIDEST_WHO), default=0)
    what_width = max((len(what) for what in whats if len(what) <= _WIDEST_WHAT), default=0)
    lines = []
    for row, time, who, what in zip(rows, times, whos, whats, strict=True):
        style = "red" if row.priority == 1 else _STYLES.get(row.first.kind, "")
        line = Text.assemble((time.rjust(time_width), "dim"), "  ", who.ljust(who_width), "  ", (what, style))
        if row.first.site:
            line.append(" " * max(0, what_width - len(what)) + f"  {one_line(str(row.first.site))}", "cyan")
        lines.append(line)
    return lines


def _what(row: _Row, origin: float) -> str:
    spread = row.last_t - row.first.t > _NOTABLE_SPREAD_S
    return one_line(row.first.text, 120) + (f" (last at {row.last_t - origin:+.3f})" if spread else "")
