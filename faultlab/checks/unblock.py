"""unblock: a wait ended too long after its own start or the latest harmful fault."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from faultlab.checks.analysis.blame import blame
from faultlab.checks.analysis.delays import time_blocked
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.hints.waits import hint
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Wait
from faultlab.wording import call_at, describe_ranks, limit, measured, wait_text


class Late(NamedTuple):
    wait: Wait
    since: float
    blocked_s: float


def check(facts: LaunchFacts) -> Results:
    allowed_s = facts.expect.unblocked_within
    if allowed_s is None:
        return
    if not facts.launch.waits:
        yield "unblocked_within had nothing to time: no process waited for anything"
    late, starved = [], []
    for one in overdue(facts, allowed_s):
        end, late_s = facts.end_of(one.wait), one.blocked_s - allowed_s
        if reason := facts.starvation("unblocked_within", one.since, end, late_s):
            starved.append(reason)
        else:
            late.append(one)
    yield from starved[:1]
    for alike in grouped(late, lambda one: (one.wait.op, one.wait.call.site)):
        yield _finding(facts, alike, allowed_s)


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
    if wait.op in ("init", "connect") or not facts.benign:
        return max(wait.start, firings[0].t)
    return wait.start


def _finding(facts: LaunchFacts, late: list[Late], allowed_s: float) -> Finding:
    first, worst = late[0], max(late, key=lambda one: one.blocked_s)
    moment = facts.last_seen(first.since + allowed_s)
    waits = [one.wait for one in late]
    diagnosis = blame(facts, [wait.call for wait in waits if wait.start <= moment], moment)
    processes = {wait.process for wait in waits}
    cause = diagnosis.cause(where=False)
    blocked = f"{describe_ranks(processes)} stayed blocked {measured(worst.blocked_s)}"
    if worst.wait.end is None and facts.launch.stuck:
        blocked = (
            f"{describe_ranks(processes)} would have stayed blocked for at least {measured(worst.blocked_s)}"
        )
    if diagnosis.roots and all(root.firing for root in diagnosis.roots):
        message = f"{blocked} after {cause}"
    else:
        message = f"{cause + '; ' if cause else ''}{blocked} in {call_at(worst.wait.call)}"
    return facts.finding(
        "unblock",
        f"{message} (allowed: {limit(allowed_s)})",
        t=first.since,
        processes=processes,
        culprits=diagnosis.culprits,
        calls=[wait.call for wait in waits] + diagnosis.calls,
        op=first.wait.op,
        site=first.wait.call.site,
        kind="late",
        detail=[*diagnosis.detail(), wait_text(worst.wait)],
        hint=hint(facts, waits, diagnosis),
        may_follow=True,
    )
