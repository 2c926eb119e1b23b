"""Hypothesis strategies for moves, and a way to draw from them outside a test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from faultlab.search.arrivals import Arrival, Move, loops, moments
from faultlab.search.scope import BENIGN_ACTIONS

T = TypeVar("T")

_DELAY_SHARES = (1.0, 1.0, 1.0, 0.4, 0.1)  # the longest loses the most races; the others change their order


def moves(arrivals: Sequence[Arrival], actions: Sequence[str], delay_s: float) -> st.SearchStrategy[Move]:
    """A source line is drawn first, so that a long loop does not crowd out what runs once. May be empty."""
    lines = loops(arrivals)
    choices = [(do, fitting) for do in actions if (fitting := [ln for ln in lines if moments(do, ln[0].at)])]
    delays = [max(0.001, round(delay_s * share, 3)) for share in _DELAY_SHARES]

    @st.composite
    def move(draw: st.DrawFn) -> Move:
        def one_of(items: Sequence[T]) -> T:
            return items[draw(st.integers(0, len(items) - 1))]  # sampled_from would hash every item

        do, fitting = one_of(choices)
        line = one_of(fitting)
        # Bugs gather at the ends of a loop, so each end gets a third of the draws.
        arrival = line[min(max(0, draw(st.integers(0, 3 * len(line) - 1)) - len(line)), len(line) - 1)]
        return Move(
            do, one_of(moments(do, arrival.at)), arrival, one_of(delays) if do in BENIGN_ACTIONS else delay_s
        )

    return move() if choices else st.nothing()


def several(move: st.SearchStrategy[Move], least: int, most: int) -> st.SearchStrategy[list[Move]]:
    """No two at the same moment of the same process."""
    return st.lists(move, min_size=least, max_size=most, unique_by=lambda move: (move.arrival, move.when))


def sample(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Up to `count` different values. The same seed gives the same ones, whatever profile is loaded."""
    drawn: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def keep(value: T) -> None:
        drawn.append(value)

    keep()
    return drawn
