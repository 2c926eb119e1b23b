"""The event loop in which the harness does all its waiting, and the clock that this loop runs on."""

from __future__ import annotations

import heapq
import itertools
import math
import selectors
import time
from collections.abc import Callable

from faultlab.harness.clock.controller import Controller

Callback = Callable[[], object]
_Timers = list[tuple[float, int, Callback]]

_RESOLUTION_S = 0.001  # epoll rounds its timeout up to this, so shorter pauses are sleeps.
_LONGEST_WAIT_S = 3600.0  # epoll refuses a very large timeout.


class Clock:
    """The clock that the harness and the processes of a run share. It is real until it has a controller."""

    def __init__(self) -> None:
        self.controller: Controller | None = None
        self._next_step_s = 0.0

    @property
    def skipped_s(self) -> float:
        return self.controller.offset_s if self.controller else 0.0

    @property
    def memory_path(self) -> str | None:
        """The path at which each process opens the virtual clock."""
        return self.controller.memory_path if self.controller else None

    def now(self) -> float:
        return time.monotonic() + self.skipped_s

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        """Return `env`, with the variables that put a new process on this clock."""
        return self.controller.environment(env) if self.controller else env

    def include(self, pid: int) -> None:
        """Make jumps wait for a helper that is not below the keeper. It must have this `environment`."""
        if self.controller:
            self.controller.roots.add(pid)

    def exclude(self, pid: int) -> None:
        if self.controller:
            self.controller.roots.discard(pid)

    def note_event(self) -> None:
        if self.controller:
            self.controller.note_event()

    def advance(self, limit_s: float | None) -> float:
        """Jump at most to `limit_s` if all processes wait. Return the real seconds until the next call."""
        if not self.controller:
            return math.inf
        if time.monotonic() >= self._next_step_s:
            pause_s = self.controller.step(limit_s)
            self._next_step_s = time.monotonic() + pause_s
        return self._next_step_s - time.monotonic()


class Loop:
    """Waits for descriptors and timers. Times are on `clock`, unless a name says that they are real."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.clock = Clock()
        self._timers: _Timers = []
        self._real_timers: _Timers = []
        self._order = itertools.count()

    def watch(self, fd: int, on_readable: Callback) -> None:
        self.selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int) -> None:
        if fd in self.selector.get_map():
            self.selector.unregister(fd)

    def after(self, delay_s: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (self.clock.now() + delay_s, next(self._order), callback))

    def after_real(self, delay_s: float, callback: Callback) -> None:
        """Set a timer that the virtual clock neither stops at nor brings forward."""
        heapq.heappush(self._real_timers, (time.monotonic() + delay_s, next(self._order), callback))

    def wake_after(self, delay_s: float) -> None:
        """Make `run_until` test its condition after a delay, for a condition that depends on the time."""
        self.after(delay_s, lambda: None)

    def drop_timers(self) -> None:
        self._timers.clear()
        self._real_timers.clear()

    def run_until(self, done: Callable[[], object], limit_s: float, *, may_skip: bool = False) -> bool:
        """Run until `done()` is true, and return whether that happened within the limit.

        `done` is called again after every turn. A virtual clock jumps only if `may_skip` is set.
        """
        deadline = self.clock.now() + limit_s
        while not done():
            if self.clock.now() >= deadline:
                self.turn(0)  # The harness itself may have been kept off the CPU, so read what has come.
                return bool(done())
            next_s = min(deadline, _next_due(self._timers))
            pause_s = self.clock.advance(next_s if may_skip else None)
            if 0 < pause_s < _RESOLUTION_S:
                time.sleep(pause_s)
                pause_s = 0
            real_wait_s = _next_due(self._real_timers) - time.monotonic()
            self.turn(min(next_s - self.clock.now(), real_wait_s, pause_s, _LONGEST_WAIT_S))
        return True

    def turn(self, wait_s: float) -> None:
        """Wait at most `wait_s` for input, then run the callbacks of ready descriptors and due timers."""
        for key, _ in self.selector.select(max(wait_s, 0)):
            if self.selector.get_map().get(key.fd) is key:  # An earlier callback may have dropped it.
                key.data()
        now, real_now = self.clock.now(), time.monotonic()
        while _next_due(self._timers) <= now:
            self.clock.note_event()
            heapq.heappop(self._timers)[2]()
        while _next_due(self._real_timers) <= real_now:
            heapq.heappop(self._real_timers)[2]()

    def close(self) -> None:
        self.selector.close()


def _next_due(timers: _Timers) -> float:
    return timers[0][0] if timers else math.inf
