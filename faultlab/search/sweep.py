"""A sweep tries each action before and after each point, on each rank, with one fault in each run."""

from __future__ import annotations

from collections.abc import Iterator

from faultlab.findings import Untested
from faultlab.grouping import grouped
from faultlab.runner.case import Case
from faultlab.search.arrivals import Injection, Scope, merged, moments
from faultlab.search.engine import Budget, Search
from faultlab.search.experiments import Experiment, Target
from faultlab.search.scenario_search import ScenarioJob, ScenarioPlanner

_MOST_RUNS = 100_000  # A larger sweep would take hours, and is almost certainly a mistake.


def sweep(case: Case, scope: Scope, *, seed: int, jobs: int = 1, share: tuple[int, int] = (0, 1)) -> Search:
    """Return a sweep that is ready to run. With `share` (i, n), it makes run i of every n, counted from 0."""
    job = ScenarioJob(Sweep.name, case, scope, seed)
    return Search(job, [Sweep(job, scope, share)], Budget(), jobs=jobs, folder=job.folder)


class Sweep(ScenarioPlanner):
    name = "sweep"

    def __init__(self, job: ScenarioJob, scope: Scope, share: tuple[int, int] = (0, 1)) -> None:
        super().__init__(job, scope)
        self._share = share
        self._merges: list[str] = []

    def notes(self) -> list[str]:
        notes = [f"merged: {merge}" for merge in self._merges]
        return [*notes, "a full sweep tries every rank and every arrival"] if notes else []

    def _experiments(self) -> Iterator[Experiment]:
        injections = self._injections()
        if len(injections) > _MOST_RUNS:
            message = f"that would take {len(injections):,} runs, and the limit is {_MOST_RUNS:,}"
            self._blocker = Untested("too-many-runs", f"{message}; choose fewer points or actions")
            return
        index, shares = self._share
        positions = _each_line_first(injections)[index::shares]
        self.planned = len(positions)
        if not positions:
            self._blocker = Untested("no-share", "the other workers make all the runs of this sweep")
        for position in positions:
            _, when, arrival, _ = injection = injections[position]
            point = arrival.at if arrival.at in ("start", "exit") else f"{when} {arrival.at} #{arrival.nth}"
            target = Target(point, arrival.site, str(arrival.rank_key), (0, position))
            yield Experiment.of(injection.fault(), target=target)

    def _injections(self) -> list[Injection]:
        """List all faults in the order of the program.

        The order does not depend on timing, so that the shares of several workers make up one sweep.
        """
        arrivals = self.arrivals
        if not self.scope.full:
            arrivals, self._merges = merged(arrivals)
        by_process = grouped(self.arrivals, lambda arrival: arrival.rank_key)
        position = {arrival: index for process in by_process for index, arrival in enumerate(process)}
        return [
            Injection(action, when, arrival, self.delay_s)
            for arrival in sorted(arrivals, key=lambda arrival: (position[arrival], arrival.rank_key))
            for action in self.scope.actions
            for when in moments(action, arrival.at)
        ]


def _each_line_first(injections: list[Injection]) -> list[int]:
    """Order the indices so that every source line is tried once before any is tried twice.

    Failures then show early. Within a line, an injection comes later the further it is from the first action,
    the first moment, the first rank and the first iteration.
    """
    depths: dict[int, int] = {}
    for line in grouped(range(len(injections)), lambda index: injections[index].arrival.place):
        on_line = (injections[index] for index in line)
        choices = [(action, when, arrival.rank_key, arrival.nth) for action, when, arrival, _ in on_line]
        axes = [list(dict.fromkeys(axis)) for axis in zip(*choices, strict=True)]
        numbers = [{value: number for number, value in enumerate(axis)} for axis in axes]
        for index, choice in zip(line, choices, strict=True):
            depths[index] = sum(number[value] for number, value in zip(numbers, choice, strict=True))
    return sorted(range(len(injections)), key=depths.__getitem__)
