"""Decides how far time may jump. The program's timers are exact, but known polling loops may be late.

A jump costs a millisecond or two, and torchrun alone polls 18,000 times in half an hour. A known poller still
polls on time after anything else has run, and just before every exact timer, so the order of events is kept.
All times here are in nanoseconds.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from faultlab.c10d.facts import (
    KEEPER_THREAD,
    LOADER_WORKER_THREAD,
    STORE_THREAD_PREFIX,
    SWEEPER_THREAD,
    TORCHRUN_THREAD,
    TQDM_THREAD,
)
from faultlab.harness.clock.memory import NEVER
from faultlab.harness.clock.tree import Thread

_LATENESS = 0.05  # A loop may be late by this share of the time for which it has been polling.
_MOST_LATENESS = 10_000_000_000
_TORCHRUN_PERIOD = 150_000_000  # torchrun looks at its workers, and with --tee at their logs, every 0.1 s.
# A slower loop beside torchrun's main thread is the heartbeat of its rendezvous. It may be late only by this
# share of its period, because torchrun takes a node for dead after three periods, or two if told so.
_HEARTBEAT_LATENESS = 0.8
# torch's stores poll every 10 ms, and a thread that waits for the GIL every 5.
_POLLING_CODE, _NATIVE_PERIOD = ("libtorch_cpu", "libpython", "python"), 10_000_000
# An idle DataLoader worker only checks whether its parent lives, and tqdm only redraws its bars. So these may
# be much later.
_LOADER_PERIOD, _IDLE_LATENESS = 5_000_000_000, 600_000_000_000


@dataclass
class _Loop:
    since: int
    period: int
    exact_deadline: int | None  # This poll must be on time, because something ran before it.
    odd_deadline: int | None = None  # The deadline of the latest poll, if that had another period.


class Pollers:
    def __init__(self) -> None:
        self._loops: dict[Thread, _Loop] = {}

    def forget(self) -> None:
        """Forget all loops after an event. It may begin a new timeout in a loop, which counts from now."""
        self._loops.clear()

    def update(self, threads: Collection[Thread], now: int) -> None:
        """Find the polling loops, and which must next poll on time. Call this when all threads sleep."""
        loops = {thread: self._loop_of(thread, now) for thread in threads if _is_poller(thread)}
        ran = [thread for thread in threads if thread.has_run]
        other_threads_ran = any(
            (thread.is_gloo_loop or thread not in loops) and not _is_routine(thread) for thread in ran
        )
        # Destroying a group waits, with no timeout, for a turn of gloo's loop. Nothing else needs its turns.
        may_destroy = {
            thread.process for thread in ran if thread.deadline == NEVER and not _is_routine(thread)
        }
        for thread, loop in loops.items():
            must_be_exact = thread.process in may_destroy if thread.is_gloo_loop else other_threads_ran
            if must_be_exact:
                loop.exact_deadline = thread.deadline
        for thread in threads:
            thread.has_run = False
        self._loops = loops

    def waiting(self, threads: Collection[Thread]) -> list[Thread]:
        """Return the threads that must be woken at their deadlines."""
        timed = (thread for thread in threads if thread.deadline < NEVER)
        return [thread for thread in timed if not thread.is_gloo_loop or self._is_exact(thread)]

    def next_stop(self, threads: Collection[Thread], limit: int) -> int:
        """Return the time to jump to: the first exact timer, or the latest that any poller may be woken."""
        waiting = [thread for thread in self.waiting(threads) if thread.is_asleep]
        timers = [thread for thread in waiting if thread not in self._loops]
        exact = min([limit, *(thread.deadline for thread in timers if not _is_routine(thread))])
        stops = [limit, *(thread.deadline for thread in timers)]
        for thread in waiting:
            if thread in self._loops:
                loop = self._loops[thread]
                lateness = 0 if self._is_exact(thread) else _allowed_lateness(thread, loop)
                stops.append(max(thread.deadline, min(thread.deadline + lateness, exact - loop.period)))
        return min(stops)

    def _is_exact(self, thread: Thread) -> bool:
        return thread not in self._loops or self._loops[thread].exact_deadline == thread.deadline

    def _loop_of(self, thread: Thread, now: int) -> _Loop:
        """Return the loop that a thread is in.

        A new period means a new loop, but only the second time. One odd period may just mean that the thread
        lost its core.
        """
        loop, period = self._loops.get(thread), thread.slot.period
        if loop and abs(period - loop.period) < period / 4:
            loop.odd_deadline = None
        elif loop and loop.odd_deadline in (None, thread.deadline):
            loop.odd_deadline = loop.exact_deadline = thread.deadline
        else:
            loop = _Loop(now, period, thread.deadline)
        return loop


def _allowed_lateness(thread: Thread, loop: _Loop) -> int:
    if thread.name in (LOADER_WORKER_THREAD, TQDM_THREAD):
        return _IDLE_LATENESS
    is_heartbeat = _assists_torchrun(thread) and loop.period > _TORCHRUN_PERIOD
    most = min(_HEARTBEAT_LATENESS * loop.period, _MOST_LATENESS) if is_heartbeat else _MOST_LATENESS
    return int(min(_LATENESS * (thread.deadline - loop.since), most))


def _assists_torchrun(thread: Thread) -> bool:
    """Return whether a thread is in torchrun's process, and is not its main thread."""
    return thread.process.name == TORCHRUN_THREAD and thread.tid != thread.process.pid


def _is_routine(thread: Thread) -> bool:
    """Return whether a thread only answers others or keeps torchrun alive, which no poller awaits."""
    return _assists_torchrun(thread) or thread.name.startswith((STORE_THREAD_PREFIX, KEEPER_THREAD))


def _is_poller(thread: Thread) -> bool:
    slot = thread.slot
    if not (thread.is_asleep and slot.deadline):
        return False
    if thread.name == TORCHRUN_THREAD and thread.tid == thread.process.pid:
        return slot.period <= _TORCHRUN_PERIOD
    if _assists_torchrun(thread) or thread.name in (TQDM_THREAD, SWEEPER_THREAD):
        return slot.deadline < NEVER
    if thread.name == LOADER_WORKER_THREAD and thread.tid == thread.process.pid:
        return 0.9 * _LOADER_PERIOD < slot.period <= _LOADER_PERIOD and thread.call in ("poll", "ppoll")
    if slot.period > _NATIVE_PERIOD:
        return False
    return thread.is_gloo_loop or bool(
        slot.caller and thread.process.file_at(slot.caller).startswith(_POLLING_CODE)
    )
