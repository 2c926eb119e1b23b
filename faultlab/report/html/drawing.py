"""The data that the page's script draws. Times are whole microseconds from the launch's origin."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from faultlab.checks import Finding
from faultlab.history.model import Call, Launch, Process
from faultlab.report.chronicle import Row
from faultlab.report.html.lanes import Label, Lane, Span
from faultlab.report.moments import origin_s
from faultlab.report.text import one_line


class Drawing:
    def __init__(
        self, launch: Launch, lanes: list[Lane], findings: Sequence[Finding], rows: list[Row]
    ) -> None:
        self._launch, self._lanes, self._findings, self._rows = launch, lanes, findings, rows
        self._origin_s = origin_s(launch)
        self._labels: dict[Label, int] = {}
        self._indices = {lane.process: index for index, lane in enumerate(lanes)}
        calls = [call for finding in findings for call in finding.calls]
        calls += [moment.call for row in rows for moment in row.moments if moment.call]
        self._places: dict[Call, list[tuple[int, int, int]]] = {call: [] for call in calls}
        for lane_index, lane in enumerate(lanes):
            for row_index, row in enumerate(lane.rows):
                for index, span in enumerate(row):
                    if span.call in self._places:
                        self._places[span.call].append((lane_index, row_index, index))

    def data(self) -> dict[str, Any]:
        """`focuses` has one entry for each finding, then one for each row."""
        lanes = [self._lane(lane) for lane in self._lanes]
        return {
            "start": self._us(0),
            "end": self._us(self._launch.end),
            "lanes": lanes,
            "labels": [
                {"kind": label.kind, "name": label.name, "notes": label.notes} for label in self._labels
            ],
            "focuses": [*map(self._finding, self._findings), *map(self._row, self._rows)],
        }

    def _us(self, t_s: float) -> int:
        return round((t_s - self._origin_s) * 1e6)

    def _lane(self, lane: Lane) -> dict[str, Any]:
        marks = [
            {
                "t": self._us(m.t),
                "kind": m.kind,
                "name": one_line(m.text),
                "site": one_line(str(m.site or "")),
            }
            for m in lane.marks
        ]
        return {
            "name": lane.name,
            "start": self._us(lane.start),
            "end": self._us(lane.end),
            "rows": [self._columns(row) for row in lane.rows],
            "marks": marks,
        }

    def _columns(self, row: list[Span]) -> dict[str, list[int]]:
        return {
            "start": [self._us(span.start) for span in row],
            "end": [self._us(span.end) for span in row],
            "label": [self._labels.setdefault(span.label, len(self._labels)) for span in row],
            "nth": [span.call.nth if span.call else 0 for span in row],
        }

    def _finding(self, finding: Finding) -> dict[str, Any]:
        """With no calls to point at, a finding reaches to the end of those whom it names."""
        named = [*finding.culprit_processes, *finding.processes]
        ends = [] if finding.calls else [process.exit.t for process in named if process.exit]
        return self._focus([finding.t, *ends], finding.calls, named, finding.culprit_processes)

    def _row(self, row: Row) -> dict[str, Any]:
        calls = [moment.call for moment in row.moments if moment.call]
        return self._focus(
            [moment.t for moment in row.moments], calls, [moment.process for moment in row.moments]
        )

    def _focus(
        self,
        times: list[float],
        calls: Iterable[Call],
        named: Iterable[Process | None],
        culprits: Iterable[Process] = (),
    ) -> dict[str, Any]:
        places = [place for call in calls for place in self._places[call]]
        times = times + [t for lane, row, index in places for t in self._lanes[lane].rows[row][index][:2]]
        return {
            "start": self._us(min(times)),
            "end": self._us(max(times)),
            "spans": places,
            "lanes": [self._indices[process] for process in named if process in self._indices],
            "culprits": [self._indices[process] for process in culprits if process in self._indices],
        }
