"""The timeouts that a search picks, so that a run with a stopped rank is soon over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, TypeGuard

from faultlab.c10d.errors import is_timeout
from faultlab.history.model import Call, Launch, Wait
from faultlab.runner.result import Run
from faultlab.runner.specs import FUNCTION_TIMEOUT_S
from faultlab.scenario import Scenario
from faultlab.scenario.limits import DURATION_S
from faultlab.search.arrivals import LONGEST_DELAY_S, runs_a_function

# A longer timeout is a program's way to ask for none, and no run could last long enough to see two of them.
_LONGEST_TIMEOUT_S = 3 * 24 * 3600
_LEAST_TIMEOUT_S = 1.0
_GENEROUS_TIMEOUT_S = 10.0
_NEARLY = 0.9  # of a timeout: a wait may begin a little after the timer that ends it
_TIMEOUTS_IN_A_ROW = 6  # connecting alone can take five
_LEAST_REAL_LIMIT_S = 15.0


class Limits(NamedTuple):
    """Named as a scenario's keys. None leaves the scenario's own."""

    comm_timeout: float | None = None
    time_limit: float | None = None

    def doubled(self, most: Limits) -> Limits:
        return Limits(*(own and min(2 * own, top or own) for own, top in zip(self, most, strict=True)))


class Picked(NamedTuple):
    tight: Limits = Limits()  # to search with
    generous: Limits = Limits()  # the most that those may grow to
    as_written: Limits = Limits()  # as under `faultlab run`, but with time for a job that nearly fills it
    real_limit_s: float | None = None  # for a run on the virtual clock, before the search picks timeouts


class Shortened(NamedTuple):
    """A call that the picked timeout may have ended, and the timeout that `faultlab run` would give it."""

    call: Call
    timeout_s: float


def can_run_out(timeout_s: float | None) -> TypeGuard[float]:
    """Whether searches and audits wait for this timeout. If not, a wait that only it would end is a hang."""
    return timeout_s is not None and 0 < timeout_s <= _LONGEST_TIMEOUT_S


def picked(scenario: Scenario, fault_free: Run) -> Picked:
    """The scenario's own limits stay."""
    launches = fault_free.history.launches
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
    is_given = "time_limit" in scenario.model_fields_set
    whole_s = scenario.time_limit if is_given else max(scenario.time_limit, float(math.ceil(3 * took_s)))
    needed_s = float(math.ceil(3 * took_s + _TIMEOUTS_IN_A_ROW * (scenario.comm_timeout or tight_s)))
    # How long a launcher takes to notice, to end ranks and to restart them shows in no fault-free run.
    short_s = whole_s if scenario.command else min(needed_s, whole_s)

    real_s = min(whole_s, max(needed_s, _LEAST_REAL_LIMIT_S))

    def limits(timeout_s: float | None, time_limit_s: float) -> Limits:
        return Limits(None if scenario.comm_timeout else timeout_s, None if is_given else time_limit_s)

    return Picked(limits(tight_s, short_s), limits(generous_s, whole_s), limits(None, whole_s), real_s)


def past_timeouts(run: Run) -> Limits | None:
    """A time limit that lets the waits which were open at the last one run into their timeouts."""
    launches = run.history.launches
    timeouts = [
        wait.timeout_s
        for launch in launches
        if launch.stuck
        for wait in launch.waits
        if can_run_out(wait.timeout_s) and (wait.end is None or wait.end >= launch.stuck.t)
    ]
    if not timeouts:
        return None
    limit_s = max(launch.time_limit_s for launch in launches) + _TIMEOUTS_IN_A_ROW * max(timeouts)
    return Limits(time_limit=float(min(math.ceil(limit_s), DURATION_S)))


def _needs(launch: Launch) -> Iterator[float]:
    """After a fault, ranks may be out of step, and one may have to wait for a whole step of another."""
    yield 4 * max((wait.seconds or 0 for wait in launch.waits), default=0)
    for process in launch.ranks:
        times = [process.started, *(call.t for call in process.calls if not call.op.startswith("read:"))]
        yield 2 * max((later - earlier for earlier, later in pairwise(times)), default=0)


