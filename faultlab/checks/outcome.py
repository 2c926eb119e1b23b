"""The `outcome` check: a rank did not end as `expect.ranks` says, or else as the faults allow.

`analysis.endings` decides whether one ending is acceptable. This module applies those rules to the last
attempt of each rank, and also looks for crashes that no final exit status shows: in a side thread, or in an
attempt that a restart replaced. For each wrong ending it works out whether the rank was at fault itself or
failed because of a peer. `stated_outcome` holds the rest of the check.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from faultlab.c10d.errors import is_timeout
from faultlab.checks import stated_outcome
from faultlab.checks.analysis import endings, nccl
from faultlab.checks.analysis.blame import (
    NOBODY,
    blame,
    fault_activity,
    is_shutting_down,
    last_failure,
    open_waits,
)
from faultlab.checks.analysis.blockers import stale_read
from faultlab.checks.analysis.deadlines import has_run_out
from faultlab.checks.analysis.endings import kind_of
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import file_blame
from faultlab.checks.hints import hint
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Finding, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Process, Wait
from faultlab.protocol.events import Exit, Site
from faultlab.wording import at, call_at, cap_note, describe_ranks, error_text, exit_text

_ABORT_AT_EXIT = (
    "The group was still alive when the interpreter shut down, and its threads can abort the process then. "
    "Call destroy_process_group() first."
)


class _WrongEnding(NamedTuple):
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
        end = endings.chosen_ending(facts, process, end)
        strict = _decided_at(process, end) < facts.harm_s and not starvation
        expected = _unmet_ending(facts, process, end, as_written=as_written, strict=strict)
        if expected is not None:
            wrong.append(_WrongEnding(process, end, expected))
        elif _is_unseen(facts, process, end):
            unseen.append(process)
    if not starvation:
        wrong += _crashed_attempts(facts)
    yield from _side_thread_crashes(facts)
    for alike in grouped(wrong, lambda ending: (_kind(ending), _site(ending.process), ending.expected)):
        yield _finding(facts, alike)
    if unseen:
        yield Untested("not-observed", f"the exit status of {describe_ranks(unseen)} could not be observed")
    if starvation:
        yield starvation
        return
    yield from stated_outcome.judge_commands(facts)
    if as_written:
        yield from stated_outcome.judge_ranks(facts)


def _decided_at(process: Process, end: Exit) -> float:
    """Return when a rank's ending was decided. A signal can still end a rank during a clean shutdown."""
    if process.exiting and process.exiting.code == end.code:
        return process.exiting.t
    leaving = process.leaving
    is_overtaken = end.signal and not process.error and leaving and leaving.how == "ordinary"
    return leaving.t if leaving and not is_overtaken else end.t


def _unmet_ending(
    facts: LaunchFacts, process: Process, end: Exit, *, as_written: bool, strict: bool
) -> str | None:
    """Return None if an ending is acceptable, and otherwise what was expected ("" for the default rule)."""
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


def _starved_timeout(facts: LaunchFacts) -> Untested | None:
    """Excuse the launch if its first failure was a timeout that CPU starvation explains."""
    if not facts.launch.starved:
        return None
    failed = [wait for wait in facts.launch.waits if wait.ended == "raised" and wait.process.role == "rank"]
    fatal = [wait for call in map(nccl.watchdog_call, facts.launch.ranks) if call for wait in call.waits]
    wait = min(failed + fatal, key=facts.end_of, default=None)
    if wait is None or facts.end_of(wait) >= facts.harm_s:
        return None
    if not (wait in fatal or is_timeout(wait.error or "")) or stale_read(facts, wait):
        return None
    end = facts.end_of(wait)
    arrivals = [other.t for other in facts.order.counterparts(wait.call)]
    # If the late peer never arrived, it is unknown by how much it was late.
    known = arrivals and len(arrivals) == len(facts.order.peers(wait.call)) and max(arrivals) > end
    late_s = max(arrivals) - end if known else (end - wait.start) / 2
    return facts.starvation(f"the timeout of {call_at(wait.call)}", wait.start, end, late_s)


