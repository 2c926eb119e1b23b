"""Shortens the output of runs that nobody needs to debug, so that many runs take little disk space."""

from __future__ import annotations

from faultlab.history.model import History
from faultlab.runner import patterns
from faultlab.scenario import Scenario

PAGE_BYTES = 64 << 10  # the most that a page shows of one stream
RESULT_BYTES = 1 << 20  # the most that `Rank.output` gives of one stream


def trim_output(scenario: Scenario, history: History, tail_bytes: int = PAGE_BYTES) -> None:
    """Keep the end of each stream, and the earlier lines by which the scenario judges the run."""
    for launch in history.launches:
        for process in launch.processes:
            process.output.trim(tail_bytes, patterns.output_patterns(scenario, process))
