"""Writes self-contained HTML pages, and builds the page of one run.

`write_files` lays out each launch, and writes the run's page and trace. The page's text comes from the
template `assets/run.html`. Its time axis is drawn in the browser, from the data that `_Drawing` embeds.
`render` inlines all styles and scripts, so a page loads nothing. The trace is in the JSON format that
Perfetto and chrome://tracing read.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from importlib.resources import files
from itertools import count, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from faultlab.checks import fired
from faultlab.findings import Finding, Judgement
from faultlab.history.folders import replace_file
from faultlab.history.model import Call, History, Process
from faultlab.report import diagnostics
from faultlab.report.diagnostics import Diagnostic
from faultlab.report.excerpts import distinct_tracebacks, merged_stacks
from faultlab.report.html.lanes import Label, Lane, Layout, Span, lay_out
from faultlab.report.moments import Row, chronicle, origin_s, paired
from faultlab.report.quotes import Sources
from faultlab.report.text import (
    HEADINGS,
    PAGE_FILE,
    TRACE_FILE,
    findings_of,
    headline,
    one_line,
    other_reasons,
    printable,
    remarks,
    visible,
)
from faultlab.runner.redaction import PAGE_BYTES
from faultlab.scenario import Scenario
from faultlab.wording import clipped, describe_ranks, exit_text

# These limits keep a page small. The run's folder has everything.
_MOST_ROWS = 100
_OUTPUT_BYTES = 2 << 20  # for all streams of a launch together
_STRICT_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'"
TraceEvent = dict[str, Any]
_BATCH = 1_000  # Events are encoded in batches, because as dicts they take four times the memory.


def write_files(scenario: Scenario, history: History, judgement: Judgement, folder: Path) -> Path:
    """Write `report.html` and `trace.json` into `folder`, and return the path of the page."""
    drawn = [
        lay_out(plan, launch, findings_of(judgement, launch)) for plan, launch in paired(scenario, history)
    ]
    write_whole(folder / TRACE_FILE, trace(drawn))
    write_whole(folder / PAGE_FILE, _run_page(scenario, judgement, drawn, Sources(scenario, history, folder)))
    return folder / PAGE_FILE


def link_from(folder: Path, path: Path | str) -> str:
    """Return the relative URL by which a page in `folder` links to a file."""
    return "./" + quote(os.fsencode(os.path.relpath(path, folder)))


def write_whole(path: Path, text: str) -> None:
    """Write a file so that a reader sees either the old text or the new, never a part."""
    replace_file(path, [text.encode()])


def _run_page(scenario: Scenario, judgement: Judgement, drawn: Sequence[Layout], sources: Sources) -> str:
    present = partial(diagnostics.of_findings, sources=sources, most_details=_MOST_ROWS)
    launches = [_launch(layout, present(layout.findings, has_launches=False)) for layout in drawn]
    warnings = present(judgement.warnings, has_launches=len(drawn) > 1)
    found = [*(finding for launch in launches for finding in launch["findings"]), *warnings]
    return render(
        "run.html",
        styles=["run.css"],
        scripts=["layout.js", "paint.js", "timeline.js"],
        scenario=scenario,
        verdict=judgement.verdict,
        verdict_word=HEADINGS[judgement.verdict][0],
        headline=headline(judgement),
        notices=other_reasons(judgement),
        remarks=remarks(judgement),
        launches=launches,
        describe_ranks=describe_ranks,
        warnings=warnings,
        pointer=diagnostics.pointer_for(found),
    )


def _launch(layout: Layout, found: list[Diagnostic]) -> dict[str, Any]:
    plan, launch, findings = layout.plan, layout.launch, layout.findings
    rows, left_out = chronicle(plan, launch, findings, _MOST_ROWS)
    processes = [lane.process for lane in layout.lanes if lane.process]
    stream_bytes = min(PAGE_BYTES, _OUTPUT_BYTES // (2 * len(processes) or 1))
    return {
        "number": launch.number,
        "origin": "the first fault" if launch.firings else "the start",
        "findings": found,
        "faults": [*zip((fault.describe() for fault in plan.faults), fired(plan, launch), strict=True)],
        "rows": rows,
        "left_out": left_out,
        "omitted": layout.omitted,
        "drawing": _Drawing(layout, rows).data(),
        "tracebacks": distinct_tracebacks(processes),
        "stacks": merged_stacks(processes),
        "processes": [_process(process, stream_bytes) for process in processes],
    }


def _process(process: Process, stream_bytes: int) -> dict[str, Any]:
    stdout, stderr = process.output.tails(stream_bytes)
    texts = {
        "command": shlex.join(process.argv),
        "values": "\n".join(clipped(f"{name} = {value!r}") for name, value in process.values.items()),
        "stdout": stdout,
        "stderr": stderr,
        "all stacks": process.stacks[:stream_bytes],
    }
    return {
        "name": process.name,
        "ending": _ending(process),
        "texts": {name: text for name, text in texts.items() if text},
    }


def _ending(process: Process) -> str:
    if process.exit is None:
        return "its end is not recorded"
    return "ended by faultlab" if process.exit.ended_as else exit_text(process.exit)


class _Drawing:
    """The data that the page's script draws. Times are whole microseconds from the launch's origin."""

    def __init__(self, layout: Layout, rows: list[Row]) -> None:
        self._launch, self._lanes, self._findings = layout.launch, layout.lanes, layout.findings
        self._rows = rows
        self._origin_s = origin_s(layout.launch)
        self._labels: dict[Label, int] = {}
        self._indices = {lane.process: index for index, lane in enumerate(layout.lanes)}
        calls = [call for finding in layout.findings for call in finding.calls]
        calls += [moment.call for row in rows for moment in row.moments if moment.call]
        self._places: dict[Call, list[tuple[int, int, int]]] = {call: [] for call in calls}
        for lane_index, lane in enumerate(layout.lanes):
            for row_index, row in enumerate(lane.rows):
                for index, span in enumerate(row):
                    if span.call in self._places:
                        self._places[span.call].append((lane_index, row_index, index))

    def data(self) -> dict[str, Any]:
        """Return the data as JSON values. `focuses` has an entry for each finding, then for each row."""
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
        """Return what to highlight. A finding that cites no calls extends to the exits of its processes."""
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


def render(
    template: str, *, styles: Sequence[str] = (), scripts: Sequence[str] = (), **context: object
) -> str:
    """Render a template that extends `base.html`. Each name is that of a file in `assets/`.

    Every string that is shown is made `visible` and escaped. The page's content security policy admits only
    these styles and scripts, so a template can use no `style` or `on...` attribute.
    """
    style, script = _inlined(("base.css", *styles)), _inlined(tuple(scripts))
    policy = f"{_STRICT_POLICY}; style-src {_hash(style)}; script-src {_hash(script)}"
    return _environment().get_template(template).render(context, policy=policy, style=style, script=script)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: (
            visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _asset(name: str) -> str:
    return (files("faultlab.report.html") / "assets" / name).read_text(encoding="utf-8")


@cache
def _inlined(names: tuple[str, ...]) -> Markup:
    return Markup("\n".join(map(_asset, names)))


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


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
            yield _global("finding", f"{finding.code}: {finding.message}", offset_s + finding.t)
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