def _site(process: Process) -> Site | None:
    if process.error:
        return process.error.site
    return process.leaving.site if process.leaving else None


def _kind(wrong: _WrongEnding) -> str:
    """Return an ending's part in the signature, without any signal by which a launcher may hasten it."""
    error, end = wrong.process.error, wrong.end
    crashed = end.signal and end.signal not in ("SIGTERM", "SIGINT", "SIGKILL")
    if error is None:
        return exit_text(end)
    return f"{kind_of(error)}, {end.signal}" if crashed else kind_of(error)


def _code(wrong: _WrongEnding) -> str:
    if wrong.expected:
        return "unexpected-ending"
    if wrong.process.error:
        return "uncaught-exception"
    return "fatal-signal" if wrong.end.signal else "exit-status"


def _last_wait(facts: LaunchFacts, process: Process, end: Exit) -> Wait | None:
    """Return the wait that a rank died in, or whose failure it died of."""
    if process.error is None:
        fatal = nccl.watchdog_call(process)
        if fatal and fatal.waits:
            return fatal.waits[-1]
        return next(iter(open_waits(facts, process, end.t)), None) or last_failure(facts, process)
    from_torch = any(link.origin == "communication" for link in endings.chain(process.error))
    return last_failure(facts, process) if from_torch else None


def _failure_time(facts: LaunchFacts, wrong: _WrongEnding) -> float:
    process = wrong.process
    wait = _last_wait(facts, process, wrong.end)
    return facts.end_of(wait) if wait else (process.exiting or process.leaving or wrong.end).t


def _finding(facts: LaunchFacts, alike: list[_WrongEnding]) -> Finding:
    """Build one finding for ranks that ended alike. The rank that failed first decides who is blamed."""
    first = min(alike, key=lambda wrong: _failure_time(facts, wrong))
    process, end, t = first.process, first.end, _failure_time(facts, first)
    processes = [wrong.process for wrong in alike]
    wait = _last_wait(facts, process, end)
    is_overtaken = end is not process.exit
    is_victim = facts.is_victim(process, _decided_at(process, end) if process.exiting else inf)
    by_launcher = endings.ended_by_launcher(facts, process) and not (is_victim or is_overtaken)
    by_watchdog = nccl.watchdog_call(process) is not None
    wait_failed = wait is not None and (wait.end is not None or by_watchdog)

    effect = f"{describe_ranks(processes)} {_describe_ending(process, end, wait)}"
    if printed := printed_error(process):
        effect += f" after printing {error_text(printed)}{at(printed.site)}"
    if by_launcher:
        effect += ", ended by the launcher"
    if nccl.ended_by_monitor(process):
        effect += ", ended by NCCL's heartbeat monitor after a timeout"
    elif by_watchdog:
        effect += ", ended by NCCL's watchdog"
    if wait and (by_watchdog or has_run_out(wait)):
        effect += cap_note(wait)
    if process not in facts.asked:
        effect += ", and was restarted"
    if first.expected:
        effect += f" (expected: {first.expected})"

    last_waits = (_last_wait(facts, wrong.process, wrong.end) for wrong in alike)
    calls = [last.call for last in last_waits if last]
    diagnosis, cause, known_hint, flawed = NOBODY, "", None, None
    culprits = [] if wait_failed or by_launcher else processes
    if wait and wait_failed:
        if stale_read(facts, wait):
            # A rank that connects to a stale address is not waiting for the peer that has yet to publish one.
            cause = "the store held a stale address"
        else:
            diagnosis = blame(facts, [wait.call], t)
            cause, culprits = diagnosis.cause(), diagnosis.culprits
    elif is_victim:
        cause = fault_activity(facts, facts.hits(process)[-1], process).of([process])
    elif not by_launcher and (blamed := file_blame(facts, processes)):
        cause, culprits, calls, known_hint = blamed.cause, [blamed.culprit], blamed.calls, blamed.hint
        flawed = blamed.flaw.call

    error = process.error
    at_exit = end.signal == "SIGABRT" and not by_watchdog and is_shutting_down(process, end.t)
    if at_exit and process.leaving and process.leaving.alive:
        known_hint = _ABORT_AT_EXIT
    return facts.finding(
        "outcome",
        f"{cause}; {effect}" if cause else effect,
        t=t,
        processes=processes,
        culprits=culprits,
        calls=calls + diagnosis.calls,
        op=wait.op if wait else "",
        site=_site(process) or (wait.call.site if wait else None),
        kind=_kind(first),
        code=_code(first),
        title=f"{describe_ranks(processes)} raised {error.type}" if error and not first.expected else "",
        blame=(flawed.site, flawed.library) if flawed else (None, None),
        detail=diagnosis.lines if wait_failed else stated_outcome.last_output(process),
        hint=known_hint or hint(facts, [wait] if wait else [], diagnosis),
        may_follow=bool(wait or by_launcher or endings.is_clean(process, end)),
    )


