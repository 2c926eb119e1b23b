"""A sweep: each action, before and after each point, on each rank; one fault a run."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from faultlab.checks.analysis.facts import grouped
from faultlab.runner.case import Case
from faultlab.search.search import Search
from faultlab.search.space.aim import Aim
from faultlab.search.space.moves import Move, moments
from faultlab.search.space.spots import merged
from faultlab.search.space.variants import Candidate

_MOST_RUNS = 100_000


class Cell(NamedTuple):
    """One run on the map. It is plain data, so that it can come back from another host."""

    order: int  # in the plan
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
        self, case: Case, aim: Aim, *, seed: int, jobs: int = 1, share: tuple[int, int] = (0, 1)
    ) -> None:
        super().__init__(case, aim, seed=seed, jobs=jobs)
        self.cells: list[Cell] = []
        self.has_no_share = False
        self._share = share
        self._merges: list[str] = []

    def notes(self) -> list[str]:
        offer = ["a full sweep tries every rank and every arrival"] * bool(self._merges)
        return super().notes() + [f"merged: {merge}" for merge in self._merges] + offer

    def _moves(self) -> list[Move]:
        """In the order of the program, and in the same order wherever the fault-free run was made."""
        spots, self._merges = (self._spots, []) if self.aim.full else merged(self._spots)
        processes = grouped(self._spots, lambda spot: spot.seat)
        position = {spot: index for own in processes for index, spot in enumerate(own)}
        return [
            Move(do, when, spot, self._delay_s)
            for spot in sorted(spots, key=lambda spot: (position[spot], spot.seat))
            for do in self.aim.actions
            for when in moments(do, spot.at)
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
        with contextlib.closing(self._attempts(Candidate((fault,)) for fault in own)) as attempts:
            for attempt in attempts:
                fault, failure = attempt.plan.faults[0], self.failures.get(attempt.signature)
                order, (do, when, spot, _) = own[fault]
                point = spot.at if spot.at in ("start", "exit") else f"{when} {spot.at} #{spot.nth}"
                number = failure.number if failure else None
                self.cells.append(
                    Cell(
                        order, point, spot.site, str(spot.seat), do, attempt.outcome, number, fault.describe()
                    )
                )
                self.progress("sweeping", len(self.cells) / len(own))


def _broad_first(moves: list[Move]) -> list[int]:
    """Their indices. Every source line is tried once before any is tried twice, so failures show early."""
    depths: dict[int, int] = {}
    for line in grouped(range(len(moves)), lambda index: moves[index].spot.place):
        own = [(moves[i].do, moves[i].when, moves[i].spot.seat, moves[i].spot.nth) for i in line]
        axes = [{value: n for n, value in enumerate(dict.fromkeys(axis))} for axis in zip(*own, strict=True)]
        for index, values in zip(line, own, strict=True):
            depths[index] = sum(axis[value] for axis, value in zip(axes, values, strict=True))
    return sorted(range(len(moves)), key=depths.__getitem__)
