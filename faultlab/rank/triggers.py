"""Fires faults from another thread, while the thread that reached the point is inside a call.

Counts arrivals at points, and fires the faults that are due.
"""

from __future__ import annotations

import functools
import itertools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from faultlab.observe.observer import ObservedCall
from faultlab.protocol import events, points
from faultlab.protocol.plan import ARMED_FILE, INTERRUPT_SIGNAL, FaultPlan
from faultlab.rank.actions import ACTIONS, ActionContext
from faultlab.rank.liveness import snapshot
from faultlab.rank.recording import code_coverage
from faultlab.system import linux
from faultlab.system.linux import start_aside

if TYPE_CHECKING:
    from faultlab.rank.triggers import Triggers

# A thread that waits for the GIL wakes every 5 ms, and FileStore looks at its file every 10.
_ASLEEP_S = 0.007
_STREAM_BLOCKED_S = 0.05  # a stream's state cannot be seen, and a thread that waits for one spins


class Watcher:
    """With a `thread`, it fires only once that thread is seen asleep in the call."""

    def __init__(
        self, triggers: Triggers, call: ObservedCall, faults: list[FaultPlan], thread: int | None
    ) -> None:
        self.left: list[FaultPlan] = []  # due, but only the call's own thread can carry them out
        self._over, self._finished = threading.Event(), threading.Event()
        start_aside(lambda: self._run(triggers, call, faults, thread))

    @property
    def has_fired_all(self) -> bool:
        return self._finished.is_set() and not self.left

    def stop(self) -> None:
        """The call does not return to the program until what has begun to fire is through."""
        self._over.set()
        self._finished.wait()

    def _run(
        self, triggers: Triggers, call: ObservedCall, faults: list[FaultPlan], thread: int | None
    ) -> None:
        try:
            if thread is not None and not self._sees_blocked(call, thread):
                return
            for fault in faults:
                if self.left or (fault.effect.needs_its_thread and not fault.deferred):
                    self.left.append(fault)
                    continue
                if fault.effect.aborts:  # it may need a lock that the waiter holds until it returns
                    self._finished.set()
                triggers.trigger(fault, call)
        finally:
            self._finished.set()

    def _sees_blocked(self, call: ObservedCall, thread: int) -> bool:
        return not self._over.wait(_STREAM_BLOCKED_S) if call.progress else self._sees_asleep(thread)

    def _sees_asleep(self, thread: int) -> bool:
        """Nothing signals that a thread has gone to sleep, so its state is polled."""
        before = _sleep_of(thread)
        while not self._over.wait(_ASLEEP_S):
            before, earlier = _sleep_of(thread), before
            if before is not None and before == earlier:
                return not self._over.is_set()
        return False


def _sleep_of(thread: int) -> bytes | None:
    """Names the sleep that a thread is in, by its count of context switches. None if it is awake."""
    status = linux.read(f"/proc/self/task/{thread}/status")
    return status[status.find(b"voluntary_ctxt_switches") :] if b"State:\tS" in status else None


if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder

T = TypeVar("T")

_ABORT_S = 1.0


class _Counter:
    """The arrivals that one fault has matched since it was armed."""

    def __init__(self, fault: FaultPlan, folder: str) -> None:
        self.fault = fault
        self._awaited = (
            None if fault.follows is None else os.path.join(folder, ARMED_FILE.format(fault.index))
        )
        self._count = itertools.count(1)

    def is_due(self, call: ObservedCall, keys: Sequence[str]) -> bool:
        fault = self.fault
        if fault.key is not None and not points.key_matches(fault.key, list(keys)):
            return False
        if fault.group is not None and not (call.group and sorted(call.group.ranks) == sorted(fault.group)):
            return False
        if self._awaited and not os.access(self._awaited, os.F_OK):
            return False
        self._awaited = None
        beyond = next(self._count) - fault.nth
        return beyond >= 0 and (fault.times is None or beyond < fault.times)


