"""When `unblocked_within` and `within` begin to count, given the harmless faults that fired meanwhile.

Such a fault postpones the start by the time that it cost the rank, but never beyond its own firing.
So a rank that one long delay keeps waiting still misses its deadline.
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
    fault: Firing  # the one that it counts from


class _Cost(NamedTuple):
    """A span of time that a rank lost to a harmless fault."""

    firing: Firing
    start: float
    end: float


def time_blocked(facts: LaunchFacts, wait: Wait, since: float) -> tuple[float, float]:
    """The start of a wait's deadline, postponed from `since`, and the time that counts against it."""
    blocked_s = facts.blocked_s(wait, since)
    costs = [cost for firing in _harmless(facts, since) for cost in _wait_costs(facts, wait, firing)]
    if not costs:
        return since, blocked_s
    lost_s = sum(facts.blocked_s(wait, start) - facts.blocked_s(wait, end) for start, end in _spans(costs))
    latest = costs[-1].firing.t
    return min(since + lost_s, latest), max(blocked_s - lost_s, facts.blocked_s(wait, latest))


def within_start(facts: LaunchFacts, process: Process, allowed_s: float) -> Start | None:
    """None if no fault fired. Where none did harm, `within` counts from the latest that slowed this rank."""
    if not facts.launch.firings:
        return None
    harm = facts.latest_harm()
    fault = harm or facts.launch.firings[0]
    if facts.gone_at(process) <= fault.t + allowed_s:  # on time in any case, and costs are slow to find
        return Start(fault.t, fault)
    later = _harmless(facts, fault.t)
    if harm is None:
        fault = next((firing for firing in reversed(later) if any(_costs(facts, process, firing))), fault)
        return Start(fault.t, fault)
    costs = [cost for firing in later for cost in _costs(facts, process, firing)]
    lost_s = sum(end - start for start, end in _spans(costs))
    return Start(min(harm.t + lost_s, costs[-1].firing.t if costs else harm.t), harm)


def _harmless(facts: LaunchFacts, after: float) -> list[Firing]:
    return [firing for firing in facts.launch.firings if firing.t > after and facts.fault(firing).is_benign]


def _spans(costs: Iterable[_Cost]) -> list[tuple[float, float]]:
    return disjoint((cost.start, cost.end) for cost in costs)


def _costs(facts: LaunchFacts, process: Process, firing: Firing) -> Iterator[_Cost]:
    if process in firing.targets and not facts.fault(firing).is_network and _is_in_main_work(firing):
        yield _Cost(firing, firing.t, firing.until or facts.gone_at(process))
        return
    for wait in facts.waits[process]:
        yield from _wait_costs(facts, wait, firing)


def _is_in_main_work(delay: Firing) -> bool:
    """A rank need not wait for a side thread, such as a heartbeat, unless it trains there."""
    if not delay.spares_main_thread:
        return True
    return {call.thread for call in delay.process.calls if call.op in OPERATIONS} == {delay.thread}


def _wait_costs(facts: LaunchFacts, wait: Wait, firing: Firing) -> Iterator[_Cost]:
    """A fault costs a wait the time in which harmless faults alone, and this one too, kept it from ending."""
    if wait.end is None or wait.end <= firing.t or wait.start >= (firing.until or inf):
        return
    if is_timeout(wait.error or ""):  # it would have timed out at the same moment
        return
    start, end = max(wait.start, firing.t), min(wait.end, firing.until or inf)
    if facts.fault(firing).is_network:  # a slow link costs nothing until there is something to send
        halves = (facts.order.counterpart(wait.call, peer, end) for peer in facts.order.peers(wait.call))
        start = max([start, *(half.t for half in halves if half)])
    causes = [root.firing for root in blame(facts, [wait.call], (start + end) / 2).roots]
    if firing in causes and all(cause and facts.fault(cause).is_benign for cause in causes):
        yield _Cost(firing, start, end)


class Late(NamedTuple):
    wait: Wait
    since: float
    blocked_s: float


def overdue(facts: LaunchFacts, allowed_s: float, waits: Iterable[Wait] | None = None) -> Iterator[Late]:
    for wait in facts.launch.waits if waits is None else waits:
        if wait.end is not None and wait.end - wait.start <= allowed_s:
            continue
        if wait.call.parent and any(not outer.is_paused(wait.start) for outer in wait.call.parent.waits):
            continue  # it counts as a part of that
        if (since := _counts_from(facts, wait)) is not None and facts.blocked_s(wait, since) > allowed_s:
            late = Late(wait, *time_blocked(facts, wait, since))
            if late.blocked_s > allowed_s:
                yield late


def _counts_from(facts: LaunchFacts, wait: Wait) -> float | None:
    """None for a wait that was over before any fault, as when init waits for a peer's imports."""
    if not facts.scenario.faults:
        return wait.start
    end, firings = facts.end_of(wait), facts.launch.firings
    if not firings or end < firings[0].t:
        return None
    if harm := facts.latest_harm(end):
        return max(wait.start, harm.t)
    # The time before the first fault is passed over if it went on imports, or if harm was yet to come.
    if wait.op in ("init", "connect") or not facts.is_harmless:
        return max(wait.start, firings[0].t)
    return wait.start
