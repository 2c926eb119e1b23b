"""The page of one run."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from faultlab.checks import Finding, Judgement, describe_ranks, fired
from faultlab.history.model import Process
from faultlab.report.chronicle import chronicle
from faultlab.report.excerpts import distinct_tracebacks
from faultlab.report.html.drawing import Drawing
from faultlab.report.html.lanes import Layout
from faultlab.report.html.templates import render
from faultlab.report.stacks import merged_stacks
from faultlab.report.summary import HEADINGS, details, findings_of, further_doubts, headline, remarks
from faultlab.runner.redaction import PAGE_BYTES
from faultlab.wording import clipped, exit_text

if TYPE_CHECKING:
    from faultlab.scenario import Scenario

_MOST_ROWS = 100
_OUTPUT_BYTES = 2 << 20  # for all streams of a launch together


def page(scenario: Scenario, judgement: Judgement, drawn: Sequence[Layout]) -> str:
    launches = [
        _launch(plan, layout, findings_of(judgement, layout.launch))
        for plan, layout in zip(scenario.launches(), drawn, strict=False)
    ]
    return render(
        "run.html",
        styles=["run.css"],
        scripts=["layout.js", "paint.js", "timeline.js"],
        scenario=scenario,
        verdict=judgement.verdict,
        verdict_word=HEADINGS[judgement.verdict][0],
        headline=headline(judgement),
        notices=further_doubts(judgement),
        remarks=remarks(judgement),
        launches=launches,
        describe_ranks=describe_ranks,
        details=details,
    )


def _launch(plan: Scenario, layout: Layout, findings: list[Finding]) -> dict[str, Any]:
    launch, lanes = layout.launch, layout.lanes
    rows, left_out = chronicle(plan, launch, findings, _MOST_ROWS)
    processes = [lane.process for lane in lanes if lane.process]
    stream_bytes = min(PAGE_BYTES, _OUTPUT_BYTES // (2 * len(processes) or 1))
    return {
        "number": launch.number,
        "origin": "the first fault" if launch.firings else "the start",
        "findings": findings,
        "faults": [*zip((fault.describe() for fault in plan.faults), fired(plan, launch), strict=True)],
        "rows": rows,
        "left_out": left_out,
        "omitted": layout.omitted,
        "drawing": Drawing(launch, lanes, findings, rows).data(),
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
