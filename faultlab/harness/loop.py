"""The harness's one way to wait: for descriptors and for timers."""

from __future__ import annotations

import heapq
import itertools
import math
import selectors
import time
from collections.abc import Callable

Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()

    def watch(self, fd: int, on_readable: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def after(self, delay_s: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._order), callback))

    def drop_timers(self) -> None:
        self._timers.clear()

    def run_until(self, done: Callable[[], object], limit_s: float) -> bool:
        """Whether `done` came true within the limit. It is asked again after everything that happens."""
        deadline = time.monotonic() + limit_s
        while not done():
            now = time.monotonic()
            if now >= deadline:
                self.turn(0)  # the harness may itself have been kept from running
                return bool(done())
            self.turn(min(deadline, self._timers[0][0] if self._timers else math.inf, now + 3600) - now)
        return True

    def turn(self, wait_s: float) -> None:
        for key, _ in self._selector.select(max(wait_s, 0)):
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have dropped it
                key.data()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()

    def close(self) -> None:
        self._selector.close()
