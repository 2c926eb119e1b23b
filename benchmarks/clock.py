"""The virtual clock: what a hang costs on it, and whether a timer ever fires early.

python -m benchmarks.clock [hang] [early]
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import faultlab
from benchmarks.table import Row, finish

RANKS, PAIRS = 3, 5
OPERATIONS, RUNS = 100_000, 10

JOB = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in range(5):
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
# No timer here is ever due: any jump by more than a poll's period would have to skip to one of them.
FAULT_FREE = """
import os, sys, threading
import torch
import torch.distributed as dist

watchdog = threading.Timer(1500, os._exit, [1])
watchdog.daemon = True
watchdog.start()
dist.init_process_group("gloo")
for _ in range(int(sys.argv[1]) // 100):
    group = dist.new_group()
    for step in range(100):
        dist.all_reduce(torch.ones(1 if step else 200_000), group=group)
    dist.destroy_process_group(group)
dist.destroy_process_group()
"""


def hang_row(what: str, most_s: float, folder: Path, **program: object) -> Row:
    def seconds(do: str) -> float:
        faults = [{"do": do, "rank": 1, "at": "all_reduce", "nth": 3}]
        run = faultlab.run(faults=faults, clock="virtual", time_limit="2h", out=folder, **program)
        assert do == "kill" or any("1800000ms" in rank.output for rank in run.ranks)
        return run.seconds

    for _ in range(2):  # these start the warm parent, and teach it what to import
        seconds("kill")
    kill_s, hang_s = map(
        statistics.median, zip(*((seconds("kill"), seconds("hang")) for _ in range(PAIRS)), strict=True)
    )
    measured = f"{hang_s:.2f} s against {kill_s:.2f} s with a kill"
    return Row(f"a hang of 30 min, {what}", measured, f"at most {most_s:g} s more", hang_s - kill_s <= most_s)


def hang_rows(folder: Path) -> list[Row]:
    job = folder / "job.py"
    job.write_text(JOB)

    def torchrun(*options: str) -> dict[str, object]:
        return {
            "command": [["torchrun", f"--nproc-per-node={RANKS}", *options, str(job)]],
            "start_method": "warm",
        }

    return [
        hang_row(f"{RANKS} ranks", 1, folder, run=job, ranks=RANKS),
        hang_row("under torchrun", 2, folder, **torchrun("--master-port=${port}")),
        hang_row("under torchrun with c10d rendezvous", 2, folder, **torchrun("--standalone")),
    ]


def early_rows(folder: Path) -> list[Row]:
    job = folder / "fault_free.py"
    job.write_text(FAULT_FREE)
    keys = {"run": [job, OPERATIONS // RUNS], "ranks": 2, "clock": "virtual", "time_limit": "2h"}
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        results = [faultlab.run(check=False, out=folder, **keys).to_json() for _ in range(RUNS)]
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert not any(result["clock"]["reasons"] for result in results)
    early = sum(result["verdict"] != "pass" or result["clock"]["skipped"] > 200 for result in results)
    what = f"runs in which a timer fired early, in {OPERATIONS:,} all_reduce beside a CPU hog"
    return [Row(what, f"{early} of {RUNS}", "0", not early)]


if __name__ == "__main__":
    parts = {"hang": hang_rows, "early": early_rows}
    with tempfile.TemporaryDirectory() as temporary:
        finish([row for name in sys.argv[1:] or parts for row in parts[name](Path(temporary))])
