"""Reading, judging and rendering a stored run take time linear in its events, and under 2 s for 100,000.

python -m benchmarks.rendering
"""

from __future__ import annotations

import gc
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from faultlab.checks import judge
from faultlab.history.reader import HISTORY_FILE, read
from faultlab.protocol.events import HISTORY_VERSION, KINDS, Census, line
from faultlab.report.html.page import write_files
from faultlab.report.terminal.run_report import describe
from faultlab.scenario import Fault, Scenario
from tests.history.builder import TIMED_OUT, Story

SIZES = (10_000, 100_000)
RANKS = 8
REPEATS = 3
MOST_SECONDS = 2.0
MOST_GROWTH = 2.0  # of the time per event; quadratic work would make it 10
STAGES = ("read", "judge", "terminal", "files")


def story_of(events: int) -> Story:
    """A training loop in which rank 1 is killed at the end, and the others time out."""
    story = Story(RANKS, timeout=2.0)
    while len(story.events) < events * 4 // 3 + 200:  # a quarter are forms, which `recorded` drops
        story.sleep(0.001)
        story.collective()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    waits = [story.block(rank, "all_reduce") for rank in range(RANKS) if rank != 1]
    story.sleep(2)
    story.fail(*waits, error=TIMED_OUT)
    story.end()
    return story


def recorded(story: Story) -> Iterator[bytes]:
    """The lines of the history. As a rank does, it describes each form of call only once."""
    yield b'{"version":%d}\n' % HISTORY_VERSION
    first: dict[Any, int] = {}
    forms = {}
    classes = {name: kind for kind, name in KINDS.items()}
    for event in story.events:
        fields = {name: value for name, value in event.items() if name not in ("e", "t")}
        if event["e"] == "form":
            forms[event["n"]] = first.setdefault((event["p"], event["op"]), event["n"])
            if forms[event["n"]] != event["n"]:
                continue
        elif event["e"] == "call":
            fields["form"] = forms[event["form"]]
        elif event["e"] == "leaving":
            fields["alive"] = Census()
        yield line(classes[event["e"]], event["t"], fields)


def timed(scenario: Scenario, folder: Path) -> list[float]:
    """The seconds of each context."""
    gc.collect()
    marks = [time.perf_counter()]
    history = read(folder)
    marks.append(time.perf_counter())
    judgement = judge(scenario, history)
    marks.append(time.perf_counter())
    describe(scenario, history, judgement, folder)
    marks.append(time.perf_counter())
    write_files(scenario, history, judgement, folder)
    marks.append(time.perf_counter())
    if "unblock" not in {finding.check for finding in judgement.findings}:
        raise SystemExit(f"the run should fail `unblock`, but got {judgement}")
    return [marks[index + 1] - marks[index] for index in range(len(STAGES))]


def measure(size: int) -> tuple[int, list[float]]:
    """The number of events, and the stages of the fastest repeat."""
    fault = Fault(do="kill", rank=1, at="all_reduce")
    scenario = Scenario(run="-m train", ranks=RANKS, faults=[fault], expect={"unblocked_within": 1})
    lines = list(recorded(story_of(size)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, HISTORY_FILE).write_bytes(b"".join(lines))
        return len(lines) - 1, min((timed(scenario, Path(folder)) for _ in range(REPEATS)), key=sum)


def main() -> int:
    print("".join(f"{title:>10}" for title in ("events", *STAGES, "total")))
    totals = []
    for size in SIZES:
        events, stages = measure(size)
        print(f"{events:>10,}" + "".join(f"{seconds:>8.3f} s" for seconds in (*stages, sum(stages))))
        totals.append((sum(stages), events))
    (small_s, few), (large_s, many) = totals
    growth = (large_s / many) / (small_s / few)
    met = growth <= MOST_GROWTH and large_s < MOST_SECONDS
    print(f"time per event grows {growth:.2f}x (target: at most {MOST_GROWTH:g}x)")
    print(f"{many:,} events take {large_s:.2f} s (target: under {MOST_SECONDS:g} s)")
    print("met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
