"""hang: a rank that no fault has stopped was still running at the time limit."""

from __future__ import annotations

from faultlab.checks.analysis.activity import is_shutting_down, stack_site
from faultlab.checks.analysis.blame import blame, last_failure, open_waits
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.analysis.stale_keys import stale_read
from faultlab.checks.hints.waits import hint
from faultlab.history.model import Stuck
from faultlab.wording import call_at, describe_ranks, limit, listed, timeout_text, was

_NOTABLE_STARVATION = 0.1  # of the time limit
_HANG_AT_EXIT = (
    "The group was still alive when the interpreter shut down, and its threads can hang the process then. "
    "Call destroy_process_group() first, and keep no reference to the group."
)


def check(facts: LaunchFacts) -> Results:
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
    blocked = {
        p: waits for p in hung if not facts.stop_at(p, stuck.t) and (waits := open_waits(facts, p, stuck.t))
    }
    waits = [waits[0] for waits in blocked.values()]
    # One that lingers after a failed wait is the root only if nobody waits for anything else.
    busy = [p for p in hung if p not in blocked and not (blocked and last_failure(facts, p))]
    diagnosis = blame(facts, [wait.call for own in blocked.values() for wait in own], stuck.t, busy=busy)
    calls = [wait.call.parent or wait.call for wait in waits]
    first = min(calls, key=lambda call: (call.op, str(call.site)), default=None)
    if blocked:
        places = list(dict.fromkeys(map(call_at, calls)))
        where = listed(places) if len(places) < 3 else f"{len(places)} different calls"
        effect = f"{describe_ranks(blocked)} {was(waits)} blocked in {where} {_until(facts, stuck)}"
        effect += timeout_text(max(waits, key=lambda wait: wait.asked_s or 0))
    else:
        effect = f"{describe_ranks(hung)} {was(hung)} still running {_until(facts, stuck)}"
    stale = any(stale_read(facts, wait) for wait in waits[:1] + waits[-1:])
    at_exit = any(is_shutting_down(p, stuck.t) and p.leaving and p.leaving.alive.threads for p in busy)
    yield facts.finding(
        "hang",
        "; ".join(filter(None, ["the store held a stale address" if stale else diagnosis.cause(), effect])),
        t=stuck.t,
        processes=hung,
        culprits=diagnosis.culprits,
        calls=calls + diagnosis.calls,
        op=first.op if first else "",
        site=first.site if first else stack_site(hung[0]),
        kind="deadlock" if diagnosis.cycle else "blocked" if blocked else f"{hung[0].role} running",
        detail=diagnosis.lines,
        hint=hint(facts, waits, diagnosis) or (_HANG_AT_EXIT if at_exit else None),
        may_follow=True,
    )


def _until(facts: LaunchFacts, stuck: Stuck) -> str:
    time_limit = f"the time limit of {limit(facts.launch.time_limit_s)}"
    return f"and could not continue before {time_limit}" if stuck.early else f"at {time_limit}"


def _starved(facts: LaunchFacts, stuck: Stuck) -> str | None:
    """How much longer the program needed is unknown: at least as long as it had been quiet for."""
    if stuck.early:
        return None
    progress = max((call.done or call.t for call in facts.launch.calls if call.t <= stuck.t), default=0.0)
    quiet_s = stuck.t - progress - facts.starved_s(progress, stuck.t)
    late_s = max(quiet_s, _NOTABLE_STARVATION * facts.launch.time_limit_s)
    return facts.starvation("time_limit", 0.0, stuck.t, late_s)
