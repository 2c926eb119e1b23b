"""abort: a waiter stayed blocked after an abort, or was told that an unfinished operation had succeeded."""

from __future__ import annotations

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Abort, Group, Process, Wait
from faultlab.protocol.points import OPERATIONS
from faultlab.wording import at, call_at, describe_ranks, limit, measured, wait_text

_STOCK_ABORT = "torch's own abort wakes no gloo waiter. faultlab.recovery.abort does."


def check(facts: LaunchFacts) -> Results:
    waiters = _waiters(facts)
    if not waiters and "abort_within" in facts.expect.model_fields_set:
        why = "no thread was waiting at any abort" if facts.launch.aborts else "nothing was aborted"
        yield f"abort_within had nothing to time: {why}"
    allowed_s = facts.expect.abort_within
    late, starved = [], []
    for wait, abort in waiters.items():
        late_s = facts.blocked_s(wait, abort.t) - allowed_s
        if late_s > 0:
            reason = facts.starvation("abort_within", max(abort.t, wait.start), facts.end_of(wait), late_s)
            if reason:
                starved.append(reason)
            else:
                late.append(wait)
    yield from starved[:1]
    for waits in grouped(late, lambda wait: (wait.op, wait.call.site)):
        worst = max(waits, key=lambda wait: facts.blocked_s(wait, waiters[wait].t))
        blocked = measured(facts.blocked_s(worst, waiters[worst].t))
        least = "at least " if worst.end is None else ""
        trouble = (
            f"stayed blocked in {call_at(worst.call)} for {least}{blocked} (allowed: {limit(allowed_s)})"
        )
        yield _finding(facts, waits, waiters[worst], "blocked", trouble)
    false_successes = [wait for wait in waiters if _absent(facts, wait)]
    for waits in grouped(false_successes, lambda wait: (wait.op, wait.call.site)):
        absent = describe_ranks(_absent(facts, waits[0]))
        trouble = f"saw {call_at(waits[0].call)} succeed, which {absent} had never issued"
        yield _finding(facts, waits, waiters[waits[0]], "false success", trouble)


def _waiters(facts: LaunchFacts) -> dict[Wait, Abort]:
    """Each wait that was open at an abort or began on an aborted group, with the first such abort."""
    waiters: dict[Wait, Abort] = {}
    first: dict[tuple[Process, Group | None], Abort] = {}
    for abort in reversed(facts.launch.aborts):
        waiters |= dict.fromkeys(abort.waits, abort)
        if abort.group:
            first[abort.process, abort.group] = abort
    for wait in facts.launch.waits if first else ():
        earliest = first.get((wait.process, wait.call.group))
        if earliest and wait.start >= earliest.t:
            waiters[wait] = earliest
    return waiters


def _absent(facts: LaunchFacts, wait: Wait) -> list[Process]:
    """The peers without whom a wait cannot have completed, and who had not issued their half."""
    call, order = wait.call, facts.order
    if wait.ended != "completed" or call.op not in OPERATIONS or call.left_out or call.group is None:
        return []
    peers = order.peers(call)
    is_root = call.detail.get("root") == order.index(call)
    if call.op == "broadcast":  # the others pass data along, and need nobody but its source
        peers = [
            m.process for i, m in call.group.members.items() if i == call.detail.get("root") and not is_root
        ]
    elif call.op == "reduce" and not is_root:
        peers = []
    absent = [peer for peer in peers if not order.counterpart(call, peer, facts.end_of(wait))]
    return [] if call.op == "recv" and absent != peers else absent


def _finding(facts: LaunchFacts, waits: list[Wait], abort: Abort, kind: str, trouble: str) -> Finding:
    processes = {wait.process for wait in waits}
    whose = "the program's" if abort.fault is None else "the injected"
    what = "group" if abort.group else "work"
    return facts.finding(
        "abort",
        f"after {whose} abort of the {what}{at(abort.site)}, {describe_ranks(processes)} {trouble}",
        t=min(abort.t, waits[0].start),
        processes=processes,
        culprits=processes,
        calls=[wait.call for wait in waits],
        op=waits[0].op,
        site=waits[0].call.site,
        kind=kind,
        detail=[wait_text(waits[0])],
        hint=_STOCK_ABORT
        if (kind, abort.via, facts.scenario.backend) == ("blocked", "torch", "gloo")
        else None,
    )
