"""Lays a launch out on a time axis, for the page and the trace.

Each process gets a lane. Anything that lasts, such as a wait or a hang, is a span, and spans that overlap go
into separate rows of the lane. Anything instantaneous is a mark. A launch can hold millions of calls, so
`_chosen_calls` keeps only those around the moments of interest, and the layout says what was left out.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from operator import attrgetter, itemgetter
from typing import NamedTuple

from faultlab.checks.analysis.deadlines import overdue, within_start
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import Finding
from faultlab.grouping import first_and_last
from faultlab.history.model import Call, Launch, Link, Process, Wait
from faultlab.history.reader import HISTORY_FILE
from faultlab.report.moments import Moment, action_label, arguments, instants, is_importlibs, timeout_note
from faultlab.report.text import one_line, printable
from faultlab.scenario import Scenario
from faultlab.wording import counted, describe_ranks, limit

_ROLES = ("service", "store", "launcher", "rank")
# These limits keep a page small enough to write quickly and to open in a browser.
MOST_CALLS = 50_000  # calls in one launch
_MOST_OF_A_KIND = 5_000  # marks, or spans other than calls, in all lanes together
_MOST_CENTERS = 20  # faults, aborts, findings or failed calls around which calls are kept
_ASYNC_GAP_S = 0.001  # If a wait begins later than this after its call, the two get separate spans.


@dataclass(frozen=True, eq=False)
class Label:
    """The text of a span. The spans of a loop share one label."""

    kind: str  # how a wait ended, or "call", "fault", "link", "starved", "omitted"
    name: str
    notes: tuple[str, ...] = ()


class Span(NamedTuple):
    start: float
    end: float
    label: Label
    call: Call | None = None


@dataclass
class Lane:
    name: str
    process: Process | None  # None for the lane of the launch as a whole
    start: float
    end: float
    rows: list[list[Span]] = field(default_factory=list)  # each in order of time, without overlaps
    marks: list[Moment] = field(default_factory=list)


@dataclass
class Layout:
    """A launch as the page and the trace draw it."""

    plan: Scenario
    launch: Launch
    findings: Sequence[Finding]
    lanes: list[Lane]  # helpers, then ranks with their attempts together, then the launch's lane if needed
    omitted: str  # what was left out of a large launch, in words; empty if nothing was


def lay_out(plan: Scenario, launch: Launch, findings: Sequence[Finding]) -> Layout:
    by_process: dict[Process | None, Lane] = {
        process: Lane(one_line(process.name), process, process.started, _end(process, launch))
        for process in sorted(launch.processes, key=_order)
    }
    by_process[None] = Lane("faultlab", None, 0.0, launch.end)
    labels, chosen = _Labels(), _chosen_calls(launch, findings)
    cited = {firing.call for firing in launch.firings} | {call for each in findings for call in each.calls}
    spans: dict[Process | None, list[Span]] = {None: []}
    for process in launch.processes:
        spans[process] = [
            span
            for span in _call_spans(process, chosen[process], by_process[process].end, labels)
            if not (span.call and is_importlibs(span.call)) or span.call in cited
        ]
    most = max(10, _MOST_OF_A_KIND // len(by_process))
    starved = ((None, Span(*span, Label("starved", "machine overloaded"))) for span in launch.starved)
    others, omitted_spans = first_and_last(
        chain(_lasting_faults(plan, launch), _link_spans(launch), starved),
        most,
        lambda owned: (owned[0], owned[1].label.name),
    )
    for owner, span in others:
        spans[owner].append(span)
    marks, omitted_marks = first_and_last(
        chain(instants(plan, launch), _deadlines(LaunchFacts(plan, launch))),
        most,
        # A fault that fires once must not be lost among the firings of another.
        lambda moment: (moment.process, moment.kind, moment.fault),
    )
    for moment in sorted(marks, key=attrgetter("t")):
        by_process[moment.process].marks.append(moment)
    for owner, lane in by_process.items():
        lane.rows = _packed(spans[owner])
    lanes = [lane for lane in by_process.values() if lane.process or lane.rows or lane.marks]
    drawn = sum(len(run) for runs in chosen.values() for run in runs)
    omitted = _omitted(drawn, len(launch.calls), omitted_spans + omitted_marks)
    return Layout(plan, launch, findings, lanes, omitted)


def _omitted(drawn: int, calls: int, others: int) -> str:
    sentences = []
    if drawn < calls:
        sentences.append(
            f"{calls - drawn:,} of {calls:,} calls are left out. "
            "Those around the start, the end, faults, failed waits and findings are shown."
        )
    if others:
        sentences.append(
            f"Left out: {counted(others, 'repeated event')}, such as faults and deadlines. "
            "The first and the last of each kind are shown."
        )
    return " ".join([*sentences, f"{HISTORY_FILE} holds everything."]) if sentences else ""


def _order(process: Process) -> tuple[int, ...]:
    return _ROLES.index(process.role), process.launcher or 0, process.rank or 0, process.attempt


def _end(process: Process, launch: Launch) -> float:
    return process.exit.t if process.exit else launch.end


def _packed(spans: list[Span]) -> list[list[Span]]:
    """Put each span into the first row that is free at its start."""
    rows: list[list[Span]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for span in sorted(spans, key=itemgetter(0)):
        while busy and busy[0][0] <= span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        index = heapq.heappop(free) if free else len(rows)
        if index == len(rows):
            rows.append([])
        rows[index].append(span)
        heapq.heappush(busy, (span.end, index))
    return rows


class _Labels:
    """Gives equal calls one label, so that the page holds its text only once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Label] = {}

    def of(self, call: Call, wait: Wait | None) -> Label:
        # Calls of one form share their `detail`, so its identity stands for the form.
        key = id(call.detail), call.left_out, wait and (wait.ended, wait.error, wait.timeout_s, wait.asked_s)
        if key not in self._known:
            notes = tuple(printable(note[:2000]) for note in _notes(call, wait) if note)
            self._known[key] = Label(wait.ended if wait else "call", one_line(call.op), notes)
        return self._known[key]


