"""Works out when `unblocked_within` and `within` begin to count, and which waits are overdue.

A deadline counts from the latest harmful fault. A harmless fault that fires later postpones the start by the
time that it cost the rank, but never beyond its own firing. So a rank that one long delay keeps waiting still
misses its deadline.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from faultlab.c10d.errors import is_timeout
from faultlab.checks.analysis.blame import blame
from faultlab.checks.analysis.facts import LaunchFacts, disjoint
from faultlab.history.model import Firing, Process, Wait
from faultlab.protocol.points import OPERATIONS


class Start(NamedTuple):
    """The start of a deadline."""

    t: float
    fault: Firing  # the fault that the deadline counts from


class _Cost(NamedTuple):
    """A span of time that a rank lost to a harmless fault."""

    firing: Firing
    start: float
    end: float


def _time_blocked(facts: LaunchFacts, wait: Wait, since: float) -> tuple[float, float]:
    """Return the start of a wait's deadline, postponed from `since`, and the time that counts against it."""
    blocked_s = facts.blocked_s(wait, since)
    costs = [cost for firing in _harmless_after(facts, since) for cost in _wait_costs(facts, wait, firing)]
    if not costs:
        return since, blocked_s
    lost_s = sum(facts.blocked_s(wait, start) - facts.blocked_s(wait, end) for start, end in _spans(costs))
    latest = costs[-1].firing.t
    return min(since + lost_s, latest), max(blocked_s - lost_s, facts.blocked_s(wait, latest))


def within_start(facts: LaunchFacts, process: Process, allowed_s: float) -> Start | None:
    """Return the start of a rank's `within`, or None if no fault fired.

    If no fault did harm, `within` counts from the latest fault that slowed this rank.
    """
    if not facts.launch.firings:
        return None
    harm = facts.latest_harm()
    fault = harm or facts.launch.firings[0]
    if facts.gone_at(process) <= fault.t + allowed_s:  # The rank is on time, so skip the slow analysis.
        return Start(fault.t, fault)
    later = _harmless_after(facts, fault.t)
    if harm is None:
        fault = next((firing for firing in reversed(later) if any(_costs(facts, process, firing))), fault)
        return Start(fault.t, fault)
    costs = [cost for firing in later for cost in _costs(facts, process, firing)]
    lost_s = sum(end - start for start, end in _spans(costs))
    return Start(min(harm.t + lost_s, costs[-1].firing.t if costs else harm.t), harm)


def _harmless_after(facts: LaunchFacts, after: float) -> list[Firing]:
    return [firing for firing in facts.launch.firings if firing.t > after and facts.fault(firing).is_harmless]


def _spans(costs: Iterable[_Cost]) -> list[tuple[float, float]]:
    return disjoint((cost.start, cost.end) for cost in costs)


def _costs(facts: LaunchFacts, process: Process, firing: Firing) -> Iterator[_Cost]:
    """Yield the spans that a rank lost to a harmless fault, directly or by waiting for a peer."""
    if process in firing.targets and not facts.fault(firing).is_network and _delays_rank(firing):
        yield _Cost(firing, firing.t, firing.until or facts.gone_at(process))
        return
    for wait in facts.waits[process]:
        yield from _wait_costs(facts, wait, firing)


def _delays_rank(delay: Firing) -> bool:
    """Return whether a delay holds up its rank. One in a side thread does so only if training runs there."""
    if not delay.spares_main_thread:
        return True
    return {call.thread for call in delay.process.calls if call.op in OPERATIONS} == {delay.thread}


def _wait_costs(facts: LaunchFacts, wait: Wait, firing: Firing) -> Iterator[_Cost]:
    """Yield the span in which this fault, alone or with other harmless faults, kept a wait from ending."""
    if wait.end is None or wait.end <= firing.t or wait.start >= (firing.until or inf):
        return
    if is_timeout(wait.error or ""):  # The wait would have timed out at the same moment anyway.
        return
    start, end = max(wait.start, firing.t), min(wait.end, firing.until or inf)
    if facts.fault(firing).is_network:  # A slow link costs nothing until there is something to send.
        start = max([start, *(other.t for other in facts.order.counterparts(wait.call, end))])
    causes = [root.firing for root in blame(facts, [wait.call], (start + end) / 2).roots]
    if firing in causes and all(cause and facts.fault(cause).is_harmless for cause in causes):
        yield _Cost(firing, start, end)


class Late(NamedTuple):
    """A wait that missed its deadline."""

    wait: Wait
    since: float
    blocked_s: float


def overdue(facts: LaunchFacts, allowed_s: float, waits: Iterable[Wait] | None = None) -> Iterator[Late]:
    """Yield the waits that were blocked for more than `allowed_s`. By default all waits are examined."""
    for wait in facts.launch.waits if waits is None else waits:
        if wait.end is not None and wait.end - wait.start <= allowed_s:
            continue
        if wait.call.parent and any(not outer.is_paused(wait.start) for outer in wait.call.parent.waits):
            continue  # This wait is timed as a part of the outer one.
        since = _counts_from(facts, wait)
        if since is not None and facts.blocked_s(wait, since) > allowed_s:
            late = Late(wait, *_time_blocked(facts, wait, since))
            if late.blocked_s > allowed_s:
                yield late


def _counts_from(facts: LaunchFacts, wait: Wait) -> float | None:
    """Return when a wait's deadline starts, or None if the wait was over before the first fault."""
    if not facts.scenario.faults:
        return wait.start
    end, firings = facts.end_of(wait), facts.launch.firings
    if not firings or end < firings[0].t:
        return None
    if harm := facts.latest_harm(end):
        return max(wait.start, harm.t)
    # Time before the first fault does not count if it was spent on a peer's imports, or if harm came later.
    if wait.op in ("init", "connect") or not facts.is_harmless:
        return max(wait.start, firings[0].t)
    return wait.start


def has_run_out(wait: Wait) -> bool:
    """Return whether a wait has raised because its own timeout was over."""
    return wait.ended == "raised" and is_timeout(wait.error or "")
