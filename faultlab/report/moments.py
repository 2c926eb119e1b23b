"""Describes the notable moments of a launch. The terminal, the page and the trace all show these.

`instants` covers faults, signals and exits. `call_moments` covers the few calls that help to explain a
failure: waits that did not complete, calls that a finding cites, and the latest file operations.

In a timeline, equal moments of several ranks share one row. If there are still too many rows, the faults and
the evidence of findings are kept first.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from faultlab.checks.analysis.deadlines import has_run_out
from faultlab.findings import Finding
from faultlab.grouping import by_key, first_and_last, grouped
from faultlab.history.model import Call, Firing, History, Launch, Process, Wait
from faultlab.protocol.events import Error, Site
from faultlab.protocol.points import path_of
from faultlab.report.text import gist, one_line
from faultlab.sandbox.paths import is_within
from faultlab.scenario import Fault, Scenario
from faultlab.wording import (
    FILE_VERBS,
    call_name,
    cap_text,
    counted,
    describe_ranks,
    exit_text,
    limit,
    source_text,
    with_keys,
)

Kind = Literal[
    "fault",
    "abort",
    "signal",
    "restart",
    "exit",
    "crash",
    "ended",
    "leak",
    "stuck",
    "wait",
    "call",
    "file",
    "deadline",
]

_WHEN = {"before": "before", "during": "during", "blocked": "while blocked in", "after": "after"}
_HOLD_ENDED_BY = {
    "blocked": "went on, as every other rank was blocked or gone",
    "duration": "went on, as the hold's duration ran out",
    "timeout": "went on, to stay clear of a timeout",
}
_ENDED_AS = {
    "stopped": "ended by faultlab, as a fault had stopped it",
    "stuck": "ended by faultlab",
    "leaked": "ended by faultlab, as it had leaked",
    "over": "ended by faultlab, as the launch was over",
    "stop_after": "ended by faultlab, as the job had come as far as `stop_after` says",
}
_SHOWN = ("read", "rename", "remove")
_MOST_SERIES = 2  # The last few series of each kind in a process are the ones near a failure.
_NOTABLE_SPREAD_S = 0.25  # If the moments of a row lie further apart, the row also gives the last time.
_MOST_OF_A_KIND = 10_000  # No more moments are considered, as a retry loop can fail millions of times.
# When there are too many rows, those with the lowest numbers are kept. Any other kind has 4.
_PRIORITIES = {
    "fault": 0,
    "evidence": 1,
    "stuck": 2,
    "abort": 2,
    "restart": 2,
    "leak": 2,
    "crash": 3,
    "file": 5,
}


@dataclass(frozen=True)
class Moment:
    t: float
    kind: Kind
    process: Process | None  # None if the moment concerns the whole launch
    text: str
    site: Site | None = None
    call: Call | None = None
    fault: int | None = None  # the index of the fault, if the kind is "fault"
    error: Error | None = None

    @property
    def source(self) -> str:
        subject = self.call or self.error
        return source_text(self.site, subject.library if subject else None)


def paired(scenario: Scenario, history: History) -> Iterator[tuple[Scenario, Launch]]:
    """Yield each launch with its scenario. Firings of faults that the scenario no longer has are dropped."""
    for plan, launch in zip(scenario.launches(), history.launches, strict=False):
        firings = [firing for firing in launch.firings if firing.index < len(plan.faults)]
        yield plan, replace(launch, firings=firings)


def origin_s(launch: Launch) -> float:
    """Return the time from which a report counts: that of the first fault, or else the start."""
    return launch.firings[0].t if launch.firings else 0.0


def instants(plan: Scenario, launch: Launch) -> Iterator[Moment]:
    """Yield all moments other than calls and waits, in no particular order."""
    for firing in launch.firings:
        yield from _firing_moments(plan.faults[firing.index], firing)
    for abort in launch.aborts:
        if abort.fault is None:
            text = f"aborted {'a group' if abort.group else 'a work'} through {abort.via}"
            yield Moment(abort.t, "abort", abort.process, text, abort.site)
    for signal in launch.signals:
        yield Moment(signal.t, "signal", signal.target, f"got {signal.signal} from {signal.sender.name}")
    yield from _leak_moments(launch)
    for process in launch.processes:
        if process.attempt > 1:
            yield Moment(process.started, "restart", process, "started")
        yield from _exit_moments(process)
    if launch.stuck and launch.stuck.from_outside:
        yield Moment(launch.stuck.t, "stuck", None, "saw the test being ended")
    elif launch.stuck:
        why = "deadlocked; stopped early, before" if launch.stuck.early else "stopped at"
        text = f"{why} its own time limit of {limit(launch.time_limit_s)}"
        yield Moment(launch.stuck.t, "stuck", None, text)


def _leak_moments(launch: Launch) -> Iterator[Moment]:
    for leaks in grouped(launch.leaks, lambda leak: (leak.owner, None if leak.process else leak.command)):
        first, orphans = leaks[0], describe_ranks(leak.process for leak in leaks if leak.process)
        many = "a process" if len(leaks) == 1 else f"{len(leaks)} processes"
        text = f"left {orphans} running" if orphans else f"left {many} running: {first.command}"
        yield Moment(first.t, "leak", first.owner, text)


def call_moments(launch: Launch, findings: Sequence[Finding]) -> Iterator[Moment]:
    """Yield the waits that did not complete, the calls that findings cite, and some file operations."""
    evidence = dict.fromkeys(call for finding in findings for call in finding.calls)
    mismatched = {call for finding in findings if finding.check == "mismatch" for call in finding.calls}
    shown = {firing.call for firing in launch.firings}
    for wait in launch.waits:
        call = wait.call
        if call in mismatched and wait.ended in ("completed", "pending"):
            continue  # The call gets a separate row, which gives its arguments.
        if call in evidence:
            shown.add(call)
        if call in evidence or (wait.ended != "completed" and not call.parent):
            yield _wait_moment(wait)
    for call in evidence:
        if path_of(call.op) is not None and call not in shown:
            yield Moment(call.t, "file", call.process, _file_text(call), call.site, call)
        elif call in mismatched or call not in shown:
            text = f"called {call_name(call)} {arguments(call) if call in mismatched else ''}"
            yield Moment(call.t, "call", call.process, text.rstrip(), call.site, call)
    for call, text in _file_series(launch, evidence):
        yield Moment(call.t, "file", call.process, text, call.site, call)


def arguments(call: Call) -> str:
    """Describe the arguments that the members of a group must agree on, such as "float32[4, 2] root=0"."""
    detail = call.detail
    shapes = detail.get("shapes", [])
    tensors = detail.get("dtype", "") + "".join(map(str, shapes[:2])) + ("…" if len(shapes) > 2 else "")
    named = (f"{name}={detail[name]}" for name in ("root", "peer", "ranks", "world_size") if name in detail)
    return " ".join([tensors, *named]).strip()


def timeout_note(wait: Wait) -> str:
    if wait.timeout_s is None:
        return ""
    return ": ".join(filter(None, [f"timeout {limit(wait.timeout_s)}", cap_text(wait)]))


def _wait_moment(wait: Wait) -> Moment:
    call = wait.call
    if wait.end is None:
        timeout = timeout_note(wait)
        text = f"blocked in {call_name(call)}" + (f" ({timeout})" if timeout else "")
        return Moment(wait.start, "wait", call.process, text, call.site, call)
    ended = {"raised": f"raised: {gist(wait.error or '')}", "aborted": "was aborted"}.get(wait.ended)
    text = f"{call_name(call)} {ended or 'completed'}"
    if has_run_out(wait) and cap_text(wait):
        text += f" ({timeout_note(wait)})"
    return Moment(wait.end, "wait", call.process, text, call.site, call)


def _firing_moments(fault: Fault, firing: Firing) -> Iterator[Moment]:
    text = action_label(fault) + _point(fault, firing)
    site = firing.call.site if firing.call else None
    for target in firing.targets or [firing.process]:
        is_elsewhere = firing.call and target is not firing.process
        where = f" of {describe_ranks([firing.process])}" if is_elsewhere else ""
        yield Moment(firing.t, "fault", target, f"{text}{where} (injected)", site, firing.call, firing.index)
    for process in firing.killed:
        text = f"got SIGKILL, as the grace of {limit(fault.grace)} ran out"
        yield Moment(firing.until or firing.t, "signal", process, text)
    if firing.ended_by:
        yield Moment(firing.until or firing.t, "signal", firing.process, _HOLD_ENDED_BY[firing.ended_by])
    if firing.damaged:
        yield Moment(firing.t, "signal", firing.process, f"corrupted {firing.damaged}")


def action_label(fault: Fault) -> str:
    text = with_keys(fault.action.label, fault)
    if fault.effect.on_children:
        text = f"child processes {text}"
    return text if fault.duration is None or fault.effect.holds else f"{text} for {limit(fault.duration)}"


def _point(fault: Fault, firing: Firing) -> str:
    if firing.call is None:
        return ""
    if fault.later:
        when = f" {limit(fault.later)} " + ("after" if fault.when == "after" else "after reaching")
    elif fault.bytes is not None and not fault.is_network:
        when = f" {counted(fault.bytes, 'byte')} into"
    elif fault.effect.replaces_call == "skip":
        when = ""
    elif firing.call.op in ("start", "exit"):
        when = " at"
    else:
        when = f" {_WHEN[fault.when]}"
    return f"{when} {call_name(firing.call)}"


def _exit_moments(process: Process) -> Iterator[Moment]:
    end, error, leaving = process.exit, process.error, process.leaving
    if end is None:
        return
    if end.ended_as:
        yield Moment(end.t, "ended", process, _ENDED_AS[end.ended_as])
        return
    text, site, raised = exit_text(end), None, None
    if leaving and leaving.how == "forced" and leaving.via:
        text, site = f"{text} through {leaving.via}", leaving.site
    elif error:
        text, site, raised = f"{text} with {error.type}", error.site, error
    kind: Kind = "crash" if end.code or end.signal else "exit"
    yield Moment(end.t, kind, process, text, site, error=raised)


def _file_text(call: Call, more: int = 0) -> str:
    what = str(path_of(call.op)) + (f" to {call.detail['to']}" if "to" in call.detail else "")
    if call.failure:
        return f"failed to {_file_verb(call)} {what} ({call.failure})"
    verb = (
        "began to write" if _file_verb(call) == "write" and not call.closed else FILE_VERBS[_file_verb(call)]
    )
    return f"{verb} {what}" + (f" and {more} more" if more else "")


def _file_series(launch: Launch, cited: Container[Call | None]) -> Iterator[tuple[Call, str]]:
    """Yield the latest series of file operations, and any series that took away a file needed later.

    A series is a run of operations of one kind from one source line. One call stands for it.
    """
    calls = [call for call in launch.calls if path_of(call.op) is not None and not call.left_out]
    missed = [call for call in calls if call.failure == "ENOENT" and _file_verb(call) != "mkdir"]
    missed = missed[-_MOST_SERIES:]
    shown = (call for call in calls if _is_shown(call) and call not in cited)
    for process_calls in grouped(shown, lambda call: call.process):
        runs = itertools.groupby(process_calls, lambda call: (_file_verb(call), call.site, call.failure))
        series = [list(run) for _, run in runs]
        for alike in grouped(series, lambda run: _file_verb(run[0])):
            for index, run in enumerate(alike):
                cause = next((call for call in run if any(_took_away(call, miss) for miss in missed)), None)
                if cause or index >= len(alike) - _MOST_SERIES:
                    # A tree is removed from its leaves up, so the last call names it.
                    call = cause or run[-1]
                    yield call, _file_text(call, len(run) - 1)


def _file_verb(call: Call) -> str:
    return call.op.partition(":")[0]


def _is_shown(call: Call) -> bool:
    """Hide successful reads outside the working folder, because libraries read many files there."""
    is_foreign = _file_verb(call) == "read" and os.path.isabs(path_of(call.op) or "") and not call.failure
    return _file_verb(call) in _SHOWN and not (is_foreign or is_importlibs(call) or "compiler" in call.detail)


def is_importlibs(call: Call) -> bool:
    """Return whether importlib has made this read, which is shown only if a fault or a finding cites it."""
    return "importlib" in call.detail


def _took_away(call: Call, missed: Call) -> bool:
    is_change = _file_verb(call) != "read" and not call.failure and call.t < missed.t
    return is_change and is_within(path_of(missed.op) or "", path_of(call.op) or "")


@dataclass(frozen=True)
class Row:
    """One line of a timeline. Each of its texts is printable and has no newline."""

    time: str
    who: str
    what: str
    site: str
    kind: str  # the kind of its moments, or "evidence" if a finding points at them
    moments: list[Moment]


def chronicle(
    plan: Scenario, launch: Launch, findings: Sequence[Finding], most: int
) -> tuple[list[Row], int]:
    """Return at most `most` rows in order of time, and the number of rows that were left out."""
    evidence = {call for finding in findings for call in finding.calls}
    moments, dropped = first_and_last(
        chain(instants(plan, launch), call_moments(launch, findings)),
        _MOST_OF_A_KIND,
        lambda moment: (moment.kind, moment.fault, moment.call in evidence),
    )
    moments.sort(key=lambda moment: moment.t)
    groups = _merged(_without_expected_ends(plan, launch, moments), evidence)
    kept = _most_important([kind for kind, _ in groups], most)
    return [_row(*groups[index], origin_s(launch)) for index in kept], len(groups) - len(kept) + dropped


def _without_expected_ends(plan: Scenario, launch: Launch, moments: list[Moment]) -> Iterator[Moment]:
    """Leave out the ends that faultlab itself caused, as the row of the fault or limit implies them."""
    kills = [firing for firing in launch.firings if plan.faults[firing.index].effect.signal == "SIGKILL"]
    killed = {target for firing in kills for target in firing.targets}
    for moment in moments:
        if moment.kind != "ended" and not (moment.kind == "crash" and moment.process in killed):
            yield moment


def _merged(moments: Iterator[Moment], evidence: set[Call]) -> list[tuple[str, list[Moment]]]:
    """Group the moments that share a row, and return each group with the kind of its row."""

    def key(moment: Moment) -> tuple[str, str, str, Hashable]:
        kind = "evidence" if moment.call in evidence and moment.kind != "fault" else moment.kind
        process = moment.process
        return kind, moment.text, moment.source, process and (process.role, process.attempt)

    return [(kind, alike) for (kind, *_), alike in by_key(moments, key).items()]


def _most_important(kinds: list[str], most: int) -> list[int]:
    """Return the indices of the rows to keep. A fault that fires often must not crowd out its effects."""
    faults = [index for index, kind in enumerate(kinds) if kind == "fault"]
    repeats = set(faults[most // 4 : -1])
    ranked = sorted(range(len(kinds)), key=lambda index: (index in repeats, _PRIORITIES.get(kinds[index], 4)))
    return sorted(ranked[:most])


def _row(kind: str, moments: list[Moment], origin: float) -> Row:
    first, last = moments[0], moments[-1]
    who = describe_ranks(moment.process for moment in moments if moment.process) or "faultlab"
    spread = f" (last at {last.t - origin:+.3f})" if last.t - first.t > _NOTABLE_SPREAD_S else ""
    what = one_line(first.text, 140) + spread
    return Row(f"{first.t - origin:+.3f}", one_line(who, 64), what, one_line(first.source), kind, moments)