def _notes(call: Call, wait: Wait | None) -> Iterator[str]:
    yield str(call.site or "")
    yield arguments(call)
    yield ", ".join(call.detail.get("keys", ()))
    if call.group:
        yield f"group {call.group.name} of {call.group.size}"
    if call.left_out:
        yield "left out by a fault"
    if wait:
        yield timeout_note(wait)
        yield wait.error or ""


def _call_spans(process: Process, runs: list[range], end: float, labels: _Labels) -> Iterator[Span]:
    calls = process.calls
    for earlier, later in pairwise(runs):
        label = Label("omitted", f"{counted(later.start - earlier.stop, 'call')} not shown")
        yield Span(calls[earlier.stop].t, calls[later.start].t, label)
    for call in (calls[index] for run in runs for index in run):
        if not call.waits:
            yield Span(call.t, call.done or call.t, labels.of(call, None), call)
        elif call.waits[0].start - call.t > _ASYNC_GAP_S:
            yield Span(call.t, min(call.waits[0].start, call.done or end), labels.of(call, None), call)
        for wait in call.waits:
            yield Span(wait.start, wait.end or max(end, wait.start), labels.of(call, wait), call)


def _lasting_faults(plan: Scenario, launch: Launch) -> Iterator[tuple[Process, Span]]:
    labels = {
        index: Label("fault", action_label(fault), (printable(fault.describe()),))
        for index, fault in enumerate(plan.faults)
        if fault.effect.pauses
    }
    for firing in launch.firings:
        if firing.index not in labels:
            continue
        for target in firing.targets:
            end = firing.until or max(firing.t, _end(target, launch))
            yield target, Span(firing.t, end, labels[firing.index])


def _link_spans(launch: Launch) -> Iterator[tuple[Process, Span]]:
    """Yield one span for all the links of a process that one fault put into the same state."""
    following: dict[Hashable, float] = {}
    seen: Counter[Hashable] = Counter()
    merged: dict[Hashable, list[tuple[Link, float]]] = {}
    for link in reversed(launch.links):
        route = link.source, link.target, link.store
        end = link.t if link.state == "reset" else following.get(route, _end(link.source, launch))
        following[route] = link.t
        if link.state != "open":
            seen[route, link.state, link.fault] += 1
            key = link.source, link.store, link.state, link.fault, seen[route, link.state, link.fault]
            merged.setdefault(key, []).append((link, max(end, link.t)))
    for periods in merged.values():
        first = periods[-1][0]
        to_host = first.store and any(store.hosted for store in first.target.stores)
        whom = "the store" if to_host else describe_ranks(link.target for link, _ in periods)
        label = Label("link", one_line(f"{first.state} → {whom}"))
        yield first.source, Span(first.t, max(end for _, end in periods), label)


