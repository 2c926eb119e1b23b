"""Makes a failing candidate smaller.

Hypothesis's shrinker expects a test to be cheap and to fail every time. A run is neither, so this one
tries few candidates, and judges each by several runs.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from faultlab.scenario import Fault
from faultlab.search.arrivals import Arrival, changed, moments, rank_key_of
from faultlab.search.candidate_runner import CandidateRun, CandidateRunner
from faultlab.search.space.variants import Candidate

_MOST_RUNS = 120
_MOST_S = 60.0
_FIRST_REPEATS = 3
_HITS = 2  # with one, a rare race would lose the very delay that brings it out
_MOST_TRIES = 12
_EARLIER_POINTS = 3


class Shrinker:
    """`arrivals` are those of the fault-free run. With none, it only drops needless faults."""

    def __init__(
        self,
        runner: CandidateRunner,
        found: CandidateRun,
        arrivals: Sequence[Arrival],
        on_run: Callable[[], object],
    ) -> None:
        self.best = found
        self._runner, self._arrivals, self._on_run = runner, arrivals, on_run
        self._signature = found.findings[0].signature
        self._runs, self._deadline = 0, time.monotonic() + _MOST_S
        self._misses_allowed = 0
        self._sound_sizes: dict[int | None, bool] = {found.candidate.ranks: True}

    def shrink(self) -> None:
        self._gauge()
        tried: set[Candidate] = set()
        while candidate := next(
            (candidate for candidate in self._candidates() if candidate not in tried), None
        ):
            if self._runs >= _MOST_RUNS or time.monotonic() > self._deadline:
                return
            tried.add(candidate)
            if self._is_sound(candidate) and (result := self._reproduced(candidate)):
                larger, self.best = self.best, result
                self._runner.discard(larger)

    def _gauge(self) -> None:
        """The rarer the failure, the more tries a candidate gets."""
        hits = sum(self._shows(self.best.candidate) for _ in range(_FIRST_REPEATS))
        if hits < _FIRST_REPEATS:
            rate = (hits + 0.5) / (_FIRST_REPEATS + 1)
            self._misses_allowed = min(_MOST_TRIES, math.ceil(2 * _HITS / rate)) - _HITS

    def _result(self, candidate: Candidate) -> CandidateRun:
        result = self._runner.run(candidate)
        self._runs += 1
        self._on_run()
        return result

    def _shows(self, candidate: Candidate) -> bool:
        self._runner.discard(result := self._result(candidate))
        return result.shows(self._signature)

    def _reproduced(self, candidate: Candidate) -> CandidateRun | None:
        hits = misses = 0
        while misses <= self._misses_allowed and time.monotonic() < self._deadline:
            result = self._result(candidate)
            hit = result.shows(self._signature)
            hits, misses = hits + hit, misses + (not hit)
            if hits == _HITS:
                return result
            self._runner.discard(result)
        return None

    def _is_sound(self, candidate: Candidate) -> bool:
        if candidate.ranks not in self._sound_sizes:
            self._sound_sizes[candidate.ranks] = self._runner.fits(candidate)
        return self._sound_sizes[candidate.ranks]

    def _candidates(self) -> Iterator[Candidate]:
        candidate, faults = self.best.candidate, self.best.candidate.faults
        yield from (replace(candidate, faults=faults[:i] + faults[i + 1 :]) for i in range(len(faults)))
        if not (self._arrivals and faults):
            return
        if not self.best.run.scenario.command:
            yield from _smaller_worlds(candidate, self.best.run.scenario.ranks)
        if len(faults) > 1 and (slack := min(fault.nth for fault in faults) - 1):
            yield replace(candidate, faults=tuple(changed(fault, nth=fault.nth - slack) for fault in faults))
        for i, fault in enumerate(faults):
            for earlier in _earlier(fault, self._arrivals):
                yield replace(candidate, faults=(*faults[:i], earlier, *faults[i + 1 :]))


def _smaller_worlds(candidate: Candidate, ranks: int) -> Iterator[Candidate]:
    """The ranks that are hit stay apart and in order, and move down only as far as they must."""
    hit = sorted({rank_key_of(fault).rank for fault in candidate.faults}, reverse=True)
    for size in sorted({2, 3, ranks // 2, ranks - 1}):
        if max(2, len(hit)) <= size < ranks:
            moved = {rank: min(rank, size - 1 - place) for place, rank in enumerate(hit)}
            faults = tuple(changed(fault, rank=moved[rank_key_of(fault).rank]) for fault in candidate.faults)
            yield replace(candidate, faults=faults, ranks=size)


def _earlier(fault: Fault, arrivals: Sequence[Arrival]) -> Iterator[Fault]:
    for nth in sorted({1, fault.nth // 2, fault.nth - 1} - {0, fault.nth}):
        yield changed(fault, nth=nth)
    own = [arrival for arrival in arrivals if arrival.rank_key == rank_key_of(fault)]
    place = next(
        (i for i, arrival in enumerate(own) if (arrival.at, arrival.nth) == (fault.at, fault.nth)), 0
    )
    firsts = [
        arrival for arrival in own[:place] if arrival.nth == 1 and "before" in moments(fault.do, arrival.at)
    ]
    for arrival in firsts[:_EARLIER_POINTS]:
        yield changed(fault, at=arrival.at, nth=1, when="before")
    if fault.when == "after":
        yield changed(fault, when="before")
