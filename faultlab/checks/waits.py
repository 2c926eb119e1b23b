"""The three checks on waits that last too long.

- `hang`: a rank that no fault has stopped was still running at the time limit.
- `unblock`: a wait ended too long after its own start or the latest harmful fault.
- `abort`: a waiter stayed blocked after an abort, or was told that an unfinished operation had succeeded.
"""

from __future__ import annotations

from faultlab.checks.analysis.blame import (
    blame,
    is_shutting_down,
    last_failure,
    left_behind,
    open_waits,
    stack_site,
)
from faultlab.checks.analysis.blockers import stale_read
from faultlab.checks.analysis.deadlines import Late, overdue
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.hints import end_the_others, hint
from faultlab.findings import Finding, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Abort, Group, Process, Stuck, Wait
from faultlab.protocol.points import OPERATIONS
from faultlab.wording import (
    at,
    call_at,
    describe_ranks,
    limit,
    listed,
    measured,
    timeout_text,
    wait_text,
    was,
)

_NOTABLE_STARVATION = 0.1  # Starvation for less than this share of the time limit does not excuse a hang.
_STOCK_ABORT = "torch's own abort wakes no gloo waiter. faultlab.recovery.abort does."
_HANG_AT_EXIT = (
    "The group was still alive when the interpreter shut down, and its threads can hang the process then. "
    "Call destroy_process_group() first, and keep no reference to the group."
)


def check_hang(facts: LaunchFacts) -> Results:
    stuck = facts.launch.stuck
    if stuck is None:
        return
    running = [process for process in stuck.running if not facts.stopped_indefinitely(process, stuck.t)]
    hung = [process for process in running if process.role == "rank"] or running
    if not hung:
        return
    if reason := _starved(facts, stuck):
        yield reason
        return
    stacks = {p: open_waits(facts, p, stuck.t) for p in hung if not facts.stop_at(p, stuck.t)}
    blocked = {process: stack for process, stack in stacks.items() if stack}
    waits = [stack[0] for stack in blocked.values()]
    # A rank that lingers after a failed wait is the root only if no rank is still blocked.
    busy = [p for p in hung if p not in blocked and not (blocked and last_failure(facts, p))]
    failed, held = left_behind(facts.launch) if hung[0].role != "rank" else ([], [])
    open_calls = [wait.call for stack in blocked.values() for wait in stack]
    diagnosis = blame(facts, open_calls, stuck.t, busy=held or busy)
    calls = [wait.call.parent or wait.call for wait in waits]
    first = min(calls, key=lambda call: (call.op, str(call.site)), default=None)
    until = "and could not continue before" if stuck.early else "at"
    until += f" faultlab's time limit of {limit(facts.launch.time_limit_s)}"
    if stuck.from_outside:
        until = f"when the test was ended, after {limit(facts.launch.time_limit_s)}"
    if blocked:
        places = list(dict.fromkeys(map(call_at, calls)))
        where = listed(places) if len(places) < 3 else f"{len(places)} different calls"
        effect = f"{describe_ranks(blocked)} {was(waits)} blocked in {where} {until}"
        effect += timeout_text(max(waits, key=lambda wait: wait.asked_s or 0))
    else:
        effect = f"{describe_ranks(hung)} {was(hung)} still running {until}"
    if held:
        effect = f"{describe_ranks(failed)} failed, but nothing ended {describe_ranks(held)}, and {effect}"
    stale = any(stale_read(facts, wait) for wait in waits[:1] + waits[-1:])
    cause = "the store held a stale address" if stale else diagnosis.cause()
    at_exit = any(is_shutting_down(p, stuck.t) and p.leaving and p.leaving.alive.threads for p in busy)
    yield facts.finding(
        "hang",
        f"{cause}; {effect}" if cause else effect,
        t=stuck.t,
        processes=hung,
        culprits=diagnosis.culprits,
        calls=calls + diagnosis.calls,
        op=first.op if first else "",
        site=first.site if first else stack_site(hung[0]),
        kind="deadlock" if diagnosis.cycle else "blocked" if blocked else f"{hung[0].role} running",
        code="deadlock" if diagnosis.cycle else "hang",
        detail=diagnosis.lines,
        hint=end_the_others(facts, failed[0], held[0])
        if held
        else hint(facts, waits, diagnosis) or (_HANG_AT_EXIT if at_exit else None),
        may_follow=True,
    )


def _starved(facts: LaunchFacts, stuck: Stuck) -> Untested | None:
    """Excuse a hang on a starved machine, assuming that it needed as long again as it had been quiet."""
    if stuck.early:
        return None
    progress = max((call.done or call.t for call in facts.launch.calls if call.t <= stuck.t), default=0.0)
    quiet_s = stuck.t - progress - facts.starved_s(progress, stuck.t)
    late_s = max(quiet_s, _NOTABLE_STARVATION * facts.launch.time_limit_s)
    return facts.starvation("time_limit", 0.0, stuck.t, late_s)


def check_unblock(facts: LaunchFacts) -> Results:
    allowed_s = facts.expect.unblocked_within
    if allowed_s is None:
        return
    if not facts.launch.waits:
        message = "unblocked_within had nothing to time: no process waited for anything"
        yield Untested("nothing-to-check", message)
    unexcused, starved = [], []
    for late in overdue(facts, allowed_s):
        end, late_s = facts.end_of(late.wait), late.blocked_s - allowed_s
        if reason := facts.starvation("unblocked_within", late.since, end, late_s):
            starved.append(reason)
        else:
            unexcused.append(late)
    if starved:
        yield starved[0]
    for alike in grouped(unexcused, lambda late: (late.wait.op, late.wait.call.site)):
        yield _unblock_finding(facts, alike, allowed_s)


