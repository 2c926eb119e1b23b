"""Reasons for `invalid`: a process may have blocked, or used a store, where faultlab could not see it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.unblock import overdue
from faultlab.history.model import Call, Form, Group, Launch, Process, Wait
from faultlab.protocol.points import COLLECTIVES, POINT_TO_POINT
from faultlab.wording import at, call_at, limit, listed, measured

_HOW = {
    None: "no wait for it was seen",
    "poll": "the program polled it",
    "callback": "the program had a callback on it",
    "then": "the program had a callback on it",
    "async": "any synchronization with the GPU would have waited for it",
}


def doubts(facts: LaunchFacts) -> Iterator[str]:
    yield from _backends(facts)
    if facts.expect.unblocked_within is not None and "unblock" not in facts.expect.ignore:
        yield from _unseen_waits(facts, facts.expect.unblocked_within)


def _transports(launch: Launch) -> set[str]:
    """Empty for a run that was stored before backends were recorded."""
    backends = {member.backend for group in launch.groups for member in group.members.values()}
    named = {name for backend in backends if backend for name in backend.split(",")}
    return named.union(*(process.transports for process in launch.processes))


def _backends(facts: LaunchFacts) -> Iterator[str]:
    expect, used = facts.expect, _transports(facts.launch)
    has_nccl = "nccl" in used or any(process.simulates_nccl for process in facts.launch.processes)
    if used and facts.scenario.backend == "nccl" and not has_nccl:
        yield (
            f"the scenario has `backend: nccl`, but the program used only {listed(sorted(used))}; "
            "a script or command chooses its own backend in init_process_group"
        )
    outside_groups = {name for process in facts.launch.processes for name in process.transports}
    with_unseen_waits = used - {"gloo", "nccl"} | outside_groups
    is_aborted = bool(facts.launch.aborts) or "abort_within" in expect.model_fields_set
    asked = {
        "unblocked_within": ("unblock", expect.unblocked_within is not None),
        "abort_within": ("abort", is_aborted),
    }
    keys = [key for key, (check, is_asked) in asked.items() if is_asked and check not in expect.ignore]
    if keys and with_unseen_waits:
        yield (
            f"{listed(keys)} could not be judged: the program uses {listed(sorted(with_unseen_waits))}, "
            "and faultlab sees all waits only in gloo groups and in the NCCL groups that torch makes"
        )
    if expect.store_ops is not None and "store" not in expect.ignore and (others := sorted(used - {"gloo"})):
        yield (
            f"store_ops could not be judged: the program uses {listed(others)}, "
            "and faultlab sees all store calls only with gloo"
        )


def _unseen_waits(facts: LaunchFacts, allowed_s: float) -> Iterator[str]:
    """Times each span as if it were a wait. One that would be late proves nothing either way."""
    spans = dict(_spans(facts, allowed_s))
    # If an operation's own wait was late, `unblock` reports it.
    unseen = (
        late
        for late in overdue(facts, allowed_s, spans)
        if not any(overdue(facts, allowed_s, late.wait.call.waits))
    )
    worst = max(unseen, key=lambda late: late.blocked_s, default=None)
    if worst is None:
        return
    call, seconds = worst.wait.call, measured(worst.blocked_s)
    if (how := spans[worst.wait]) in _HOW:
        what = f"{call_at(call)} on {call.process.name} was in flight for up to {seconds}, and {_HOW[how]}"
        remedy = "block only in wait() on its Work or future to have it timed"
    elif how == "stream":
        what = f"{call.process.name} may have waited for NCCL{at(call.site)} for up to {seconds}"
        remedy = "faultlab could not look meanwhile, as the program held the GIL or had ended"
    else:
        what = f"{call.process.name} spent {seconds} waiting for {how}{at(call.site)}"
        remedy = "faultlab does not see the operations behind that"
    yield f"unblocked_within ({limit(allowed_s)}) could not be judged: {what}; {remedy}"


def _spans(facts: LaunchFacts, allowed_s: float) -> Iterator[tuple[Wait, str | None]]:
    """The times in which a thread may have been blocked, each with its watch's `how`."""
    launch = facts.launch
    for watch in launch.watches:
        if watch.call is None:
            call = Call(watch.process, watch.how, watch.start, 1, Form(watch.site, watch.thread, {}))
            yield Wait(call, watch.start, watch.thread, None, None, watch.end), watch.how
        elif not (watch.how == "then" and watch.call in launch.awaited):
            # A program that gives up on a poll or a callback, and then waits, was blocked throughout.
            waits = (wait.end or inf for wait in watch.call.waits if wait.start > watch.start)
            end = _end(facts, watch.call, min([watch.end or inf, *waits]), allowed_s)
            yield Wait(watch.call, watch.start, watch.thread, None, None, end), watch.how
    accounted = launch.awaited | {watch.call for watch in launch.watches}
    failures = _failures(launch)
    for call in launch.calls:
        how = "async" if call.detail.get("async") else None
        is_unseen = how or (not (call.waits or call in accounted) and _can_be_awaited_unseen(call))
        if is_unseen and not call.left_out:
            failed = next((t for t in failures[call.process, call.group] if t > call.t), inf)
            yield Wait(call, call.t, call.thread, None, None, _end(facts, call, failed, allowed_s)), how


def _can_be_awaited_unseen(call: Call) -> bool:
    """A send or recv has no future, so Python can only wait for it or poll it."""
    return call.op in COLLECTIVES or (call.op in POINT_TO_POINT and bool(call.detail.get("native")))


def _failures(launch: Launch) -> dict[tuple[Process, Group | None], list[float]]:
    """When each process was told that a group had failed. It then drops what else it has in flight there."""
    failures: dict[tuple[Process, Group | None], list[float]] = defaultdict(list)
    for wait in launch.waits:
        if wait.ended in ("raised", "aborted") and wait.end is not None:
            failures[wait.process, wait.call.group].append(wait.end)
    return failures


def _end(facts: LaunchFacts, call: Call, latest: float, allowed_s: float) -> float | None:
    """By when an operation was over; None if that is its process's end.

    Its end can be noticed long afterwards. But unless a fault is in its way, it ends once all have issued it.
    """
    leaving = call.process.leaving
    end = min(latest, call.done or inf, leaving.t if leaving else inf)
    halves = [facts.order.counterpart(call, peer) for peer in facts.order.peers(call)]
    if call.group and len(call.group.members) == call.group.size and all(halves):
        issued = max(half.t for half in [call, *halves] if half)
        in_its_way = (
            f for f in facts.launch.firings if facts.fault(f).is_network or not facts.fault(f).is_benign
        )
        if not any(firing.t < issued + allowed_s for firing in in_its_way):
            end = min(end, issued)
    return None if end == inf else end
