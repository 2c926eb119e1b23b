"""Orders the calls of a launch by happens-before: one call precedes another in every run, not just this one.

Each thread has a vector clock, which says up to what time the thread knows of each other thread's calls. It
changes only when the thread learns something: from a collective, a recv, a key of a store, the start or the
end of a process, or a file for which it has polled.

The order only decides which pause is tried first, and how a failure is explained. So where the history does
not say whether one thread waited for another, as with `join`, this assumes that it did.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from faultlab.checks.analysis.order import Order, failed_wait
from faultlab.grouping import by_key, grouped
from faultlab.history.model import Call, Launch, Member, Process
from faultlab.protocol.existing_tests import BACKEND_CALLS, LOOK_UP
from faultlab.protocol.points import BUILD_GROUP, OPERATIONS, path_of

Thread = tuple[Process, int]
Clock = dict[Thread, float]

# In these operations, data goes only from the root, or only to it. A barrier would order more.
_FROM_ROOT, _TO_ROOT = ("broadcast", "scatter"), ("reduce", "gather")
_WAITING_FOR_KEYS = ("get", "multi_get", "wait", "barrier", "queue_pop")


class _Edge(NamedTuple):
    """From `t` on, `thread` knows of all that `source` had done by `source_t`."""

    t: float
    thread: Thread
    source_t: float
    source: Thread


class HappensBefore:
    def __init__(self, launch: Launch) -> None:
        self._times: dict[Thread, list[float]] = defaultdict(list)
        self._clocks: dict[Thread, list[Clock]] = defaultdict(list)
        sources = (_operations, _groups, _backend_calls, _keys, _polls, _processes)
        edges = (edge for source in sources for edge in source(launch) if edge.source_t <= edge.t)
        for edge in sorted(edges, key=attrgetter("t")):
            clock = dict(self._clock(edge.thread, edge.t))
            for thread, t in (*self._clock(edge.source, edge.source_t).items(), (edge.source, edge.source_t)):
                clock[thread] = max(t, clock.get(thread, t))
            self._times[edge.thread].append(edge.t)
            self._clocks[edge.thread].append(clock)

    def orders(self, first: Call, second: Call) -> bool:
        """Return whether `first` is sure to be over when `second` begins. A write lasts until its close."""
        if thread_of(first) == thread_of(second):
            return first.t <= second.t
        end = first.closed.t if first.closed else first.done or first.t
        return self._clock(thread_of(second), second.t).get(thread_of(first), -1.0) >= end

    def _clock(self, thread: Thread, t: float) -> Clock:
        index = bisect_right(self._times[thread], t)
        return self._clocks[thread][index - 1] if index else {}


def thread_of(call: Call) -> Thread:
    return call.process, call.thread


def waits_for_keys(call: Call) -> bool:
    return call.op.startswith("store.") and call.detail.get("method") in _WAITING_FOR_KEYS


def keys_of(call: Call) -> list[str]:
    """Return the keys of a store call, each with the address of its store."""
    return [f"{call.detail.get('store')} {key}" for key in call.detail.get("keys", ())]


def _at_end_of(call: Call, sources: list[Call]) -> Iterator[_Edge]:
    """Yield the edges to the thread that has waited for a call, from the calls that it has waited for."""
    if call.done and not failed_wait(call):
        thread = (call.process, call.waits[-1].thread) if call.waits else thread_of(call)
        for source in sources:
            yield _Edge(call.done, thread, source.t, thread_of(source))


def _operations(launch: Launch) -> Iterator[_Edge]:
    order = Order(launch)
    for call in launch.calls:
        if call.op not in OPERATIONS or call.op == "send":
            continue
        root, sources = call.detail.get("root"), order.counterparts(call)
        if call.op in _FROM_ROOT:
            sources = [source for source in sources if order.index(source) == root]
        if call.op not in _TO_ROOT or order.index(call) == root:
            yield from _at_end_of(call, sources)


def _groups(launch: Launch) -> Iterator[_Edge]:
    """Yield the edges of each group's rendezvous."""
    built = by_key((call for call in launch.calls if call.op == BUILD_GROUP), attrgetter("process"))

    def creation(member: Member) -> Call | None:
        return member.call or next((c for c in reversed(built[member.process]) if c.t <= member.t), None)

    for group in launch.groups:
        calls = list(filter(None, map(creation, group.members.values())))
        for call in calls:
            yield from _at_end_of(call, calls)


def _backend_calls(launch: Launch) -> Iterator[_Edge]:
    """Match the collectives of backends that were built by hand by their numbers.

    Their waits are not recorded, so each counts as over by the time of its thread's next call.
    """
    one_way = (*_FROM_ROOT, *_TO_ROOT, "send", "recv")
    points = {op for op in BACKEND_CALLS if op.rpartition(".")[2] not in one_way}
    joint = by_key((call for call in launch.calls if call.op in points), attrgetter("op", "nth"))
    for calls in grouped(launch.calls, thread_of) if joint else ():
        for call, following in itertools.pairwise(calls):
            for source in joint.get((call.op, call.nth), ()):
                yield _Edge(following.t, thread_of(call), source.t, thread_of(source))


def _keys(launch: Launch) -> Iterator[_Edge]:
    """A call that blocks until a key exists follows the key's first change. An `add` follows the last one."""
    changes: dict[str, list[Call]] = defaultdict(list)
    for call in launch.calls:
        for key in keys_of(call) if call.op in ("store.set", "store.add") else ():
            if call.op == "store.add":
                yield from _at_end_of(call, changes[key][-1:])
            changes[key].append(call)
    for call in filter(waits_for_keys, launch.calls):
        yield from _at_end_of(call, [first for key in keys_of(call) for first in changes[key][:1]])


def _polls(launch: Launch) -> Iterator[_Edge]:
    """A line that has looked for a path until another thread made it has waited for that thread."""
    made = by_key(
        (call for call in launch.calls if path_of(call.op) and not call.op.startswith("read:")),
        lambda call: call.detail.get("to") or path_of(call.op),
    )
    look_ups = (call for call in launch.calls if call.op == LOOK_UP)
    for polls in grouped(look_ups, lambda call: (thread_of(call), call.site, call.detail["path"])):
        first, last = polls[0], polls[-1]
        for change in made[first.detail["path"]]:
            if first.t < change.t < last.t:
                yield _Edge(last.t, thread_of(last), change.t, thread_of(change))


def _main_thread(process: Process) -> Thread:
    """Return the thread that has made the process's first call, which is its start."""
    return thread_of(process.calls[0]) if process.calls else (process, process.pid)


def _processes(launch: Launch) -> Iterator[_Edge]:
    """Yield the edges from a parent to its child's start, and back from its end. Threads start likewise."""
    by_id = {process.id: process for process in launch.processes}
    for process in launch.processes:
        main = _main_thread(process)
        threads = by_key(process.calls, thread_of)
        for thread, calls in threads.items():
            if thread != main:  # A call that a pause has kept back has the time at which the pause ended.
                pauses = (firing.t for firing in launch.firings if (firing.process, firing.thread) == thread)
                started = min([calls[0].t, *pauses])
                yield _Edge(started, thread, started, main)
        if parent := by_id.get(-1 if process.parent is None else process.parent):
            yield _Edge(process.started, main, process.started, _main_thread(parent))
            if process.exit and parent.role != "rank":  # A rank has more to do than to wait for its child.
                yield from (
                    _Edge(process.exit.t, _main_thread(parent), process.exit.t, each) for each in threads
                )
