"""A sweep: each action, before and after each point, on each rank; one fault a run."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from faultlab.grouping import grouped
from faultlab.runner.case import Case
from faultlab.search.arrivals import Move, merged, moments
from faultlab.search.scope import Scope
from faultlab.search.search import Search
from faultlab.search.space.variants import Candidate

_MOST_RUNS = 100_000


class Cell(NamedTuple):
    """One run on the map. It is plain data, so that it can come back from another host."""

    order: int  # in the candidate
    point: str  # "before all_reduce #3"
    site: str
    rank: str
    action: str
    outcome: str
    failure: int | None
    fault: str


class Sweep(Search):
    """`share` is (i, n): of the planned runs, it makes the i-th of every n, counted from 0."""

    kind = "sweep"

    def __init__(
        self, case: Case, scope: Scope, *, seed: int, jobs: int = 1, share: tuple[int, int] = (0, 1)
    ) -> None:
        super().__init__(case, scope, seed=seed, jobs=jobs)
        self.cells: list[Cell] = []
        self.has_no_share = False
        self._share = share
        self._merges: list[str] = []

    def notes(self) -> list[str]:
        offer = ["a full sweep tries every rank and every arrival"] * bool(self._merges)
        return super().notes() + [f"merged: {merge}" for merge in self._merges] + offer

    def _moves(self) -> list[Move]:
        """In the order of the program, and in the same order wherever the fault-free run was made."""
        arrivals, self._merges = (self._arrivals, []) if self.scope.full else merged(self._arrivals)
        processes = grouped(self._arrivals, lambda arrival: arrival.rank_key)
        position = {arrival: index for own in processes for index, arrival in enumerate(own)}
        return [
            Move(do, when, arrival, self._delay_s)
            for arrival in sorted(arrivals, key=lambda arrival: (position[arrival], arrival.rank_key))
            for do in self.scope.actions
            for when in moments(do, arrival.at)
        ]

    def _explore(self) -> None:
        moves = self._moves()
        if len(moves) > _MOST_RUNS:
            self.obstacle = (
                f"that would take {len(moves):,} runs, and the limit is {_MOST_RUNS:,}; "
                "choose fewer points or actions"
            )
            return
        index, shares = self._share
        own = {moves[order].fault(): (order, moves[order]) for order in _broad_first(moves)[index::shares]}
        self.has_no_share = not own
        with contextlib.closing(self._results(Candidate((fault,)) for fault in own)) as results:
            for result in results:
                fault, failure = result.candidate.faults[0], self.failures.get(result.signature)
                order, (do, when, arrival, _) = own[fault]
                point = (
                    arrival.at if arrival.at in ("start", "exit") else f"{when} {arrival.at} #{arrival.nth}"
                )
                number = failure.number if failure else None
                self.cells.append(
                    Cell(
                        order,
                        point,
                        arrival.site,
                        str(arrival.rank_key),
                        do,
                        result.outcome,
                        number,
                        fault.describe(),
                    )
                )
                self.progress("sweeping", len(self.cells) / len(own))


def _broad_first(moves: list[Move]) -> list[int]:
    """Their indices. Every source line is tried once before any is tried twice, so failures show early."""
    depths: dict[int, int] = {}
    for line in grouped(range(len(moves)), lambda index: moves[index].arrival.place):
        own = [(moves[i].do, moves[i].when, moves[i].arrival.rank_key, moves[i].arrival.nth) for i in line]
        axes = [{value: n for n, value in enumerate(dict.fromkeys(axis))} for axis in zip(*own, strict=True)]
        for index, values in zip(line, own, strict=True):
            depths[index] = sum(axis[value] for axis, value in zip(axes, values, strict=True))
    return sorted(range(len(moves)), key=depths.__getitem__)