def _deadlines(facts: LaunchFacts) -> Iterator[Moment]:
    """Yield the deadlines that passed while something was still waiting. Others would only be noise."""
    launch, expect = facts.launch, facts.expect
    for wait in launch.waits:
        end = facts.end_of(wait)
        if wait.timeout_s is not None and end - wait.start >= wait.timeout_s:
            yield from (
                replace(moment, text=timeout_note(wait))
                for moment in _passed("timeout", wait.process, wait.start, wait.timeout_s, end)
            )
    if (allowed_s := expect.unblocked_within) is not None:
        for wait, since, _ in overdue(facts, allowed_s):
            yield from _passed("unblocked_within", wait.process, since, allowed_s, facts.end_of(wait))
    for abort in launch.aborts:
        end = max(map(facts.end_of, abort.waits), default=0.0)
        yield from _passed("abort_within", abort.process, abort.t, expect.abort_within, end)
    for rank, asked in facts.asked.items():
        if asked.within is not None and (start := within_start(facts, rank, asked.within)):
            yield from _passed("within", rank, start.t, asked.within, facts.gone_at(rank))


def _passed(name: str, process: Process, since: float, allowed_s: float, end: float) -> Iterator[Moment]:
    """Yield a deadline if it passed while the process lived. The checks count on after an early verdict."""
    if since + allowed_s <= min(end, process.exit.t if process.exit else end):
        yield Moment(since + allowed_s, "deadline", process, f"{name} {limit(allowed_s)}")


def _chosen_calls(launch: Launch, findings: Sequence[Finding]) -> dict[Process, list[range]]:
    """Choose the calls to draw, as ranges of indices. A process with few calls keeps all of them."""
    moments = _times_of_interest(launch, findings)
    evidence = {call for finding in findings for call in finding.calls}
    chosen, room = {}, MOST_CALLS
    for done, process in enumerate(sorted(launch.processes, key=lambda process: len(process.calls))):
        share = max(room, 0) // (len(launch.processes) - done)
        if len(process.calls) <= share:
            chosen[process] = [range(len(process.calls))]
        else:
            chosen[process] = _around(process.calls, moments, evidence, share)
        room -= sum(map(len, chosen[process]))
    return chosen


def _times_of_interest(launch: Launch, findings: Sequence[Finding]) -> list[float]:
    by_fault, _ = first_and_last(launch.firings, _MOST_CENTERS, attrgetter("index"))
    others = (
        [finding.t for finding in findings],
        [abort.t for abort in launch.aborts],
        sorted(process.exit.t for process in launch.processes if process.exit),
    )
    return [
        *(t for firing in by_fault for t in (firing.t, firing.until) if t is not None),
        *(t for times in others for t in first_and_last(times, _MOST_CENTERS)[0]),
    ]


def _around(calls: list[Call], moments: list[float], evidence: set[Call], share: int) -> list[range]:
    """Choose the cited calls, and as many as fit around the start, the end, `moments` and failed calls."""
    failed = (i for i, call in enumerate(calls) if any(wait.ended != "completed" for wait in call.waits))
    centers = {0, len(calls), *first_and_last(failed, _MOST_CENTERS)[0]}
    centers |= {bisect_left(calls, t, key=attrgetter("t")) for t in moments}
    cited = [range(index, index + 1) for index, call in enumerate(calls) if call in evidence]

    def within(reach: int) -> list[range]:
        windows = [range(max(0, center - reach), min(len(calls), center + reach)) for center in centers]
        return list(_joined([*windows, *cited]))

    too_far = bisect_left(range(share), True, key=lambda reach: sum(map(len, within(reach))) > share)
    return within(max(1, too_far - 1))


def _joined(runs: list[range]) -> Iterator[range]:
    current, *rest = sorted(runs, key=attrgetter("start"))
    for run in rest:
        if run.start > current.stop:
            yield current
            current = run
        else:
            current = range(current.start, max(current.stop, run.stop))
    yield current
