"""outcome: a rank did not end as `expect.ranks` says, or else as the faults allow.

Crashes that no final exit status shows: on a side thread, or in an attempt that a restart replaced.
"""

from __future__ import annotations

from typing import NamedTuple

from faultlab.c10d.errors import is_timeout
from faultlab.checks import stated_outcome
from faultlab.checks.analysis import endings
from faultlab.checks.analysis.blame import (
    NOBODY,
    blame,
    fault_activity,
    is_shutting_down,
    last_failure,
    open_waits,
)
from faultlab.checks.analysis.blockers import stale_read
from faultlab.checks.analysis.endings import kind_of
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import file_blame
from faultlab.checks.hints import hint
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Error, Exit, Process, Site, Wait
from faultlab.wording import (
    at,
    call_at,
    describe_ranks,
    error_text,
    exit_text,
)

_ABORT_AT_EXIT = (
    "The group was still alive when the interpreter shut down, and its threads can abort the process then. "
    "Call destroy_process_group() first."
)


class _Wrong(NamedTuple):
    process: Process
    end: Exit
    expected: str  # empty if only the default rule was broken


def check(facts: LaunchFacts) -> Results:
    starvation = _starved_timeout(facts)
    as_written = facts.ran_as_written and not starvation
    wrong, unseen = [], []
    for process in facts.ranks:
        end = process.exit
        if end is None or end.ended_as:
            unexplained = end is None or (end.ended_as == "over" and not facts.stopped_indefinitely(process))
            if unexplained and facts.launch.finished:
                unseen.append(process)
            continue
        unharmed = _decided_at(process, end) < facts.harm_s
        expected = _unmet_ending(
            facts, process, end, as_written=as_written, strict=unharmed and not starvation
        )
        if expected is not None:
            wrong.append(_Wrong(process, end, expected))
        elif _is_unseen(facts, process, end):
            unseen.append(process)
    if not starvation:
        wrong += [_Wrong(process, end, "") for process, end in replaced_attempts(facts)]
    for errors in grouped(on_side_threads(facts), lambda one: (one[2].type, one[2].site)):
        yield _side_thread_finding(facts, errors)
    for alike in grouped(wrong, lambda one: (_kind(one), _site(one.process), one.expected)):
        yield _finding(facts, alike)
    if unseen:
        yield f"the exit status of {describe_ranks(unseen)} could not be observed"
    if starvation:
        yield starvation
        return
    yield from stated_outcome.judge(facts)
    if as_written:
        yield from stated_outcome.judge_ranks(facts)


def _decided_at(process: Process, end: Exit) -> float:
    """A rank that leaves without an error can still be ended by a signal while its interpreter shuts down."""
    leaving = process.leaving
    is_overtaken = end.signal and not process.error and leaving and leaving.how == "ordinary"
    return leaving.t if leaving and not is_overtaken else end.t


def _unmet_ending(
    facts: LaunchFacts, process: Process, end: Exit, *, as_written: bool, strict: bool
) -> str | None:
    """None if the ending is acceptable; or else what was stated instead, which may be nothing."""
    asked = facts.asked[process]
    if endings.states_ending(asked):
        expected = endings.unmet(facts, asked, process, end)
        if as_written or expected is None:
            return expected
    fine = endings.is_clean(process, end) if strict else endings.is_tolerated(facts, process, end)
    return None if fine else ""


def _is_unseen(facts: LaunchFacts, process: Process, end: Exit) -> bool:
    if end.code is not None or end.signal:
        return False
    signalled = any(signal.target is process for signal in facts.launch.signals)
    return bool(facts.asked[process].exit) or not (process.leaving or signalled or facts.is_victim(process))


def _starved_timeout(facts: LaunchFacts) -> str | None:
    """A reason for `invalid`, if the first failure was a timeout that CPU starvation explains."""
    if not facts.launch.starved:
        return None
    failed = [wait for wait in facts.launch.waits if wait.ended == "raised" and wait.process.role == "rank"]
    fatal = [wait for call in map(endings.watchdog_call, facts.launch.ranks) if call for wait in call.waits]
    wait = min(failed + fatal, key=facts.end_of, default=None)
    if wait is None or facts.end_of(wait) >= facts.harm_s:
        return None
    if not (wait in fatal or is_timeout(wait.error or "")) or stale_read(facts, wait):
        return None
    end = facts.end_of(wait)
    halves = [facts.order.counterpart(wait.call, peer) for peer in facts.order.peers(wait.call)]
    arrivals = [half.t for half in halves if half]
    # Where the late peer never came, there is no telling by how much it was late.
    known = halves and len(arrivals) == len(halves) and max(arrivals) > end
    late_s = max(arrivals) - end if known else (end - wait.start) / 2
    return facts.starvation(f"the timeout of {call_at(wait.call)}", wait.start, end, late_s)


def _site(process: Process) -> Site | None:
    if process.error:
        return process.error.site
    return process.leaving.site if process.leaving else None


def _kind(wrong: _Wrong) -> str:
    """A launcher may or may not get to a rank that is already on its way out."""
    error, end = wrong.process.error, wrong.end
    crashed = end.signal and end.signal not in ("SIGTERM", "SIGINT", "SIGKILL")
    if error is None:
        return exit_text(end)
    return f"{kind_of(error)}, {end.signal}" if crashed else kind_of(error)


def _last_wait(facts: LaunchFacts, process: Process, end: Exit) -> Wait | None:
    """The wait that a rank died in or of."""
    if process.error is None:
        if (fatal := endings.watchdog_call(process)) and fatal.waits:
            return fatal.waits[-1]
        return next(iter(open_waits(facts, process, end.t)), None) or last_failure(facts, process)
    from_torch = any(link.origin == "communication" for link in endings.chain(process.error))
    return last_failure(facts, process) if from_torch else None


