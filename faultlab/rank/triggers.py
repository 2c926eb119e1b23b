"""Counts arrivals at points, and fires the faults that are due.

When a call arrives, `Triggers.arrive` puts the faults that are due into `call.faults`. Each is taken out
again at its moment. `before` and `after` faults fire in the calling thread. That thread is busy for `during`
and `blocked` faults, so a `Watcher` fires those from another thread. A deferred fault is handed to the
harness, which later orders it through the control thread.
"""

from __future__ import annotations

import functools
import itertools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from faultlab.observe.observer import ObservedCall, Observer
from faultlab.protocol import events, points
from faultlab.protocol.plan import ARMED_FILE, INTERRUPT_SIGNAL, FaultPlan, Plan
from faultlab.rank.recording import code_coverage
from faultlab.system import linux
from faultlab.system.linux import start_aside

T = TypeVar("T")

# Tells the harness that a fault is due, and returns its action if this thread is to carry that out.
RequestAction = Callable[[FaultPlan, ObservedCall | None], Callable[[], None] | None]

_ABORT_S = 1.0  # An abort that is stuck must not hold up the program's exit.
# A thread that waits for the GIL wakes every 5 ms, and FileStore looks at its file every 10 ms.
_ASLEEP_S = 0.007
_STREAM_BLOCKED_S = 0.05  # A stream's state cannot be seen, and a thread that waits for a stream spins.


class _Counter:
    """Counts the arrivals that one fault has matched since it was armed."""

    def __init__(self, fault: FaultPlan, folder: str) -> None:
        self.fault = fault
        self._armed_file = (
            None if fault.follows is None else os.path.join(folder, ARMED_FILE.format(fault.index))
        )
        self._count = itertools.count(1)

    def is_due(self, call: ObservedCall, keys: Sequence[str]) -> bool:
        fault = self.fault
        if fault.key is not None and not points.key_matches(fault.key, list(keys)):
            return False
        if fault.group is not None and not (call.group and sorted(call.group.ranks) == sorted(fault.group)):
            return False
        if self._armed_file and not os.access(self._armed_file, os.F_OK):
            return False
        self._armed_file = None
        beyond = next(self._count) - fault.nth
        return beyond >= 0 and (fault.times is None or beyond < fault.times)


class Triggers:
    """The faults of one process."""

    def __init__(self, observer: Observer, plan: Plan, request_action: RequestAction) -> None:
        self._observer, self._folder, self._request_action = observer, plan.folder, request_action
        self._deferred_calls: dict[int | None, ObservedCall] = {}
        self._for_main_thread: deque[tuple[FaultPlan, ObservedCall | None]] = deque()
        self.acting: dict[int, FaultPlan] = {}  # by thread, the fault whose action the thread is in
        self._acted = threading.Condition()
        self.arm(plan.faults)

    def arm(self, faults: list[FaultPlan]) -> None:
        """Replace the faults, and count their arrivals from now on."""
        self._faults = {fault.index: fault for fault in faults}
        counters = [(fault.at, _Counter(fault, self._folder)) for fault in faults if fault.at]
        self.counters_at = functools.lru_cache(1024)(
            lambda op, to=None: [counter for at, counter in counters if points.covers(at, op, to)]
        )
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and any(fault.deferred and fault.effect.needs_its_thread for fault in faults):
            signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)

    def arrive(self, call: ObservedCall, counters: list[_Counter], keys: Sequence[str]) -> None:
        call.faults = [counter.fault for counter in counters if counter.is_due(call, keys)]
        if any(fault.when == "before" and not _counts_bytes(fault) for fault in call.faults):
            # The call counts as left out until this thread has got past the faults.
            self._observer.emit(events.LeftOut, call=call.n)
            self.fire_due(call, "before")
            if not call.instead:
                self._observer.emit(events.Issued, call=call.n)

    def take_counting_bytes(self, call: ObservedCall) -> list[FaultPlan]:
        """Take the faults that wait for a number of bytes. The file's tap has to `trigger` them."""
        return _take(call, _counts_bytes)

    def fire_due(self, call: ObservedCall, when: str) -> None:
        for fault in _take(call, lambda fault: fault.when == when and not _counts_bytes(fault)):
            self.trigger(fault, call)

    def watch(self, call: ObservedCall, thread: int, when: str) -> Watcher | None:
        """Start a watcher for the faults of this moment, if there are any. `thread` is about to be busy."""
        faults = _take(call, lambda fault: fault.when == when)
        return Watcher(self.trigger, call, faults, thread if when == "blocked" else None) if faults else None

    def run_during(self, call: ObservedCall, work: Callable[[], T]) -> T:
        """Run `work` while the call's `during` faults fire."""
        watcher = self.watch(call, threading.get_native_id(), "during")
        try:
            return work()
        finally:
            if watcher:
                watcher.stop()
                watcher.fire_left()

    def trigger(self, fault: FaultPlan, call: ObservedCall) -> None:
        """Fire a fault now, or hand it to the harness if it is deferred."""
        if fault.outside and fault.action.has_target:
            code_coverage.save()
        if not fault.deferred:
            self._fire(fault, call)
            return
        if not fault.outside:
            self._deferred_calls[call.n] = call
        self._observer.ask("defer", fault=fault.index, call=call.n)

    def fire_deferred(self, index: int, call_number: int | None) -> None:
        """Fire a deferred fault on the harness's order. If it needs a thread, it gets the main thread."""
        fault, call = self._faults[index], self._deferred_calls.get(call_number)
        if not fault.effect.needs_its_thread:
            self._fire(fault, call)
        elif callable(signal.getsignal(INTERRUPT_SIGNAL)):
            self._for_main_thread.append((fault, call))
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _on_interrupt(self, *_: object) -> None:
        while self._for_main_thread:
            self._fire(*self._for_main_thread.popleft())

    def _fire(self, fault: FaultPlan, call: ObservedCall | None) -> None:
        # Reports look for this method's name in a stack, to tell that a fault holds the thread.
        if action := self._request_action(fault, call):
            thread = threading.get_native_id()
            self.acting[thread] = fault
            try:
                action()
            finally:
                with self._acted:
                    self.acting.pop(thread, None)
                    self._acted.notify_all()

    def wait_for_aborts(self) -> None:
        """Let injected aborts return. A running abort holds its group, which would look like a leak."""
        with self._acted:
            self._acted.wait_for(
                lambda: not any(fault.effect.aborts for fault in list(self.acting.values())), _ABORT_S
            )


