"""How soon sweeps and hunts find planted bugs, against kills at random times.

`python -m benchmarks.search_quality [--quick] [NAME...]`

A hunt's figure is the median over seeds. Random kills have no memory, so their median follows from the
share of them that fails. Kills are not meant to bring out races, so those are not compared.
"""

import argparse
import contextlib
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from faultlab.runner.case import Case
from faultlab.scenario import Fault, Scenario, load
from faultlab.search.arrivals import Scope
from faultlab.search.engine import Budget, Search
from faultlab.search.experiments import Experiment
from faultlab.search.hunt import hunt as hunt_of
from faultlab.search.scenario_search import ScenarioJob, ScenarioPlanner
from faultlab.search.sweep import sweep as sweep_of

BUGS = Path(__file__).parent / "planted" / "bugs.yaml"
TARGET_RATIO = 5
MOST_HUNT_RUNS = 150
JOBS = 2
SWEEP, HUNT = Scope(("kill",)), Scope(("kill", "delay"))  # the same for every bug


class Size(NamedTuple):
    seeds: int
    random_runs: int
    twin_runs: int


class Found(Exception):
    pass


class RandomKills(ScenarioPlanner):
    """Kills as many ranks as the bug needs, each at a random time of the program."""

    def _experiments(self) -> Iterator[Experiment]:
        draw, span_s = random.Random(self.job.seed), self.arrivals[-1].t - self.arrivals[0].t
        scenario = self.job.scenario
        while True:
            ranks = draw.sample(range(scenario.ranks), 2 if "two_faults" in scenario.tags else 1)
            kills = (Fault(do="kill", rank=rank, later=round(draw.uniform(0, span_s), 4)) for rank in ranks)
            yield Experiment.of(*kills)


def runs_to_failure(search: Search) -> float:
    def stop_if_found(*_: object) -> None:
        if search.bugs:
            raise Found

    search.on_progress = stop_if_found
    with contextlib.suppress(Found):
        search.run()
    return max(1, search.counts.total()) if search.bugs else math.inf


def median_of_random(case: Case, runs: int) -> tuple[float, int]:
    """Return the median, and the failures that it rests on. With none, assume that the next run fails."""
    job = ScenarioJob("random", case, SWEEP, 0)
    search = Search(job, [RandomKills(job, SWEEP)], Budget(runs=runs), jobs=JOBS)
    search.run(confirm=False)
    hits = search.counts["fail"]
    return math.ceil(math.log(0.5) / math.log(1 - min(max(hits, 1) / runs, 0.99))), hits


def needless_faults(search: Search) -> int:
    """Shrink what a hunt has found. A fault is needless if the failure shows in two runs without it."""
    bug = search.bugs[0]
    search.on_progress = lambda *_: None
    search._shrink(bug)

    def shows(experiment: Experiment) -> bool:
        return any(found.signature == bug.symptom.signature for found in search.job.run(experiment).findings)

    return sum(shows(fewer) and shows(fewer) for fewer in bug.experiment.with_one_fault_fewer())


def alarms(bug: Scenario, out: Path, runs: int) -> tuple[int, int]:
    """Of the repaired twin, and its runs. A search that proves nothing counts as an alarm."""
    twin = Case(bug.replace(env={"REPAIRED": "1"}), out=out)
    searches = sweep_of(twin, SWEEP, seed=0, jobs=JOBS), hunt_of(twin, HUNT, seed=0, jobs=JOBS, runs=runs)
    for search in searches:
        search.run(confirm=False)
        for failure in search.bugs:
            print(f"  alarm in the twin: {failure.symptom.message}")
    return sum(s.outcome != "pass" for s in searches), sum(s.counts.total() for s in searches)


class Row(NamedTuple):
    sweep: float
    hunt: float
    random: float | None
    needless: int
    alarms: int
    twin_runs: int


def measure(bug: Scenario, out: Path, size: Size) -> Row:
    case = Case(bug, out=out)
    sweep = runs_to_failure(sweep_of(case, SWEEP, seed=0, jobs=1 if "one_point" in bug.tags else JOBS))
    # Each hunt has an example database of its own, or it would begin with the answer.
    hunts = [
        hunt_of(case, HUNT, seed=s, runs=MOST_HUNT_RUNS, key=f"{bug.name} {s}") for s in range(size.seeds)
    ]
    hunt = statistics.median(map(runs_to_failure, hunts))
    needless = sum(needless_faults(found) for found in [one for one in hunts if one.bugs][:1])
    median, hits = (None, 0) if "races" in bug.tags else median_of_random(case, size.random_runs)
    row = Row(sweep, hunt, median, needless, *alarms(bug, out / "twins", size.twin_runs))
    by_chance = "-" if median is None else f"{'' if hits else '>'}{median} ({hits}/{size.random_runs})"
    print(f"{bug.name:26}{sweep:6g}{hunt:6g}{by_chance:>15}{needless:10}{row.alarms:8}", flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("names", nargs="*", metavar="NAME")
    args = parser.parse_args()
    size = Size(seeds=1, random_runs=30, twin_runs=6) if args.quick else Size(3, 60, 10)
    print(f"{'runs to first failure':26} sweep  hunt  random (hits)  needless  alarms")
    with tempfile.TemporaryDirectory() as out:
        rows = [measure(bug, Path(out), size) for bug in load(BUGS) if bug.name in (args.names or [bug.name])]
    found = sum(min(row.sweep, row.hunt) < math.inf for row in rows)
    compared = [row for row in rows if row.random]
    searched = sum(min(row.sweep, row.hunt) for row in compared)
    ratio = sum(row.random for row in compared) / searched if compared else math.inf
    needless, alarmed = sum(row.needless for row in rows), sum(row.alarms for row in rows)
    print(f"found: {found} of {len(rows)}")
    print(f"random: {ratio:.1f} times the runs of the sooner of sweep and hunt (target: {TARGET_RATIO})")
    print(f"needless faults: {needless}; alarms: {alarmed} in {sum(r.twin_runs for r in rows)} runs of twins")
    # With few random runs, the bound for a bug that they never hit is too low to judge by.
    return int(found < len(rows) or needless or alarmed or (ratio < TARGET_RATIO and not args.quick))


if __name__ == "__main__":
    sys.exit(main())
