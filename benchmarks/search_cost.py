"""What a search costs: `python -m benchmarks.search_cost [--quick] [--runs N]`.

A sweep of kills is set against bare forks of the same ranks, at the same number of jobs and in turns. Then
a hunt makes many runs, and the memory of faultlab's own processes is read as it goes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from faultlab.runner.case import Case
from faultlab.scenario import build
from faultlab.search.arrivals import Scope
from faultlab.search.hunt import hunt as hunt_of
from faultlab.search.sweep import sweep as sweep_of

HERE = Path(__file__).parent
KILLS = Scope(("kill",), ("all_reduce",), full=True)
SWEEP_RUNS = 40  # 4 ranks, 5 all_reduce, before and after
TARGET_RATIO = 1.5
TARGET_GROWTH = 1.1
JOBS = (1, 2)
READINGS = 10


def case_in(out: Path, ranks: int) -> Case:
    return Case(
        build({"name": "cost", "run": "workload.py:reduce_five_times", "ranks": ranks}, here=HERE)[0], out=out
    )


def bare_s(jobs: int) -> float:
    """Seconds of wall time a run, without the import of torch."""
    command = [sys.executable, "-m", "benchmarks.bare_forks", str(SWEEP_RUNS // jobs)]
    running = [subprocess.Popen(command, cwd=HERE.parent, stdout=subprocess.PIPE) for _ in range(jobs)]
    return statistics.mean(sum(json.loads(one.communicate()[0])) for one in running) / SWEEP_RUNS


def sweep_s(case: Case, jobs: int) -> float:
    """The same, with the fault-free run, judging and pruning included."""
    sweep = sweep_of(case, KILLS, seed=0, jobs=jobs)
    sweep.run()
    if sweep.counts != {"pass": SWEEP_RUNS}:
        raise SystemExit(
            f"the sweep did not pass as it should: {dict(sweep.counts)} {sweep.invalid_runs} {sweep.errors}"
        )
    return sweep.seconds / SWEEP_RUNS


def cost_ratio(case: Case, jobs: int, rounds: int) -> float:
    pairs = [(bare_s(jobs), sweep_s(case, jobs)) for _ in range(rounds)]
    bare, swept = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in pairs)
    print(f"jobs {jobs}: bare {bare:.3f} s a run, sweep {swept:.3f} s: {ratio:.2f}x (target: {TARGET_RATIO})")
    return ratio


def own_megabytes() -> float:
    """This process, and the keepers and warm parents below it. Ranks come and go, and are left out."""
    me = psutil.Process()
    keepers = me.children()
    lasting = [me, *keepers, *(parent for keeper in keepers for parent in keeper.children())]
    return sum(process.memory_info().rss for process in lasting) / 1e6


def memory_growth(case: Case, runs: int) -> float:
    hunt = hunt_of(case, Scope(("kill",)), seed=0, jobs=max(JOBS), runs=runs)
    readings, started = [], time.monotonic()

    def read(doing: str, _: object) -> None:
        if doing == "trying more faults" and hunt.counts.total() % (runs // READINGS) == 0:
            readings.append((psutil.Process().memory_info().rss / 1e6, own_megabytes()))

    hunt.on_progress = read
    hunt.run()
    files = sum(path.is_file() for path in hunt.folder.rglob("*"))
    print(f"{runs:,} runs in {time.monotonic() - started:.0f} s: {dict(hunt.counts)}; {files} files left")
    for name, series in zip(("the search", "with its helpers"), zip(*readings, strict=True), strict=True):
        print(f"  MB of {name}: {' '.join(f'{mb:.0f}' for mb in series)}")
    growth = max(last / first for first, last in zip(readings[0], readings[-1], strict=True))
    print(f"  the last reading is {growth:.2f} times the first (target: {TARGET_GROWTH})")
    return growth


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round, and 100 runs")
    parser.add_argument("--runs", type=int, default=10_000, help="of the hunt whose memory is read")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        case = case_in(Path(out), 4)
        hunt_of(case, KILLS, seed=0, jobs=max(JOBS), runs=2 * max(JOBS)).run()  # starts the warm parents
        ratios = [cost_ratio(case, jobs, 1 if args.quick else 3) for jobs in JOBS]
        # What could grow is faultlab's own, so one rank will do, and takes a third of the time.
        growth = memory_growth(case_in(Path(out), 1), 100 if args.quick else max(args.runs, READINGS))
    return int(max(ratios) > TARGET_RATIO or growth > TARGET_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