def _side_thread_crashes(facts: LaunchFacts) -> Results:
    crashes = [(t, error, p) for p in facts.launch.ranks for t, error in p.thread_errors.values()]
    mistakes = [crash for crash in crashes if endings.is_programming_error(crash[1])]
    for alike in grouped(mistakes, lambda crash: (crash[1].type, crash[1].site)):
        t, error, _ = min(alike, key=lambda crash: crash[0])
        processes = [process for _, _, process in alike]
        where = at(error.site, error.library)
        yield facts.finding(
            "outcome",
            f"a thread of {describe_ranks(processes)} raised {error_text(error)}{where}",
            t=t,
            processes=processes,
            culprits=processes,
            site=error.site,
            kind=kind_of(error),
            code="thread-exception",
            blame=(error.site, error.library),
            detail=error.traceback.rstrip().splitlines()[-stated_outcome.TRACEBACK_LINES :],
        )


def _describe_ending(process: Process, end: Exit, wait: Wait | None) -> str:
    if process.error:
        then = f" and then {exit_text(end)}" if end.signal or end.code not in (1, None) else ""
        return f"raised {error_text(process.error)}{at(process.error.site, process.error.library)}{then}"
    if wait:
        return f"{exit_text(end)} {'in' if wait.end is None else 'after the failure of'} {call_at(wait.call)}"
    return exit_text(end) + at(_site(process))


def _crashed_attempts(facts: LaunchFacts) -> list[_WrongEnding]:
    """Return the unexplained crashes among the attempts that a restart replaced."""
    last = set(facts.ranks)
    replaced = [(p, p.exit) for p in facts.launch.ranks if p not in last and p.exit and not p.exit.ended_as]
    chosen = [(p, endings.chosen_ending(facts, p, end)) for p, end in replaced]
    return [_WrongEnding(p, end, "") for p, end in chosen if not _is_explained(facts, p, end)]


def _is_explained(facts: LaunchFacts, process: Process, end: Exit) -> bool:
    asked = facts.expect.for_rank(process.rank or 0, victim=facts.is_victim(process))
    if endings.states_ending(asked) and endings.unmet(facts, asked, process, end) is None:
        return True
    if process.error and endings.is_programming_error(process.error):
        return False
    if endings.is_clean(process, end) or (end is process.exit and endings.ended_by_launcher(facts, process)):
        return True
    left = (process.exiting or process.leaving or end).t
    harms = [f.t for f in facts.launch.firings if not facts.fault(f).is_harmless]
    if any(process.started <= t <= left for t in harms):
        return True
    # A launcher also restarts a healthy job, as when a node joins, and some ranks then lose their peers.
    stopping = any(s.t <= left and s.sender.role == "launcher" for s in facts.launch.signals)
    return (facts.harm_s <= left or stopping) and endings.is_tolerated(facts, process, end)