class Watcher:
    """Fires faults from a new thread, while the thread that reached the point is inside the call.

    If `thread` is given, the faults fire only once that thread is seen to be blocked.
    """

    def __init__(
        self,
        trigger: Callable[[FaultPlan, ObservedCall], None],
        call: ObservedCall,
        faults: list[FaultPlan],
        thread: int | None,
    ) -> None:
        self._trigger, self._call = trigger, call
        self._left: list[FaultPlan] = []  # These are due, but only the call's own thread can carry them out.
        self._call_over, self._finished = threading.Event(), threading.Event()
        start_aside(lambda: self._run(faults, thread))

    @property
    def has_fired_all(self) -> bool:
        return self._finished.is_set() and not self._left

    def stop(self) -> None:
        """Stop watching, and wait for any fault that has begun to fire."""
        self._call_over.set()
        self._finished.wait()

    def fire_left(self) -> None:
        """Fire the faults that need the call's own thread. That thread calls this after `stop`."""
        for fault in self._left:
            self._trigger(fault, self._call)

    def _run(self, faults: list[FaultPlan], thread: int | None) -> None:
        try:
            if thread is not None and not self._sees_blocked(thread):
                return
            for fault in faults:
                if self._left or (fault.effect.needs_its_thread and not fault.deferred):
                    self._left.append(fault)
                    continue
                if fault.effect.aborts:  # It may need a lock that the waiting thread holds until it returns.
                    self._finished.set()
                self._trigger(fault, self._call)
        finally:
            self._finished.set()

    def _sees_blocked(self, thread: int) -> bool:
        """Poll until the thread is blocked or the call is over. Nothing signals that a thread is asleep."""
        if self._call.progress:
            return not self._call_over.wait(_STREAM_BLOCKED_S)
        sleep = _current_sleep(thread)
        while not self._call_over.wait(_ASLEEP_S):
            earlier, sleep = sleep, _current_sleep(thread)
            if sleep is not None and sleep == earlier:
                return not self._call_over.is_set()
        return False


def _current_sleep(thread: int) -> bytes | None:
    """Identify the sleep that a thread is in by its count of context switches. Return None if it is awake."""
    status = linux.read(f"/proc/self/task/{thread}/status")
    return status[status.find(b"voluntary_ctxt_switches") :] if b"State:\tS" in status else None


def _take(call: ObservedCall, is_wanted: Callable[[FaultPlan], bool]) -> list[FaultPlan]:
    taken = [fault for fault in call.faults if is_wanted(fault)]
    call.faults = [fault for fault in call.faults if not is_wanted(fault)]
    return taken


def _counts_bytes(fault: FaultPlan) -> bool:
    return fault.bytes is not None and points.counts_bytes(fault.at)
