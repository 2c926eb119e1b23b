"""Reading, judging and reporting a run of 770,000 operations take under 400 MB.

python -m benchmarks.memory
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from faultlab.checks import judge
from faultlab.history.reader import BASELINE_FOLDER, HISTORY_FILE, read
from faultlab.report.html.page import write_files
from faultlab.report.terminal.run_report import describe
from faultlab.report.text import PAGE_FILE, TRACE_FILE
from faultlab.scenario import Fault, Scenario
from tests.history.long_run import write_long_run

OPERATIONS = 770_000
RANKS = 2
MOST_MB = 400
# The events of each operation, the verdict, and whether two baselines of the same size are read too.
CASES = [(2, "pass", False), (2, "fail", False), (3, "pass", False), (3, "fail", False), (3, "pass", True)]


def report(folder: Path, verdict: str) -> None:
    """Runs in a process of its own, and prints that process's peak."""
    faults = [Fault(do="kill", rank=1, at="all_reduce")] if verdict == "fail" else []
    expect: dict[str, object] = {"unblocked_within": 1}
    if (folder / BASELINE_FOLDER.format(1)).exists():
        expect["same_as_baseline"] = ["loss"]
    scenario = Scenario(run="-m train", ranks=RANKS, faults=faults, expect=expect)
    history = read(folder)
    judgement = judge(scenario, history)
    if judgement.verdict != verdict:
        raise SystemExit(f"the verdict should be {verdict}, but got {judgement}")
    describe(scenario, history, judgement, folder)
    write_files(scenario, history, judgement, folder)
    # Unlike ru_maxrss, this does not count the parent's memory from before the exec.
    print(int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024)


def measure(events: int, verdict: str, baselines: bool) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_long_run(folder, OPERATIONS // RANKS, ranks=RANKS, blocks=events == 2, killed=verdict == "fail")
        for number in (1, 2) if baselines else ():
            (baseline := folder / BASELINE_FOLDER.format(number)).mkdir()
            os.link(folder / HISTORY_FILE, baseline / HISTORY_FILE)
        started_s = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-m", "benchmarks.memory", name, verdict]))
        seconds = time.perf_counter() - started_s
        sizes = [peak, *((folder / file).stat().st_size for file in (HISTORY_FILE, PAGE_FILE, TRACE_FILE))]
    megabytes = "".join(f"{size / 1e6:>7.1f} MB" for size in sizes)
    print(f"{events:>10}{verdict:>10}{2 if baselines else 0:>10}{megabytes}{seconds:>8.1f} s", flush=True)
    return peak / 1e6


def main() -> int:
    titles = ("events/op", "verdict", "baselines", "peak", "history", "page", "trace", "time")
    print("".join(f"{title:>10}" for title in titles))
    worst = max(measure(*case) for case in CASES)
    print(f"{OPERATIONS:,} operations take at most {worst:.0f} MB (target: under {MOST_MB} MB)")
    print("met" if worst < MOST_MB else "MISSED")
    return 0 if worst < MOST_MB else 1


if __name__ == "__main__":
    sys.exit(report(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main())
