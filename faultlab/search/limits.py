"""The timeouts that a search picks, so that a run with a stopped rank is soon over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from faultlab.history.model import Launch, Wait
from faultlab.runner.result import Run
from faultlab.runner.specs import FUNCTION_TIMEOUT_S
from faultlab.scenario import Scenario
from faultlab.search.moves import LONGEST_DELAY_S
from faultlab.search.spots import runs_a_function

_LEAST_TIMEOUT_S = 1.0
_GENEROUS_TIMEOUT_S = 10.0
_TIMEOUTS_IN_A_ROW = 6  # connecting alone can take five


class Limits(NamedTuple):
    """Named as a scenario's keys. None leaves the scenario's own."""

    comm_timeout: float | None = None
    time_limit: float | None = None

    def doubled(self, most: Limits) -> Limits:
        return Limits(*(own and min(2 * own, top or own) for own, top in zip(self, most, strict=True)))


def picked(scenario: Scenario, calm: Run) -> tuple[Limits, Limits]:
    """Tight limits to search with, and generous ones to check a failure with. The scenario's own stay."""
    launches = calm._history.launches
    took_s = max(launch.end for launch in launches)
    # A timeout that ended a wait before one of the scenario's deadlines would hide that it is missed.
    deadlines = [scenario.expect.unblocked_within, *(rank.within for rank in scenario.expect.ranks.values())]
    needs = [_LEAST_TIMEOUT_S, *(2 * s for s in deadlines if s), *(s for it in launches for s in _needs(it))]
    tight_s = math.ceil(2 * max(needs)) / 2
    generous_s = max(_GENEROUS_TIMEOUT_S, 4 * tight_s)
    if "time_limit" in scenario.model_fields_set:
        generous_s = max(tight_s, min(generous_s, (scenario.time_limit - took_s) // 3))
    if runs_a_function(scenario):
        tight_s, generous_s = min(tight_s, FUNCTION_TIMEOUT_S), min(generous_s, FUNCTION_TIMEOUT_S)
    # How long a launcher takes to notice, to end ranks and to restart them shows in no fault-free run.
    least_s = scenario.time_limit if scenario.command else 0
    return _limits(scenario, tight_s, took_s, least_s), _limits(
        scenario, generous_s, took_s, scenario.time_limit
    )


def _needs(launch: Launch) -> Iterator[float]:
    """After a fault, ranks may be out of step, and one may have to wait for a whole step of another."""
    yield 4 * max((wait.seconds or 0 for wait in launch.waits), default=0)
    for process in launch.ranks:
        times = [process.started, *(call.t for call in process.calls)]
        yield 2 * max((later - earlier for earlier, later in pairwise(times)), default=0)


def _limits(scenario: Scenario, timeout_s: float, took_s: float, least_s: float) -> Limits:
    needed_s = math.ceil(3 * took_s + _TIMEOUTS_IN_A_ROW * (scenario.comm_timeout or timeout_s))
    return Limits(
        None if scenario.comm_timeout else timeout_s,
        None if "time_limit" in scenario.model_fields_set else float(max(needed_s, least_s)),
    )


def longest_delay_s(calm: Run, limits: Limits) -> float:
    """Several of them together stay well below every timeout."""
    timeouts = [wait.timeout_s for launch in calm._history.launches for wait in launch.waits]
    shortest_s = min(filter(None, timeouts), default=math.inf)
    return max(0.001, round(min(LONGEST_DELAY_S, shortest_s / 8, (limits.comm_timeout or math.inf) / 5), 3))


def were_reached(run: Run, limits: Limits) -> bool:
    """Whether the run might have gone otherwise with longer limits."""
    return any(
        (limits.time_limit and launch.stuck) or _cut_short(launch, limits) for launch in run._history.launches
    )


def spoiled(run: Run, limits: Limits) -> bool:
    """Whether the timeout ended a wait that no harm explains, or one that an abort should have ended."""
    for scenario, launch in zip(run.scenario.launches(), run._history.launches, strict=False):
        harms = (firing.t for firing in launch.firings if not scenario.faults[firing.index].is_benign)
        first_harm = min(harms, default=math.inf)
        aborted = {wait for abort in launch.aborts for wait in abort.waits}
        if any((wait.end or 0) < first_harm or wait in aborted for wait in _cut_short(launch, limits)):
            return True
    return False


def _cut_short(launch: Launch, limits: Limits) -> list[Wait]:
    least_s = 0.9 * (limits.comm_timeout or math.inf)
    return [wait for wait in launch.waits if wait.ended == "raised" and (wait.seconds or 0) >= least_s]
