"""Makes a failing plan smaller.

Hypothesis's shrinker expects a test to be cheap and to fail every time. A run is neither, so this one
tries few candidates, and judges each by several runs.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from faultlab.scenario import Fault
from faultlab.search.prober import CandidateRun, CandidateRunner
from faultlab.search.space.moves import changed, moments, seat_of
from faultlab.search.space.spots import Spot
from faultlab.search.space.variants import Candidate

_MOST_RUNS = 120
_MOST_S = 60.0
_FIRST_REPEATS = 3
_HITS = 2  # with one, a rare race would lose the very delay that brings it out
_MOST_TRIES = 12
_EARLIER_POINTS = 3


class Shrinker:
    """`spots` are those of the fault-free run. With none, it only drops needless faults."""

    def __init__(
        self,
        prober: CandidateRunner,
        found: CandidateRun,
        spots: Sequence[Spot],
        on_run: Callable[[], object],
    ) -> None:
        self.best = found
        self._prober, self._spots, self._on_run = prober, spots, on_run
        self._signature = found.findings[0].signature
        self._runs, self._deadline = 0, time.monotonic() + _MOST_S
        self._misses_allowed = 0
        self._sound_sizes: dict[int | None, bool] = {found.plan.ranks: True}

    def shrink(self) -> None:
        self._gauge()
        tried: set[Candidate] = set()
        while candidate := next((plan for plan in self._candidates() if plan not in tried), None):
            if self._runs >= _MOST_RUNS or time.monotonic() > self._deadline:
                return
            tried.add(candidate)
            if self._is_sound(candidate) and (attempt := self._reproduced(candidate)):
                larger, self.best = self.best, attempt
                self._prober.discard(larger)

    def _gauge(self) -> None:
        """The rarer the failure, the more tries a candidate gets."""
        hits = sum(self._shows(self.best.plan) for _ in range(_FIRST_REPEATS))
        if hits < _FIRST_REPEATS:
            rate = (hits + 0.5) / (_FIRST_REPEATS + 1)
            self._misses_allowed = min(_MOST_TRIES, math.ceil(2 * _HITS / rate)) - _HITS

    def _attempt(self, plan: Candidate) -> CandidateRun:
        attempt = self._prober.attempt(plan)
        self._runs += 1
        self._on_run()
        return attempt

    def _shows(self, plan: Candidate) -> bool:
        self._prober.discard(attempt := self._attempt(plan))
        return attempt.shows(self._signature)

    def _reproduced(self, plan: Candidate) -> CandidateRun | None:
        hits = misses = 0
        while misses <= self._misses_allowed and time.monotonic() < self._deadline:
            attempt = self._attempt(plan)
            hit = attempt.shows(self._signature)
            hits, misses = hits + hit, misses + (not hit)
            if hits == _HITS:
                return attempt
            self._prober.discard(attempt)
        return None

    def _is_sound(self, plan: Candidate) -> bool:
        if plan.ranks not in self._sound_sizes:
            self._sound_sizes[plan.ranks] = self._prober.fits(plan)
        return self._sound_sizes[plan.ranks]

    def _candidates(self) -> Iterator[Candidate]:
        plan, faults = self.best.plan, self.best.plan.faults
        yield from (replace(plan, faults=faults[:i] + faults[i + 1 :]) for i in range(len(faults)))
        if not (self._spots and faults):
            return
        if not self.best.run.scenario.command:
            yield from _smaller_worlds(plan, self.best.run.scenario.ranks)
        if len(faults) > 1 and (slack := min(fault.nth for fault in faults) - 1):
            yield replace(plan, faults=tuple(changed(fault, nth=fault.nth - slack) for fault in faults))
        for i, fault in enumerate(faults):
            for earlier in _earlier(fault, self._spots):
                yield replace(plan, faults=(*faults[:i], earlier, *faults[i + 1 :]))


def _smaller_worlds(plan: Candidate, ranks: int) -> Iterator[Candidate]:
    """The ranks that are hit stay apart and in order, and move down only as far as they must."""
    hit = sorted({seat_of(fault).rank for fault in plan.faults}, reverse=True)
    for size in sorted({2, 3, ranks // 2, ranks - 1}):
        if max(2, len(hit)) <= size < ranks:
            moved = {rank: min(rank, size - 1 - place) for place, rank in enumerate(hit)}
            faults = tuple(changed(fault, rank=moved[seat_of(fault).rank]) for fault in plan.faults)
            yield replace(plan, faults=faults, ranks=size)


def _earlier(fault: Fault, spots: Sequence[Spot]) -> Iterator[Fault]:
    for nth in sorted({1, fault.nth // 2, fault.nth - 1} - {0, fault.nth}):
        yield changed(fault, nth=nth)
    own = [spot for spot in spots if spot.seat == seat_of(fault)]
    place = next((i for i, spot in enumerate(own) if (spot.at, spot.nth) == (fault.at, fault.nth)), 0)
    firsts = [spot for spot in own[:place] if spot.nth == 1 and "before" in moments(fault.do, spot.at)]
    for spot in firsts[:_EARLIER_POINTS]:
        yield changed(fault, at=spot.at, nth=1, when="before")
    if fault.when == "after":
        yield changed(fault, when="before")
