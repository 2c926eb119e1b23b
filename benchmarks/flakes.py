"""One more run of a MultiProcessTestCase test under `--fault-flakes`, against a run of plain pytest."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.table import Row, finish
from benchmarks.warm import cpu_s
from faultlab.harness.processes import process_tree
from faultlab.protocol.existing_tests import Request
from faultlab.search.flakes.job import ExistingTest, Mode, PytestJob
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.suite import Suite

TEST = """
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase


class Sums(MultiProcessTestCase):
    world_size = {ranks}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_sums(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        for _ in range(5):
            ones = torch.ones(100)
            dist.all_reduce(ones)
            self.assertEqual(ones.sum().item(), 100 * self.world_size)
"""
ROUNDS, FURTHER_RUNS = 3, 5  # in each round: one plain run, and so many with a hold
LEAST = 15


def plain_run(file: Path) -> tuple[float, float]:
    """The seconds on the clock, and of CPU time."""
    started = time.perf_counter()
    before = sum(os.times()[2:4])
    command = [sys.executable, "-m", "pytest", "-q", file.name]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=file.parent, env=env, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started, sum(os.times()[2:4]) - before


def row(ranks: int, folder: Path) -> Row:
    (root := folder / f"suite{ranks}").mkdir()
    (file := root / "test_sums.py").write_text(TEST.format(ranks=ranks))
    names = ["Sums", "test_sums"]
    request = Request(str(file), names, names, [], ["pytest"], str(root), False, str(root), {}, None)
    job = PytestJob(ExistingTest("test_sums", request), Suite(folder / "runs", 0))
    plain_run(file)  # writes the bytecode, as collecting does
    started = time.perf_counter()
    survey = job.run_pytest(Mode())
    schedules = iter(Pauses(survey, 0).systematic())
    job.run_pytest(Mode(), next(schedules))
    first_s = time.perf_counter() - started

    def further_run() -> tuple[float, float]:
        started, used = time.perf_counter(), cpu_s()
        result = job.run_pytest(Mode(), next(schedules))
        job.discard(result)
        assert (result.outcome, result.has_fired) == ("passed", True), result.exception
        return time.perf_counter() - started, cpu_s() - used

    plain, further = [], []
    for _ in range(ROUNDS):
        plain.append(plain_run(file))
        further += [further_run() for _ in range(FURTHER_RUNS)]
    (plain_s, plain_cpu_s), (warm_s, warm_cpu_s) = (
        map(median, zip(*runs, strict=True)) for runs in (plain, further)
    )
    measured = (
        f"{warm_s:.2f} s against {plain_s:.1f} s: {plain_s / warm_s:.1f} times faster, "
        f"with {plain_cpu_s / warm_cpu_s:.1f} times less CPU; the first 2 runs take {first_s:.1f} s"
    )
    what = (
        f"a further run of a `MultiProcessTestCase` test with {ranks} ranks and a hold, against plain pytest"
    )
    return Row(what, measured, f"at least {LEAST}", plain_s >= LEAST * warm_s)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for ranks in map(int, sys.argv[1:] or (2, 4)):
            process_tree.close_idle()
            rows.append(row(ranks, Path(folder)))
    finish(rows)


if __name__ == "__main__":
    main()