def _began(facts: LaunchFacts, wrong: _Wrong) -> float:
    process = wrong.process
    wait = _last_wait(facts, process, wrong.end)
    return facts.end_of(wait) if wait else process.leaving.t if process.leaving else wrong.end.t


def _finding(facts: LaunchFacts, alike: list[_Wrong]) -> Finding:
    first = min(alike, key=lambda wrong: _began(facts, wrong))
    process, end, t = first.process, first.end, _began(facts, first)
    processes = [wrong.process for wrong in alike]
    wait = _last_wait(facts, process, end)
    waits = [wait] if wait else []
    by_launcher = endings.ended_by_launcher(facts, process) and not facts.is_victim(process)
    by_watchdog = endings.watchdog_call(process) is not None
    failed = wait is not None and (wait.end is not None or by_watchdog)
    # A rank that connects to a stale address is not waiting for the peer that has yet to publish its own.
    stale = wait is not None and failed and stale_read(facts, wait) is not None
    diagnosis = blame(facts, [wait.call for wait in waits], t) if failed and not stale else NOBODY
    is_own_fault = not (failed or by_launcher)
    calls = [one.call for wrong in alike if (one := _last_wait(facts, wrong.process, wrong.end))]
    effect = f"{describe_ranks(processes)} {_ending(process, end, wait)}"
    if by_launcher:
        effect += ", ended by the launcher"
    if by_watchdog:
        effect += ", ended by NCCL's watchdog"
    if process not in facts.asked:
        effect += ", and was restarted"
    hits = facts.hits(process) if is_own_fault and facts.is_victim(process) else []
    cause = fault_activity(facts, hits[-1], process).of([process]) if hits else diagnosis.cause()
    cause = "the store held a stale address" if stale else cause
    culprits = processes if is_own_fault else diagnosis.culprits
    if blamed := file_blame(facts, processes) if is_own_fault and not hits else None:
        cause, culprits, calls = blamed.cause, [blamed.culprit], blamed.calls
    at_exit = end.signal == "SIGABRT" and not by_watchdog and is_shutting_down(process, end.t)
    return facts.finding(
        "outcome",
        "; ".join(filter(None, [cause, effect])) + _instead(first),
        t=t,
        processes=processes,
        culprits=culprits,
        calls=calls + diagnosis.calls,
        op=wait.op if wait else "",
        site=_site(process) or (wait.call.site if wait else None),
        kind=_kind(first),
        detail=diagnosis.lines + ([] if failed else stated_outcome.last_output(process)),
        hint=_ABORT_AT_EXIT
        if at_exit and process.leaving and process.leaving.alive
        else blamed.hint
        if blamed
        else hint(facts, waits, diagnosis),
        may_follow=bool(wait or by_launcher or endings.is_clean(process, end)),
    )


def _side_thread_finding(facts: LaunchFacts, errors: list[tuple[Process, float, Error]]) -> Finding:
    processes = [process for process, _, _ in errors]
    _, t, error = min(errors, key=lambda one: one[1])
    return facts.finding(
        "outcome",
        f"a thread of {describe_ranks(processes)} raised {error_text(error)}{at(error.site, error.library)}",
        t=t,
        processes=processes,
        culprits=processes,
        site=error.site,
        kind=kind_of(error),
        detail=error.traceback.rstrip().splitlines()[-stated_outcome.TRACEBACK_LINES :],
    )


def _ending(process: Process, end: Exit, wait: Wait | None) -> str:
    if process.error is None:
        place = (
            f" {'in' if wait.end is None else 'after the failure of'} {call_at(wait.call)}" if wait else ""
        )
        return exit_text(end) + (place or at(_site(process)))
    then = f" and then {exit_text(end)}" if end.signal or end.code not in (1, None) else ""
    return f"raised {error_text(process.error)}{at(process.error.site, process.error.library)}{then}"


def _instead(wrong: _Wrong) -> str:
    return f" (expected: {wrong.expected})" if wrong.expected else ""


def on_side_threads(facts: LaunchFacts) -> list[tuple[Process, float, Error]]:
    return [
        (process, t, error)
        for process in facts.launch.ranks
        for t, error in process.thread_errors.values()
        if endings.is_programming_error(error)
    ]


def replaced_attempts(facts: LaunchFacts) -> list[tuple[Process, Exit]]:
    last = set(facts.ranks)
    replaced = [(p, p.exit) for p in facts.launch.ranks if p not in last and p.exit and not p.exit.ended_as]
    return [(process, end) for process, end in replaced if not _is_explained(facts, process, end)]


def _is_explained(facts: LaunchFacts, process: Process, end: Exit) -> bool:
    asked = facts.expect.for_rank(process.rank or 0, victim=facts.is_victim(process))
    if endings.states_ending(asked) and endings.unmet(facts, asked, process, end) is None:
        return True
    if process.error and endings.is_programming_error(process.error):
        return False
    if endings.is_clean(process, end) or endings.ended_by_launcher(facts, process):
        return True
    left = (process.leaving or end).t
    harms = [f.t for f in facts.launch.firings if not facts.fault(f).is_benign]
    if any(process.started <= t <= left for t in harms):
        return True
    # A launcher also restarts a healthy job, as when a node joins, and some ranks then lose their peers.
    stopping = any(s.t <= left and s.sender.role == "launcher" for s in facts.launch.signals)
    return (facts.harm_s <= left or stopping) and endings.is_tolerated(facts, process, end)
