"""Samples the launch's threads, to tell CPU starvation and hangs from a slow program."""

from __future__ import annotations

import time
from typing import NamedTuple

from faultlab.c10d.facts import GLOO_LOOP_THREAD
from faultlab.harness.context import LaunchContext
from faultlab.protocol import events
from faultlab.system import linux

TICK_S = 0.15
GLOO_LOOP = GLOO_LOOP_THREAD.encode()
_THREAD_S = 0.003  # between ticks, for each thread, so that looking takes only a few percent of a core
_LONGEST_TICK_S = 0.6
_IDLE_SHARE = 0.05  # of a core, for each process: gloo's loop wakes a hundred times a second


class Thread(NamedTuple):
    name: bytes
    runnable: bool
    ran_s: float
    queued_s: float  # runnable, but kept off the cores


def threads_of(pid: int) -> dict[int, Thread]:
    found = {}
    for tid in linux.threads(pid):
        head, _, rest = linux.read(f"/proc/{pid}/task/{tid}/stat").rpartition(b") ")
        ran_ns, queued_ns, *_ = linux.read(f"/proc/{pid}/task/{tid}/schedstat").split() or (b"0", b"0")
        found[tid] = Thread(
            head.partition(b"(")[2], rest[:1] in b"RD", int(ran_ns) / 1e9, int(queued_ns) / 1e9
        )
    return found


class ActivityMonitor:
    def __init__(self, context: LaunchContext) -> None:
        self.quiet_ticks = 0  # in a row: no event, and no work done
        self.threads: dict[int, dict[int, Thread]] = {}  # by pid
        self.interval_s = TICK_S
        self._context = context
        self._ticked_s = self._starved_until_s = time.monotonic()

    def tick(self) -> None:
        had_events = self._context.journal.drain()
        now_s, earlier = time.monotonic(), self.threads
        self.threads = {child.pid: threads_of(child.pid) for child in self._context.table.live()}
        pairs = [
            (thread, earlier.get(pid, {}).get(tid, Thread(b"", False, 0.0, 0.0)))
            for pid, threads in self.threads.items()
            for tid, thread in threads.items()
        ]
        span_s, ran_s = now_s - self._ticked_s, sum(now.ran_s - before.ran_s for now, before in pairs)
        queued_s = max((now.queued_s - before.queued_s for now, before in pairs), default=0.0)
        # Ranks that compete with each other for the cores do not count as starved.
        if ran_s < span_s / 2:
            self._note_starved(now_s, max(queued_s, span_s - self.interval_s))
        working = ran_s > _IDLE_SHARE * span_s * len(self.threads) or any(
            now.runnable and now.name != GLOO_LOOP for now, _ in pairs
        )
        self.quiet_ticks = 0 if had_events or working or queued_s > span_s / 2 else self.quiet_ticks + 1
        self.interval_s = min(max(TICK_S, len(pairs) * _THREAD_S), _LONGEST_TICK_S)
        self._ticked_s = time.monotonic()

    def _note_starved(self, now_s: float, seconds: float) -> None:
        seconds = min(seconds, now_s - self._starved_until_s)
        if seconds > TICK_S / 2:
            self._context.journal.emit(events.Starved, seconds=round(seconds, 3))
            self._starved_until_s = now_s
