"""Hypothesis strategies for injections, and a way to draw from them outside a test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from faultlab.search.arrivals import HARMLESS_ACTIONS, Arrival, Injection, loops, moments

T = TypeVar("T")

# The longest delay loses the most races, and the shorter ones change the order of delayed ranks.
_DELAY_SHARES = (1.0, 1.0, 1.0, 0.4, 0.1)


def injections(
    arrivals: Sequence[Arrival], actions: Sequence[str], delay_s: float
) -> st.SearchStrategy[Injection]:
    """Return a strategy for one injection, which is empty if no action fits any arrival.

    It draws a source line first, so that a long loop does not crowd out the code that runs once.
    """
    lines = loops(arrivals)
    choices = [
        (do, fitting) for do in actions if (fitting := [line for line in lines if moments(do, line[0].at)])
    ]
    delays = [max(0.001, round(delay_s * share, 3)) for share in _DELAY_SHARES]

    @st.composite
    def injection(draw: st.DrawFn) -> Injection:
        def one_of(items: Sequence[T]) -> T:
            return items[draw(st.integers(0, len(items) - 1))]  # `sampled_from` would hash every item.

        do, fitting = one_of(choices)
        line = one_of(fitting)
        # Bugs gather at the ends of a loop, so each end gets a third of the draws.
        arrival = line[min(max(0, draw(st.integers(0, 3 * len(line) - 1)) - len(line)), len(line) - 1)]
        return Injection(
            do,
            one_of(moments(do, arrival.at)),
            arrival,
            one_of(delays) if do in HARMLESS_ACTIONS else delay_s,
        )

    return injection() if choices else st.nothing()


def several(
    injection: st.SearchStrategy[Injection], least: int, most: int
) -> st.SearchStrategy[list[Injection]]:
    """Return a strategy for lists of injections, no two of which share a process and a moment."""
    return st.lists(
        injection, min_size=least, max_size=most, unique_by=lambda drawn: (drawn.arrival, drawn.when)
    )


def sample(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Draw up to `count` different values. A seed gives the same ones under any Hypothesis profile."""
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
