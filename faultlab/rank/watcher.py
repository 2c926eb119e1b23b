"""Fires faults from another thread, while the thread that reached the point is inside a call."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from faultlab.observe.observer import Call
from faultlab.protocol.plan import FaultPlan
from faultlab.system import linux
from faultlab.system.threads import start_aside

if TYPE_CHECKING:
    from faultlab.rank.triggers import Triggers

# A thread that waits for the GIL wakes every 5 ms, and FileStore looks at its file every 10.
_ASLEEP_S = 0.007
_STREAM_BLOCKED_S = 0.05  # a stream's state cannot be seen, and a thread that waits for one spins


class Watcher:
    """With a `thread`, it fires only once that thread is seen asleep in the call."""

    def __init__(self, triggers: Triggers, call: Call, faults: list[FaultPlan], thread: int | None) -> None:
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

    def _run(self, triggers: Triggers, call: Call, faults: list[FaultPlan], thread: int | None) -> None:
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

    def _sees_blocked(self, call: Call, thread: int) -> bool:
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
