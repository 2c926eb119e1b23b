"""Notices an operation that has lasted too long, without hooking the operations."""

import time

from faultlab.c10d import native, recorder
from faultlab.recovery import gloo


class Overdue:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._read_at_s = 0.0
        self._asleep_since_s: dict[gloo.Waiter, float] = {}
        self.blind_because = native.why_unknown()
        """Why send, recv and monitored_barrier cannot be watched here, if so."""

    def look(self) -> str | None:
        """What is overdue, in words. Call it often: a wait counts from when it is first seen."""
        if recorder.KEEPS_ENDED and not self.blind_because:  # only a blocked thread proves anything
            return self._wait()
        return self._collective() or self._wait()

    def _collective(self) -> str | None:
        # A full recorder takes milliseconds to read, so it is read only when something could be overdue.
        now_s = time.monotonic()
        if now_s < self._read_at_s:
            return None
        pending = recorder.pending()
        if overdue := [one for one in pending if one.age_s >= self._timeout_s]:
            named = overdue[-1 if recorder.KEEPS_ENDED else 0]  # there, the older ones may have ended
            return f"{named.description} has been pending for {named.age_s:.2f} s"
        self._read_at_s = now_s + self._timeout_s - (max(pending[0].age_s, 0) if pending else 0)
        return None

    def _wait(self) -> str | None:
        if self.blind_because:
            return None
        now_s = time.monotonic()
        self._asleep_since_s = {w: self._asleep_since_s.get(w, now_s) for w in gloo.waiters()}
        longest_s = now_s - min(self._asleep_since_s.values(), default=now_s)
        if longest_s < self._timeout_s:
            return None
        self._read_at_s = 0.0
        return (
            self._collective()
            or f"an unrecorded operation, such as a recv, has been blocked for {longest_s:.2f} s"
        )