class Triggers:
    """The faults of one process. The harness has the last word on each, as it knows of restarts."""

    def __init__(self, recorder: Recorder, faults: list[FaultPlan]) -> None:
        self._recorder = recorder
        self._faults: dict[int, FaultPlan] = {}
        self._deferred_calls: dict[int, ObservedCall] = {}
        self._interruptions: deque[ActionContext] = deque()
        self.acting: dict[int, FaultPlan] = {}  # thread -> the fault whose action it is in
        self._acted = threading.Condition()
        self.arm(faults)

    def arm(self, faults: list[FaultPlan]) -> None:
        self._faults = {fault.index: fault for fault in faults}
        counters = [_Counter(fault, self._recorder.plan.folder) for fault in faults if fault.at]
        self.counters_at = functools.lru_cache(1024)(
            lambda op, to=None: [one for one in counters if points.covers(one.fault.at or "", op, to)]
        )
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and any(fault.deferred and fault.effect.needs_its_thread for fault in faults):
            signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)

    def arrive(self, call: ObservedCall, counters: list[_Counter], keys: Sequence[str]) -> None:
        call.faults = [counter.fault for counter in counters if counter.is_due(call, keys)]
        if any(fault.when == "before" and not _counts_bytes(fault) for fault in call.faults):
            self._recorder.emit(events.LeftOut, call=call.n)  # true until this thread gets past the faults
            self.fire_due(call, "before")
            if not call.instead:
                self._recorder.emit(events.Issued, call=call.n)

    def take(self, call: ObservedCall, wanted: Callable[[FaultPlan], bool]) -> list[FaultPlan]:
        taken = [fault for fault in call.faults if wanted(fault)]
        call.faults = [fault for fault in call.faults if not wanted(fault)]
        return taken

    def take_counting_bytes(self, call: ObservedCall) -> list[FaultPlan]:
        return self.take(call, _counts_bytes)

    def fire_due(self, call: ObservedCall, when: str) -> None:
        for fault in self.take(call, lambda fault: fault.when == when and not _counts_bytes(fault)):
            self.trigger(fault, call)

    def watch(self, call: ObservedCall, thread: int, when: str) -> list[Watcher]:
        """Has the faults of this moment fired from the side, as `thread` is about to be busy."""
        faults = self.take(call, lambda fault: fault.when == when)
        return [Watcher(self, call, faults, thread if when == "blocked" else None)] if faults else []

    def run_during(self, call: ObservedCall, work: Callable[[], T]) -> T:
        watchers = self.watch(call, threading.get_native_id(), "during")
        try:
            return work()
        finally:
            for watcher in watchers:
                watcher.stop()
            self._fire_left(call, watchers)

    def finish(self, call: ObservedCall, watchers: Sequence[Watcher]) -> None:
        self._fire_left(call, watchers)
        self.fire_due(call, "after")

    def _fire_left(self, call: ObservedCall, watchers: Sequence[Watcher]) -> None:
        for watcher in watchers:
            for fault in watcher.left:
                self.trigger(fault, call)

    def trigger(self, fault: FaultPlan, call: ObservedCall) -> None:
        if fault.outside and fault.action.has_target:
            code_coverage.save()
        if not fault.deferred:
            self._fire(ActionContext(self._recorder, fault, call))
            return
        if not fault.outside:
            self._deferred_calls[call.n] = call
        self._recorder.ask("defer", fault=fault.index, call=call.n)

    def fire_deferred(self, index: int, call: int | None) -> None:
        """The harness says that it is time. What must happen in a thread happens in the main one."""
        action = ActionContext(
            self._recorder, self._faults[index], self._deferred_calls.get(-1 if call is None else call)
        )
        if not action.fault.effect.needs_its_thread:
            self._fire(action)
        elif callable(signal.getsignal(INTERRUPT_SIGNAL)):
            self._interruptions.append(action)
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _on_interrupt(self, *_: object) -> None:
        while self._interruptions:
            self._fire(self._interruptions.popleft())

    def _fire(self, action: ActionContext) -> None:
        fault, thread = action.fault, threading.get_native_id()
        last_look = None
        if fault.effect.hangs:
            code_coverage.save()
            last_look = snapshot(self._recorder)  # with the GIL held, nobody could answer later
        answer = self._recorder.ask(
            "fire", fault=fault.index, call=action.call and action.call.n, thread=thread, last_look=last_look
        )
        if answer.get("act"):
            self.acting[thread] = fault
            try:
                ACTIONS[fault.do](action)
            finally:
                with self._acted:
                    self.acting.pop(thread, None)
                    self._acted.notify_all()

    def let_aborts_return(self) -> None:
        """Before the program's end is looked at: an injected abort holds its group while it runs."""
        with self._acted:
            self._acted.wait_for(
                lambda: not any(fault.effect.aborts for fault in list(self.acting.values())), _ABORT_S
            )


def _counts_bytes(fault: FaultPlan) -> bool:
    return fault.bytes is not None and points.counts_bytes(fault.at)
