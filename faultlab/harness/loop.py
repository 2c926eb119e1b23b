"""The clock that the harness reads, which is the one that the processes of its run read.

The harness's one way to wait: for descriptors and for timers.
"""

from __future__ import annotations

import heapq
import itertools
import math
import selectors
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faultlab.harness.clock.controller import Controller


class Clock:
    """It is real until it is given a controller."""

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
        return self.controller.environment(env) if self.controller else env

    def include(self, pid: int) -> None:
        """A helper of the run that is not below the keeper. It must have been given `environment`."""
        if self.controller:
            self.controller.roots.add(pid)

    def exclude(self, pid: int) -> None:
        if self.controller:
            self.controller.roots.discard(pid)

    def note_event(self) -> None:
        if self.controller:
            self.controller.note_event()

    def advance(self, limit_s: float | None) -> float:
        """Jumps if all processes wait, at most to `limit_s`. Returns the real seconds to the next call."""
        if not self.controller:
            return math.inf
        if time.monotonic() >= self._next_step_s:
            pause_s = self.controller.step(limit_s)
            self._next_step_s = time.monotonic() + pause_s
        return self._next_step_s - time.monotonic()


Callback = Callable[[], object]
_Timers = list[tuple[float, int, Callback]]

_RESOLUTION_S = 0.001  # of epoll's timeout


class Loop:
    """Its times are on `clock`, unless they are called real."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.clock = Clock()
        self._timers: _Timers = []
        self._real_timers: _Timers = []
        self._order = itertools.count()

    def watch(self, fd: int, on_readable: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def descriptors(self) -> Collection[int]:
        return [key.fd for key in self._selector.get_map().values()]

    def has_input(self) -> bool:
        return bool(self._selector.select(0))

    def after(self, delay_s: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (self.clock.now() + delay_s, next(self._order), callback))

    def after_real(self, delay_s: float, callback: Callback) -> None:
        """A timer that the virtual clock neither stops at nor brings forward."""
        heapq.heappush(self._real_timers, (time.monotonic() + delay_s, next(self._order), callback))

    def wake_after(self, delay_s: float) -> None:
        """For a condition of `run_until` that comes true with time alone."""
        self.after(delay_s, lambda: None)

    def drop_timers(self) -> None:
        self._timers.clear()
        self._real_timers.clear()

    def run_until(self, done: Callable[[], object], limit_s: float, *, may_skip: bool = False) -> bool:
        """Whether `done` came true within the limit. It is asked again after everything that happens.

        A virtual clock jumps only with `may_skip`.
        """
        deadline = self.clock.now() + limit_s
        while not done():
            if self.clock.now() >= deadline:
                self.turn(0)  # the harness may itself have been kept from running
                return bool(done())
            next_s = min(deadline, _first(self._timers))
            pause_s = self.clock.advance(next_s if may_skip else None)
            if 0 < pause_s < _RESOLUTION_S:
                time.sleep(pause_s)
                pause_s = 0
            self.turn(
                min(next_s - self.clock.now(), _first(self._real_timers) - time.monotonic(), pause_s, 3600)
            )
        return True

    def turn(self, wait_s: float) -> None:
        for key, _ in self._selector.select(max(wait_s, 0)):
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have dropped it
                key.data()
        now, real_now = self.clock.now(), time.monotonic()
        while _first(self._timers) <= now:
            self.clock.note_event()
            heapq.heappop(self._timers)[2]()
        while _first(self._real_timers) <= real_now:
            heapq.heappop(self._real_timers)[2]()

    def close(self) -> None:
        self._selector.close()


def _first(timers: _Timers) -> float:
    return timers[0][0] if timers else math.inf
