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
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from faultlab.runner.case import Case
from faultlab.scenario import Fault, Scenario, load
from faultlab.search.hunt import Hunt
from faultlab.search.scope import Scope
from faultlab.search.search import Search
from faultlab.search.space.variants import Candidate
from faultlab.search.sweep import Sweep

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


class RandomKills(Search):
    """As many ranks as the bug needs, each killed at a random time of the program."""

    kind = "random"
    runs = kills = 1

    def _explore(self) -> None:
        draw, span_s = random.Random(self.seed), self._arrivals[-1].t - self._arrivals[0].t

        def candidate() -> Candidate:
            ranks = draw.sample(range(self.fault_free.run.scenario.ranks), self.kills)
            return Candidate(
                tuple(Fault(do="kill", rank=r, later=round(draw.uniform(0, span_s), 4)) for r in ranks)
            )

        for _ in self._attempts(candidate() for _ in range(self.runs)):
            pass


def runs_to_failure(search: Search) -> float:
    def stop_if_found(*_: object) -> None:
        if search.failures:
            raise Found

    search.progress = stop_if_found
    with contextlib.suppress(Found):
        search.run()
    return min((max(1, failure.first_run) for failure in search.failures.values()), default=math.inf)


def median_of_random(case: Case, runs: int) -> tuple[float, int]:
    """And the failures that it rests on. With none, it is as if the next run had failed."""
    search = RandomKills(case, SWEEP, seed=0, jobs=JOBS)
    search.runs, search.kills = runs, 2 if "two_faults" in case.scenario.tags else 1
    search.run(confirm=False)
    hits = search.counts["fail"]
    return math.ceil(math.log(0.5) / math.log(1 - min(max(hits, 1) / runs, 0.99))), hits


def needless_faults(hunt: Hunt) -> int:
    """Shrinks what the hunt found. A fault is needless if the failure shows twice in two runs without it."""
    failure = next(iter(hunt.failures.values()))
    hunt.progress = lambda *_: None
    hunt._shrink(failure)
    candidate, signature = failure.result.candidate, failure.result.signature
    others = (
        replace(candidate, faults=tuple(f for f in candidate.faults if f is not fault))
        for fault in candidate.faults
    )
    return sum(all(hunt._runner.run(other).shows(signature) for _ in range(2)) for other in others)


def alarms(bug: Scenario, out: Path, runs: int) -> tuple[int, int]:
    """Of the repaired twin, and its runs. A search that proves nothing counts as an alarm."""
    twin = Case(bug.replace(env={"REPAIRED": "1"}), out=out)
    searches = Sweep(twin, SWEEP, seed=0, jobs=JOBS), Hunt(twin, HUNT, seed=0, jobs=JOBS, runs=runs)
    for search in searches:
        search.run(confirm=False)
        for failure in search.failures.values():
            print(f"  alarm in the twin: {failure.result.findings[0].message}")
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
    sweep = runs_to_failure(Sweep(case, SWEEP, seed=0, jobs=1 if "one_point" in bug.tags else JOBS))
    # Each hunt has an example database of its own, or it would begin with the answer.
    hunts = [Hunt(case, HUNT, seed=s, runs=MOST_HUNT_RUNS, key=f"{bug.name} {s}") for s in range(size.seeds)]
    hunt = statistics.median(map(runs_to_failure, hunts))
    needless = sum(needless_faults(found) for found in [one for one in hunts if one.failures][:1])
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
