"""Hypothesis strategies for faults, for your own `@given` tests."""

from __future__ import annotations

from collections.abc import Iterable

from hypothesis.strategies import SearchStrategy

from faultlab.scenario import Fault, Problem, ScenarioError
from faultlab.search import drawing
from faultlab.search.arrivals import HUNT_ACTIONS, LONGEST_DELAY_S, Arrival, Injection, RankKey, scope_of

__all__ = ["faults", "schedules"]


def faults(
    *, ranks: int, at: Iterable[str] = "collective", do: Iterable[str] = HUNT_ACTIONS, max_nth: int = 1
) -> SearchStrategy[Fault]:
    """Return a strategy for one fault.

    The fault is an action of `do`, on a rank below `ranks`, at one of the first `max_nth` arrivals at a
    point of `at`. It shrinks towards the first action, the first point, rank 0 and the first arrival.
    """
    return _injections(ranks, at, do, max_nth).map(Injection.fault)


def schedules(
    *,
    ranks: int,
    at: Iterable[str] = "collective",
    do: Iterable[str] = HUNT_ACTIONS,
    max_nth: int = 1,
    max_faults: int = 3,
) -> SearchStrategy[list[Fault]]:
    """Return a strategy for lists of 1 to `max_faults` faults, each drawn as by `faults`.

    No two faults in a list fire at the same moment on the same rank.
    """
    _require_positive(max_faults=max_faults)
    lists = drawing.several(_injections(ranks, at, do, max_nth), 1, max_faults)
    return lists.map(lambda drawn: [injection.fault() for injection in drawn])


def _injections(ranks: int, at: Iterable[str], do: Iterable[str], max_nth: int) -> SearchStrategy[Injection]:
    _require_positive(ranks=ranks, max_nth=max_nth)
    scope = scope_of(do, at, ())
    nths = range(1, max_nth + 1)
    arrivals = [
        Arrival(RankKey(rank), point, nth) for point in scope.points for rank in range(ranks) for nth in nths
    ]
    strategy = drawing.injections(arrivals, scope.actions, LONGEST_DELAY_S)
    if strategy.is_empty:
        message = f"no action of {list(scope.actions)} can be injected at {list(scope.points)}"
        raise ScenarioError([Problem(message)])
    return strategy


def _require_positive(**numbers: int) -> None:
    wrong = [f"{name} is {number}; it must be 1 or more" for name, number in numbers.items() if number < 1]
    if wrong:
        raise ScenarioError(map(Problem, wrong))
