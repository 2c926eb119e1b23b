"""`make soak`: mixed faults, four at a time beside a CPU hog. Is any verdict wrong? Does anything grow?"""

import argparse
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.table import Row, finish
from faultlab.harness.processes import pool
from faultlab.runner.case import Case
from faultlab.runner.result import Run
from faultlab.scenario import build
from faultlab.search.batch import as_finished

HERE = Path(__file__).parent
JOBS = 4


def at(do: str, rank: int = 1, **keys: object) -> dict[str, object]:
    return {"do": do, "rank": rank, "at": "all_reduce", "nth": 2, **keys}


# What each must give: "pass", "invalid", or the check of its first finding.
MIX: list[tuple[str, dict[str, object]]] = [
    ("pass", {}),
    ("pass", {"store": "file", "expect": {"store_removed": True, "cleanup": "always"}}),
    ("pass", {"faults": [at("kill")], "expect": {"unblocked_within": "1s"}}),
    ("pass", {"faults": [at("kill", 0, when="during")], "ranks": 4, "store": "external"}),
    ("pass", {"faults": [at("kill")], "run": "workload.py"}),
    (
        "pass",
        {"faults": [at("signal")], "expect": {"ranks": {"victims": {"exit": "SIGTERM", "within": "1s"}}}},
    ),
    ("pass", {"faults": [at("raise")], "ranks": 3}),
    ("pass", {"faults": [at("exit", 0, code=3)], "store": "file", "expect": {"store_removed": True}}),
    ("pass", {"faults": [at("delay", duration="20ms"), at("freeze", 0, duration="20ms")]}),
    ("pass", {"faults": [at("timeout")], "expect": {"ranks": {1: {"match": "Timed out"}}}}),
    ("pass", {"faults": [at("hang"), at("abort", 0, when="blocked", via="faultlab")]}),
    ("pass", {"faults": [at("partition", duration="50ms")]}),
    ("pass", {"faults": [at("reset")]}),
    ("invalid", {"faults": [at("kill", nth=99)]}),
    ("hang", {"faults": [at("hang", gil=True)], "comm_timeout": "30 min"}),
    ("leak", {"faults": [at("exit", cleanup=False)], "store": "file", "expect": {"store_removed": True}}),
    ("outcome", {"faults": [at("kill")], "expect": {"ranks": {"survivors": {"exit": 0}}}}),
]


def holdings(temporary: Path) -> dict[str, float]:
    """Taken while no run is going on."""
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "processes": len(everyone),
        "descriptors": sum(process.num_fds() for process in everyone),
        "temporary files": sum(1 for _ in temporary.rglob("*")),
        "MB in the harness": round(everyone[0].memory_info().rss / 2**20),
        "MB in its helpers": round(sum(process.memory_info().rss for process in everyone[1:]) / 2**20),
    }


def one(expected: str, case: Case) -> tuple[str, Run]:
    return expected, case.run()


def soak(cases: list[tuple[str, Case]], runs: int, counts: Counter[str]) -> None:
    tasks = (functools.partial(one, *pair) for pair in itertools.islice(itertools.cycle(cases), runs))
    for expected, run in as_finished(tasks, JOBS):
        got = run.findings[0].check if run.findings else run.verdict
        starved = run.verdict == "invalid" and any("starved" in reason for reason in run.reasons)
        kind = (
            "right" if got == expected else "starved" if starved else "error" if got == "error" else "wrong"
        )
        counts[kind] += 1
        if kind in ("right", "starved") and run.dir:
            shutil.rmtree(run.dir)
        else:
            print(f"expected {expected}, got {got}: {run.dir}", *run.reasons, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs, counts, out = parser.parse_args().runs, Counter[str](), Path(".faultlab/soak")
    usual = {"run": "workload.py:reduce_five_times"}
    cases = [(wanted, Case(build(usual | keys, here=HERE)[0], out=out)) for wanted, keys in MIX]
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with tempfile.TemporaryDirectory() as temporary, subprocess.Popen([sys.executable, "-c", spin]) as hog:
        tempfile.tempdir, started = temporary, time.monotonic()
        try:
            soak(cases, runs // 10, counts)
            early = holdings(Path(temporary))
            soak(cases, runs - runs // 10, counts)
            late = holdings(Path(temporary))
        finally:
            hog.kill()
            pool.close_idle()
    rows = [
        Row("runs", f"{counts.total()} in {time.monotonic() - started:.0f} s"),
        Row("wrong verdicts", str(counts["wrong"]), "0", not counts["wrong"]),
        Row("errors, port clashes among them", str(counts["error"]), "0", not counts["error"]),
        Row("too starved to judge", str(counts["starved"])),
    ]
    for name, before in early.items():
        is_flat = late[name] <= before * (1.1 if name.startswith("MB") else 1)
        rows.append(Row(f"{name}, after a tenth and at the end", f"{before}, {late[name]}", "flat", is_flat))
    finish(rows)


if __name__ == "__main__":
    main()
