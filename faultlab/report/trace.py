"""A run in the JSON trace format that Perfetto and chrome://tracing read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from faultlab.checks import Judgement
from faultlab.history.model import Launch
from faultlab.report.lanes import Lane
from faultlab.report.summary import findings_of
from faultlab.report.text import printable

TraceEvent = dict[str, Any]


def trace(drawn: Sequence[tuple[Launch, list[Lane]]], judgement: Judgement) -> str:
    """Each lane is a process, and each of its rows a thread. Launches follow one another."""
    events: list[TraceEvent] = []
    ids = count(1)  # real pids can repeat between launches, and Perfetto wants no tid twice
    offset_s = 0.0
    for launch, lanes in drawn:
        prefix = f"launch {launch.number}: " if len(drawn) > 1 else ""
        for lane in lanes:
            events += _lane(lane, prefix, ids, offset_s)
        for finding in findings_of(judgement, launch):
            name = printable(f"{finding.check}: {finding.message}")
            events.append(
                {"ph": "i", "s": "g", "cat": "finding", "name": name, "ts": _us(offset_s + finding.t)}
            )
        offset_s += launch.end
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":"))


def _us(t_s: float) -> int:
    return round(t_s * 1e6)


def _lane(lane: Lane, prefix: str, ids: Iterator[int], offset_s: float) -> Iterator[TraceEvent]:
    pid = next(ids)
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": prefix + lane.name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
    yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": pid, "args": {"name": "events"}}
    for mark in lane.marks:
        at = {"pid": pid, "tid": pid, "ts": _us(offset_s + mark.t)}
        args = {"source": printable(str(mark.site))} if mark.site else {}
        yield {"ph": "i", "s": "t", "cat": mark.kind, "name": printable(mark.text), **at, "args": args}
    for row in lane.rows:
        tid = next(ids)
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": "calls"}}
        for start, end, label, call in row:
            ts = _us(offset_s + start)
            yield {
                "ph": "X",
                "cat": label.kind,
                "name": label.name,
                "pid": pid,
                "tid": tid,
                "ts": ts,
                "dur": _us(offset_s + end) - ts,
                "args": {"nth": call.nth, "notes": label.notes} if call else {"notes": label.notes},
            }
