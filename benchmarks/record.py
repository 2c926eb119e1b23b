"""What `--fault-record` adds to a suite that passes. Runs with the option and without it take turns."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.table import Row, finish
from faultlab.system import linux

RANKS = """
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, folder):
    dist.init_process_group("gloo", f"file://{{folder}}/store", rank=rank, world_size=2)
    model = torch.nn.Linear(64, 64)
    for _ in range(20):
        model(torch.ones(8, 64)).sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    if rank == 0:
        torch.save(model.state_dict(), folder / "model.pt")
    dist.barrier()
    model.load_state_dict(torch.load(folder / "model.pt"))
    dist.destroy_process_group()


@pytest.mark.parametrize("case", range({tests}))
def test_trains(case, tmp_path):
    mp.start_processes(train, (tmp_path,), nprocs=2, start_method="{method}")
"""
PLAIN = """
import pytest
import torch


@pytest.mark.parametrize("size", range(2000))
def test_sums(size):
    assert torch.ones(size).sum() == size
"""
SUITES = {
    "4 tests that each spawn 2 ranks": (RANKS.format(tests=4, method="spawn"), True),
    "2,000 plain tests of under a millisecond": (PLAIN, True),
    "20 tests that each fork 2 ranks": (RANKS.format(tests=20, method="fork"), False),
}
ROUNDS = 7
MOST = 1.05
_PR_SET_CHILD_SUBREAPER = 36


def run(folder: Path, *options: str) -> tuple[float, float]:
    """Return the seconds on the clock and of CPU time, with those of the recording process."""
    env = {name: text for name, text in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started, before = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-m", "pytest", "-q", *options]
    subprocess.run(
        command, cwd=folder, env=env | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, check=True
    )
    seconds = time.perf_counter() - started
    while linux.children(os.getpid()):
        os.wait()
    return seconds, sum(os.times()[2:4]) - before


def row(what: str, text: str, has_target: bool, folder: Path, rounds: int) -> Row:
    (folder / "test_suite.py").write_text(text)
    run(folder, "--fault-record")  # This writes the bytecode, as installing does.
    plain, recorded = [], []
    for number in range(rounds):
        turns = [(plain, ()), (recorded, ("--fault-record",))]
        for runs, options in turns[::-1] if number % 2 else turns:
            runs.append(run(folder, *options))
    pairs = list(zip(recorded, plain, strict=True))
    ratio, cpu_ratio = (
        median(with_it[kind] / without[kind] for with_it, without in pairs) for kind in (0, 1)
    )
    plain_s = median(seconds for seconds, _ in plain)
    measured = f"{ratio - 1:+.1%} on {plain_s:.1f} s, and {cpu_ratio - 1:+.1%} CPU time"
    target = f"at most {MOST - 1:.0%}" if has_target else ""
    return Row(f"`--fault-record` on {what}", measured, target, ratio <= MOST or not has_target)


def main() -> None:
    linux.libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # The recording process is an orphan.
    rows, rounds = [], int(sys.argv[1]) if sys.argv[1:] else ROUNDS
    for what, (text, has_target) in SUITES.items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(what, text, has_target, Path(folder), rounds))
    finish(rows)


if __name__ == "__main__":
    main()