def longest_delay_s(fault_free: Run, limits: Limits) -> float:
    """Several of them together stay well below every timeout."""
    timeouts = [wait.timeout_s for launch in fault_free.history.launches for wait in launch.waits]
    shortest_s = min(filter(None, timeouts), default=math.inf)
    return max(0.001, round(min(LONGEST_DELAY_S, shortest_s / 8, (limits.comm_timeout or math.inf) / 5), 3))


def ran_out_of_time(run: Run, limits: Limits, as_written: Limits) -> bool:
    """Whether the run might have gone otherwise with the whole time limit."""
    return limits.time_limit != as_written.time_limit and any(it.stuck for it in run.history.launches)


def shortened(run: Run, limits: Limits) -> list[Shortened]:
    """What would have lasted longer under the timeouts that the program asked for."""
    if not (cap_s := limits.comm_timeout):
        return []
    found = []
    for scenario, launch in zip(run.scenario.launches(), run.history.launches, strict=False):
        most_s = FUNCTION_TIMEOUT_S if runs_a_function(scenario) else math.inf
        asked = [(wait.call, wait.asked_s) for wait in _cut_short(launch, limits)]
        for call, asked_s in (*asked, *_outlasted_unseen(launch, cap_s)):
            is_faultlabs = asked_s == cap_s and runs_a_function(scenario)  # its init asks for the cap itself
            if (timeout_s := most_s if is_faultlabs else min(asked_s or math.inf, most_s)) > cap_s:
                found.append(Shortened(call, timeout_s))
    return found


def _outlasted_unseen(launch: Launch, cap_s: float) -> Iterator[tuple[Call, float]]:
    """An operation that is polled, or waited for late, times out with no long wait to show for it."""
    for call in launch.calls:
        process, end = call.process, call.process.exit
        if call.left_out or not call.group or not end or end.ended_as:
            continue
        if any(wait.ended == "completed" or (wait.seconds or 0) >= _NEARLY * cap_s for wait in call.waits):
            continue
        if (call.done or end.t) - call.t >= _NEARLY * cap_s:
            yield from ((call, one.asked_s) for one in call.group.members.values() if one.process is process)


def would_overrun(run: Run, calls: list[Shortened], time_limit_s: float) -> bool:
    """Whether the time limit might come first. Each rank may have to wait out the timeouts of another."""
    took_s = max(launch.end for launch in run.history.launches)
    added: dict[object, float] = {}
    for call, timeout_s in calls:
        added[call.process] = added.get(call.process, 0) + timeout_s
    return took_s + 2 * max(added.values(), default=0) >= time_limit_s


def are_alike(calls: list[Shortened]) -> bool:
    """Whether each process met one timeout, and all the same one, so that the cap changed no order."""
    return (
        len({one.call.process for one in calls}) == len(calls) and len({one.timeout_s for one in calls}) < 2
    )


def spoiled(run: Run, limits: Limits) -> bool:
    """Whether the timeout ended a wait that no harm explains, or one that an abort should have ended."""
    for scenario, launch in zip(run.scenario.launches(), run.history.launches, strict=False):
        harms = (firing.t for firing in launch.firings if not scenario.faults[firing.index].is_benign)
        first_harm = min(harms, default=math.inf)
        aborted = {wait for abort in launch.aborts for wait in abort.waits}
        if any((wait.end or 0) < first_harm or wait in aborted for wait in _cut_short(launch, limits)):
            return True
    return False


def _cut_short(launch: Launch, limits: Limits) -> list[Wait]:
    cap_s = limits.comm_timeout or math.inf
    failed = (wait for wait in launch.waits if wait.ended == "raised")
    return [
        wait
        for wait in failed
        if (wait.seconds or 0) >= _NEARLY * cap_s
        or (wait.timeout_s == cap_s and is_timeout(wait.error or ""))
    ]
