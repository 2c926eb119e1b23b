"""A hunt tries schedules of several faults and small delays, for as long as its budget lasts.

It first tries the schedules that failed in earlier hunts. Then Hypothesis draws new ones in rounds, and the
hunt runs those that are least like the ones that it has already tried.

A second harmful fault is worth trying only where the program goes after the first one, and a fault-free run
does not show that. So a run that got somewhere after its faults becomes a *lead*, which later schedules
extend by one more fault.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hypothesis import strategies as st

from faultlab.runner.case import Case
from faultlab.runner.result import Run
from faultlab.scenario import Fault
from faultlab.search import drawing
from faultlab.search.arrivals import (
    HARMLESS_ACTIONS,
    Arrival,
    Injection,
    Scope,
    arrivals_of,
    changed,
    ends_and_middle,
    loops,
    moments,
    rank_key_of,
)
from faultlab.search.engine import Budget, Search
from faultlab.search.examples import Examples
from faultlab.search.experiments import Bug, Experiment, Priority, Trial
from faultlab.search.scenario_search import ScenarioJob, ScenarioPlanner

# Longer schedules are hard to read, and rarely find more.
_MOST_HARMFUL_FAULTS = 3
_MOST_DELAYS = 3
_MOST_LEADS = 32  # Only the latest leads of each kind are kept, so that memory does not grow.
_DRAWN, _CHOSEN = 48, 6  # A round of size 1 draws this many schedules, and runs this many of them.
# Rounds grow, because Hypothesis never frees a few kilobytes each time that it is called.
_ROUNDS_OF_A_SIZE, _LARGEST_ROUND = 20, 10
_EARLIER_POINTS = 3  # Shrinking tries to move a fault to this many of the program's first points.


def hunt(
    case: Case,
    scope: Scope,
    *,
    seed: int,
    jobs: int = 1,
    budget_s: float | None = None,
    runs: int | None = None,
    key: str | None = None,
) -> Search:
    """Return a hunt that is ready to run. `key` names the case in the example database."""
    job = ScenarioJob(Hunt.name, case, scope, seed)
    planner = Hunt(job, scope, Examples(case.out, key or case.scenario.name))
    budget = Budget(seconds=budget_s or math.inf, runs=runs or math.inf)
    return Search(job, [planner], budget, jobs=jobs, folder=job.folder)


class Hunt(ScenarioPlanner):
    name = "hunt"

    def __init__(self, job: ScenarioJob, scope: Scope, examples: Examples) -> None:
        super().__init__(job, scope)
        self._examples = examples
        self._saved: dict[Bug, Experiment] = {}
        self._schedules: Schedules | None = None

    def warnings(self) -> list[str]:
        return self._examples.warnings

    def learn(self, trial: Trial, run: Run) -> None:
        super().learn(trial, run)
        self._note_reached(run)  # Some points are reached only after a fault.
        if self._schedules and trial.outcome == "pass" and trial.experiment.ranks is None:
            self._schedules.learn(trial.experiment.faults, run)

    def remember(self, bug: Bug) -> None:
        if bug in self._saved:
            self._examples.forget(self._saved[bug])
        self._saved[bug] = bug.experiment
        if bug.experiment.faults:
            self._examples.save(bug.experiment)

    def simpler(self, experiment: Experiment) -> Iterator[Experiment]:
        """Try fewer faults, then fewer ranks, and then earlier points."""
        yield from super().simpler(experiment)
        faults, ranks, scenario = experiment.faults, experiment.ranks, self.job.scenario
        if not faults:
            return
        if not scenario.command:
            yield from filter(self.job.can_run, _with_fewer_ranks(faults, ranks or scenario.ranks))
        iterations = min(fault.nth for fault in faults) - 1
        if len(faults) > 1 and iterations:
            yield Experiment.of(
                *(changed(fault, nth=fault.nth - iterations) for fault in faults), ranks=ranks
            )
        for index, fault in enumerate(faults):
            for earlier in _earlier_faults(fault, self.arrivals):
                yield Experiment.of(*faults[:index], earlier, *faults[index + 1 :], ranks=ranks)

    def _experiments(self) -> Iterator[Experiment]:
        # The runs are surveyed, since the files that a program writes only after a fault are points too.
        self._schedules = Schedules(self.arrivals, self.scope, self.delay_s, self.job.seed)
        for earlier in self._examples.load():
            if earlier.faults and all(map(self._is_in_scope, earlier.faults)) and self.job.can_run(earlier):
                yield Experiment(earlier.launches, priority=Priority.KNOWN, survey=True)
        for faults in self._schedules:
            yield Experiment.of(*faults, priority=Priority.DEPTH, survey=True)

    def _is_in_scope(self, fault: Fault) -> bool:
        scope = self.scope
        return fault.do in scope.actions and (not scope.points or scope.names(fault.at or ""))


class _Draw(NamedTuple):
    lead: tuple[Fault, ...]
    new: list[Injection]  # These are the faults that the schedule is meant to try.
    delays: list[Injection]  # These are thrown in to vary the timing.


class Schedules:
    """An endless source of schedules, which `learn` steers towards the program's recovery code."""

    def __init__(self, arrivals: Sequence[Arrival], scope: Scope, delay_s: float, seed: int) -> None:
        self._scope, self._delay_s, self._random = scope, delay_s, random.Random(seed)
        self._places = {_place(arrival) for arrival in arrivals}
        self._last_of_loops = {loop[-1] for loop in loops(arrivals)}
        self._tried: Counter[Hashable] = Counter()
        self._leads_to_new_places: deque[st.SearchStrategy[_Draw]] = deque(maxlen=_MOST_LEADS)
        self._leads_that_recovered: deque[st.SearchStrategy[_Draw]] = deque(maxlen=_MOST_LEADS)
        self._without_lead = self._extending((), arrivals)

    def __iter__(self) -> Iterator[tuple[Fault, ...]]:
        for number in itertools.count():
            size = min(_LARGEST_ROUND, 1 + number // _ROUNDS_OF_A_SIZE)
            kinds = self._leads_to_new_places, self._leads_that_recovered
            leads = [lead for kind in kinds for lead in self._random.sample(kind, min(size, len(kind)))]
            strategy = st.one_of(self._without_lead, *leads)
            draws = drawing.sample(strategy, _DRAWN * size, self._random.getrandbits(32))
            self._random.shuffle(draws)  # Hypothesis always begins with the simplest.
            for _ in range(min(_CHOSEN * size, len(draws))):
                best = min(draws, key=self._staleness)
                draws.remove(best)
                for injection in best.new:
                    self._tried.update(self._traits(best.lead, injection))
                yield (*best.lead, *(injection.fault() for injection in (*best.delays, *best.new)))

    def learn(self, faults: tuple[Fault, ...], run: Run) -> None:
        """Make a lead of a passing run, if it reached new code or communicated again after its faults."""
        harmful = sum(not fault.is_harmless for fault in faults)
        if not 0 < harmful < _MOST_HARMFUL_FAULTS or len(faults) > _MOST_HARMFUL_FAULTS + _MOST_DELAYS:
            return
        launch = run.history.launches[0]
        harmed_s = max(
            firing.t for firing in launch.firings if not run.scenario.faults[firing.index].is_harmless
        )
        later = [arrival for arrival in arrivals_of(run, self._scope) if arrival.t > harmed_s]
        if new := [arrival for arrival in later if _place(arrival) not in self._places]:
            self._places.update(map(_place, new))
            self._add_lead(self._leads_to_new_places, faults, new)
        completed = (wait for wait in launch.waits if wait.ended == "completed" and wait.op != "destroy")
        if any(wait.start > harmed_s for wait in completed):
            self._add_lead(self._leads_that_recovered, faults, later)

    def _add_lead(
        self, leads: deque[st.SearchStrategy[_Draw]], lead: tuple[Fault, ...], arrivals: list[Arrival]
    ) -> None:
        strategy = self._extending(lead, [a for loop in loops(arrivals) for a in ends_and_middle(loop)])
        if not strategy.is_empty:
            leads.append(strategy)

    def _extending(self, lead: tuple[Fault, ...], arrivals: Sequence[Arrival]) -> st.SearchStrategy[_Draw]:
        """Return a strategy that adds one harmful fault, perhaps with a delay before it, or delays alone."""
        harmless = [action for action in self._scope.actions if action in HARMLESS_ACTIONS]
        harmful = [action for action in self._scope.actions if action not in harmless]
        harm = drawing.injections(arrivals, harmful, self._delay_s)
        delay = drawing.injections(arrivals, harmless, self._delay_s)

        def with_harm(injection: Injection, delays: list[Injection]) -> _Draw:
            return _Draw(lead, [injection], [d for d in delays if d.arrival.t <= injection.arrival.t])

        kinds = []
        if not harm.is_empty:
            kinds.append(st.builds(with_harm, harm, st.lists(delay, max_size=0 if delay.is_empty else 1)))
        if not delay.is_empty:
            delays = drawing.several(delay, 1, 1 if lead else _MOST_DELAYS)
            kinds.append(delays.map(lambda injections: _Draw(lead, injections, [])))
        return st.one_of(kinds)

    def _staleness(self, draw: _Draw) -> float:
        """Measure how much a schedule has in common with those that were already tried."""
        traits = (trait for injection in draw.new for trait in self._traits(draw.lead, injection))
        return sum(self._tried[trait] for trait in traits) / len(draw.new)

    def _traits(self, lead: tuple[Fault, ...], injection: Injection) -> list[Hashable]:
        """Describe a fault from coarse to fine, so that lines are covered before ranks and iterations."""
        action, when, arrival, delay_s = injection
        line = tuple(fault.do for fault in lead if not fault.is_harmless), action, _place(arrival)
        iteration = "last" if arrival in self._last_of_loops else min(arrival.nth, 2)
        aspects = ((), iteration, when, arrival.rank_key, (iteration, when, arrival.rank_key, delay_s))
        return [(line, aspect) for aspect in aspects]


def _place(arrival: Arrival) -> Hashable:
    return arrival.place, arrival.rank_key.attempt > 1


def _with_fewer_ranks(faults: tuple[Fault, ...], ranks: int) -> Iterator[Experiment]:
    """Yield smaller worlds. The victims keep their order, and move down only as far as they must."""
    victims = sorted({rank_key_of(fault).rank for fault in faults}, reverse=True)
    for size in sorted({2, 3, ranks // 2, ranks - 1}):
        if max(2, len(victims)) <= size < ranks:
            moved = {rank: min(rank, size - 1 - place) for place, rank in enumerate(victims)}
            yield Experiment.of(*(changed(f, rank=moved[rank_key_of(f).rank]) for f in faults), ranks=size)


def _earlier_faults(fault: Fault, arrivals: Sequence[Arrival]) -> Iterator[Fault]:
    """Yield the same fault in earlier iterations, at earlier points, and before its own point."""
    for nth in sorted({1, fault.nth // 2, fault.nth - 1} - {0, fault.nth}):
        yield changed(fault, nth=nth)
    of_rank = [arrival for arrival in arrivals if arrival.rank_key == rank_key_of(fault)]
    index = next((i for i, arrival in enumerate(of_rank) if arrival.is_aimed_at_by(fault)), 0)
    firsts = [a for a in of_rank[:index] if a.nth == 1 and "before" in moments(fault.do, a.at)]
    for arrival in firsts[:_EARLIER_POINTS]:
        yield changed(fault, at=arrival.at, nth=1, when="before")
    if fault.when == "after":
        yield changed(fault, when="before")
