"""outcome: a rank did not end as `expect.ranks` says, or else as the faults allow."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, nextafter
from typing import NamedTuple

from faultlab.c10d.errors import is_timeout
from faultlab.checks.analysis import commands, endings, hidden_errors, watchdog
from faultlab.checks.analysis.activity import fault_activity, is_shutting_down
from faultlab.checks.analysis.blame import NOBODY, blame, last_failure, open_waits
from faultlab.checks.analysis.delays import Start, within_start
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.analysis.signature import kind_of
from faultlab.checks.analysis.stale_keys import stale_read
from faultlab.checks.file_blame import file_blame
from faultlab.checks.hints.waits import hint
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Error, Exit, Process, Site, Wait
from faultlab.wording import (
    at,
    call_at,
    describe_ranks,
    error_text,
    exit_text,
    limit,
    measured,
    quoted,
    wait_text,
)

_ABORT_AT_EXIT = (
    "The group was still alive when the interpreter shut down, and its threads can abort the process then. "
    "Call destroy_process_group() first."
)
_TIMER_SLACK_S = 0.05  # faultlab ends a stopped rank as its `within` runs out


class _Wrong(NamedTuple):
    process: Process
    end: Exit
    expected: str  # empty if only the default rule was broken


def check(facts: LaunchFacts) -> Results:
    starvation = _starved_timeout(facts)
    as_written = facts.played_out and not starvation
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
        wrong += [_Wrong(process, end, "") for process, end in hidden_errors.replaced_attempts(facts)]
    for errors in grouped(hidden_errors.on_side_threads(facts), lambda one: (one[2].type, one[2].site)):
        yield _side_thread_finding(facts, errors)
    for alike in grouped(wrong, lambda one: (_kind(one), _site(one.process), one.expected)):
        yield _finding(facts, alike)
    if unseen:
        yield f"the exit status of {describe_ranks(unseen)} could not be observed"
    if starvation:
        yield starvation
        return
    yield from commands.judge(facts)
    if as_written:
        yield from _stated_extras(facts)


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
    fatal = [wait for call in map(watchdog.fatal_call, facts.launch.ranks) if call for wait in call.waits]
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
        if (fatal := watchdog.fatal_call(process)) and fatal.waits:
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
    by_watchdog = watchdog.fatal_call(process) is not None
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
        detail=diagnosis.lines + ([] if failed else commands.last_output(process)),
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
        detail=error.traceback.rstrip().splitlines()[-commands.TRACEBACK_LINES :],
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


def _stated_extras(facts: LaunchFacts) -> Results:
    if facts.expect.ranks:
        yield from _subjects(facts)
        yield from _within(facts)
        yield from _output(facts)
        yield from _files(facts)


def _subjects(facts: LaunchFacts) -> Iterator[str]:
    for selector, asked in facts.expect.ranks.items():
        subjects = [
            process
            for process in facts.ranks
            if selector
            in ("all", process.rank, "victims" if process.rank_identity in facts.victims else "survivors")
        ]
        if not subjects:
            why = (
                f"rank {selector} never appeared"
                if isinstance(selector, int)
                else f"there were no {selector}"
            )
            yield f"expect.ranks.{selector} matched no rank: {why if facts.ranks else 'no rank appeared'}"
        elif endings.states_ending(asked) and all(_never_ended(facts, process) for process in subjects):
            ended = describe_ranks(subjects)
            yield f"expect.ranks.{selector} had no ending to judge: faultlab itself ended {ended}"


def _never_ended(facts: LaunchFacts, process: Process) -> bool:
    ended_as = process.exit.ended_as if process.exit else None
    if ended_as == "stopped" or (ended_as and facts.stopped_indefinitely(process, facts.last_seen(inf))):
        return True
    return {"stuck": "hang", "leaked": "leak"}.get(ended_as or "") in facts.expect.ignore  # or else it fails


def _within(facts: LaunchFacts) -> Results:
    timed = {process: s for process in facts.ranks if (s := facts.asked[process].within) is not None}
    starts = {p: start for p, allowed_s in timed.items() if (start := within_start(facts, p, allowed_s))}
    if timed and not starts:
        yield "`within` had nothing to count from: there was no fault"
        return
    late, cut_short, starved = [], [], []
    for process, allowed_s in timed.items():
        end = facts.gone_at(process)
        late_s = end - starts[process].t - allowed_s
        if process.exit and process.exit.ended_as:
            if late_s < -_TIMER_SLACK_S:
                cut_short.append(process)
                continue
            late_s = max(late_s, allowed_s / 2)  # it never left by itself, so the miss is unknown
        if late_s > 0:
            reason = facts.starvation("`within`", starts[process].t, end, late_s)
            if reason:
                starved.append(reason)
            else:
                late.append(process)
    yield from starved[:1]
    if cut_short:
        yield f"`within` had not run out when faultlab ended {describe_ranks(cut_short)}"
    for alike in grouped(late, timed.__getitem__):
        yield _too_late(facts, alike, starts[max(alike, key=facts.gone_at)], timed[alike[0]])


def _too_late(facts: LaunchFacts, late: list[Process], start: Start, allowed_s: float) -> Finding:
    worst, fault = max(late, key=facts.gone_at), start.fault
    took = measured(facts.gone_at(worst) - fault.t)
    lingered = f"had not left {took}" if worst.exit and worst.exit.ended_as else f"left only {took}"
    hit = fault.targets or [fault.process]
    moment = facts.last_seen(start.t + allowed_s)
    wait = None if facts.stop_at(worst, moment) else next(iter(open_waits(facts, worst, moment)), None)
    diagnosis = blame(facts, [wait.call] if wait else [], moment)
    cause = fault_activity(facts, fault, hit[0]).of(hit, where=False)
    return facts.finding(
        "outcome",
        f"{describe_ranks(late)} {lingered} after {cause} (allowed: {limit(allowed_s)})",
        t=nextafter(moment, -inf),  # before a hang that was declared early, as if faultlab had waited
        processes=late,
        culprits=diagnosis.culprits or late,
        calls=[wait.call] if wait else [],
        op=wait.op if wait else "",
        site=wait.call.site if wait else None,
        kind="within",
        detail=[wait_text(wait), *diagnosis.detail()] if wait else [],
        hint=hint(facts, [wait] if wait else [], diagnosis),
        may_follow=True,
    )


def _lacking(
    facts: LaunchFacts, processes: list[Process], message: str, kind: str, detail: list[str]
) -> Finding:
    return facts.finding(
        "outcome",
        message,
        t=facts.launch.end,
        processes=processes,
        culprits=processes,
        kind=kind,
        detail=detail,
        may_follow=True,
    )


def _output(facts: LaunchFacts) -> Results:
    wanted = {process: regex for process in facts.ranks if (regex := facts.asked[process].output)}
    silent = [p for p, regex in wanted.items() if not p.output.last_match(endings.pattern_for(regex, p))]
    for alike in grouped(silent, wanted.__getitem__):
        regex, first = wanted[alike[0]], alike[0]
        last = [tail.rstrip().rpartition("\n")[2] for tail in first.output.tails()]
        detail = [
            f"{first.name}'s {name} ends: {line}"
            for name, line in zip(("stdout", "stderr"), last, strict=True)
            if line
        ]
        message = f"{describe_ranks(alike)} printed nothing that matches /{regex}/"
        yield _lacking(facts, alike, message, f"output {regex}", detail)


def _files(facts: LaunchFacts) -> Results:
    wanted = [(glob, process) for process in facts.ranks for glob in facts.asked[process].files]
    for alike in grouped(wanted, lambda one: one[0]):
        glob = alike[0][0]
        if lacking := [process for _, process in alike if process.files.get(glob) is False]:
            message = f"no file matches {quoted(glob)}, which {describe_ranks(lacking)} should have left"
            yield _lacking(facts, lacking, message, f"files {glob}", [])
        elif any(glob not in process.files for _, process in alike):
            yield f"the files {quoted(glob)} were not looked for"
