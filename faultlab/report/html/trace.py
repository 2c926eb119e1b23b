"""Writes a run in the JSON trace format that Perfetto and chrome://tracing read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from faultlab.report.html.lanes import Lane, Layout
from faultlab.report.text import printable

TraceEvent = dict[str, Any]

_BATCH = 1_000  # Events are encoded in batches, because as dicts they take four times the memory.


def trace(drawn: Sequence[Layout]) -> str:
    """Return the trace. Each lane is a process and each of its rows a thread. Launches follow one another."""
    events, parts = _events(drawn), []
    while batch := list(islice(events, _BATCH)):
        parts.append(json.dumps(batch, separators=(",", ":"))[1:-1])
    return f'{{"displayTimeUnit":"ms","traceEvents":[{",".join(parts)}]}}'


def _events(drawn: Sequence[Layout]) -> Iterator[TraceEvent]:
    ids = count(1)  # Real pids can repeat between launches, and Perfetto needs every tid to be unique.
    offset_s = 0.0
    for layout in drawn:
        prefix = f"launch {layout.launch.number}: " if len(drawn) > 1 else ""
        for lane in layout.lanes:
            yield from _lane(lane, prefix, ids, offset_s)
        for finding in layout.findings:
            yield _global("finding", f"{finding.check}: {finding.message}", offset_s + finding.t)
        if layout.omitted:
            yield _global("omitted", prefix + layout.omitted, offset_s)
        offset_s += layout.launch.end


def _global(category: str, name: str, t_s: float) -> TraceEvent:
    return {"ph": "i", "s": "g", "cat": category, "name": printable(name), "ts": _us(t_s)}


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