def _unblock_finding(facts: LaunchFacts, alike: list[Late], allowed_s: float) -> Finding:
    first, worst = alike[0], max(alike, key=lambda late: late.blocked_s)
    moment = facts.last_seen(first.since + allowed_s)
    waits = [late.wait for late in alike]
    diagnosis = blame(facts, [wait.call for wait in waits if wait.start <= moment], moment)
    processes = {wait.process for wait in waits}
    cause = diagnosis.cause(where=False)
    never_ended = worst.wait.end is None and facts.launch.stuck
    verb = "would have stayed blocked for at least" if never_ended else "stayed blocked"
    blocked = f"{describe_ranks(processes)} {verb} {measured(worst.blocked_s)}"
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
        code="long-wait",
        detail=[*diagnosis.detail(), wait_text(worst.wait)],
        hint=hint(facts, waits, diagnosis),
        may_follow=True,
    )


def check_abort(facts: LaunchFacts) -> Results:
    waiters = _aborted_waits(facts)
    if not waiters and "abort_within" in facts.expect.model_fields_set:
        why = "no thread was waiting at any abort" if facts.launch.aborts else "nothing was aborted"
        yield Untested("nothing-to-check", f"abort_within had nothing to time: {why}")
    allowed_s = facts.expect.abort_within
    late, starved = [], []
    for wait, abort in waiters.items():
        late_s = facts.blocked_s(wait, abort.t) - allowed_s
        if late_s <= 0:
            continue
        if reason := facts.starvation("abort_within", max(abort.t, wait.start), facts.end_of(wait), late_s):
            starved.append(reason)
        else:
            late.append(wait)
    if starved:
        yield starved[0]
    for waits in grouped(late, lambda wait: (wait.op, wait.call.site)):
        worst = max(waits, key=lambda wait: facts.blocked_s(wait, waiters[wait].t))
        blocked = measured(facts.blocked_s(worst, waiters[worst].t))
        least = "at least " if worst.end is None else ""
        effect = f"stayed blocked in {call_at(worst.call)} for {least}{blocked} (allowed: {limit(allowed_s)})"
        yield _abort_finding(facts, waits, waiters[worst], "blocked", effect)
    false_successes = [wait for wait in waiters if _absent_peers(facts, wait)]
    for waits in grouped(false_successes, lambda wait: (wait.op, wait.call.site)):
        absent = describe_ranks(_absent_peers(facts, waits[0]))
        effect = f"saw {call_at(waits[0].call)} succeed, which {absent} had never issued"
        yield _abort_finding(facts, waits, waiters[waits[0]], "false success", effect)


def _aborted_waits(facts: LaunchFacts) -> dict[Wait, Abort]:
    """Map each wait that was open at an abort, or began on an aborted group, to the first such abort."""
    waiters: dict[Wait, Abort] = {}
    first: dict[tuple[Process, Group | None], Abort] = {}
    for abort in reversed(facts.launch.aborts):
        waiters |= dict.fromkeys(abort.waits, abort)
        if abort.group:
            first[abort.process, abort.group] = abort
    if not first:
        return waiters
    for wait in facts.launch.waits:
        earliest = first.get((wait.process, wait.call.group))
        if earliest and wait.start >= earliest.t:
            waiters[wait] = earliest
    return waiters


def _absent_peers(facts: LaunchFacts, wait: Wait) -> list[Process]:
    """Return the peers that a completed wait needed, but that had not issued their matching call."""
    call, order = wait.call, facts.order
    if wait.ended != "completed" or call.op not in OPERATIONS or call.left_out or call.group is None:
        return []
    peers = order.peers(call)
    root = call.detail.get("root")
    if call.op == "broadcast":  # A member of a broadcast needs only the root.
        peers = [m.process for index, m in call.group.members.items() if index == root and m.process in peers]
    elif call.op == "reduce" and root != order.index(call):
        peers = []
    absent = [peer for peer in peers if not order.counterpart(call, peer, facts.end_of(wait))]
    return [] if call.op == "recv" and absent != peers else absent


def _abort_finding(facts: LaunchFacts, waits: list[Wait], abort: Abort, kind: str, effect: str) -> Finding:
    processes = {wait.process for wait in waits}
    whose = "the program's" if abort.fault is None else "the injected"
    what = "group" if abort.group else "work"
    is_stock_abort = kind == "blocked" and abort.via == "torch" and facts.scenario.backend == "gloo"
    return facts.finding(
        "abort",
        f"after {whose} abort of the {what}{at(abort.site)}, {describe_ranks(processes)} {effect}",
        t=min(abort.t, waits[0].start),
        processes=processes,
        culprits=processes,
        calls=[wait.call for wait in waits],
        op=waits[0].op,
        site=waits[0].call.site,
        kind=kind,
        code="blocked-after-abort" if kind == "blocked" else "success-after-abort",
        detail=[wait_text(waits[0])],
        hint=_STOCK_ABORT if is_stock_abort else None,
    )
