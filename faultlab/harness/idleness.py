"""Decides whether every thread of a run is blocked.

Three parts of the harness depend on this answer. The virtual clock jumps, a `hold` ends, and a hang is
declared early only when nothing is running. Each of them adds its own conditions on what the threads are
waiting for.

One pass over /proc proves nothing, because threads are read one at a time: a thread that is read late may
have woken one that was read early, and then gone to sleep. The test therefore compares two samples. If every
thread is blocked in both and none has run in between, then all were blocked at one moment, and only a timer
or something outside the sample can wake them.

This module needs nothing but /proc, so it works without the clock's library.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from faultlab.c10d.facts import GLOO_LOOP_THREAD
from faultlab.system import linux

ASLEEP, STOPPED, ENDED = b"S", b"T", b"Z"
# Any other state means that the thread runs, waits for a core or a disk, or could not be read.
BLOCKED_STATES = (ASLEEP, STOPPED, ENDED)


class Reading(NamedTuple):
    """What /proc said about one thread at one moment."""

    name: str = ""
    state: bytes = b""
    progress: object = None  # This changes whenever the thread has done work that counts.
    ran_s: float = 0.0
    queued_s: float = 0.0  # The time for which it was runnable but had no core.


Sample = Mapping[int, Reading]  # The keys are thread ids.


def name_and_state(stat: bytes) -> tuple[str, bytes]:
    """Parse the contents of /proc/PID/task/TID/stat."""
    head, _, rest = stat.rpartition(b") ")
    return os.fsdecode(head.partition(b"(")[2]), rest[:1]


def sample(pids: Iterable[int], *, ignoring_work_of: Container[int | None] = ()) -> Sample:
    """Read every thread of these processes.

    The work of gloo's loop never counts as progress. That thread wakes every 10 ms to do nothing, so with
    many ranks one loop would always have just run. When it does have work, it wakes another thread.
    """
    readings = {}
    for pid in pids:
        for tid in linux.threads(pid):
            name, state = name_and_state(linux.read(f"/proc/{pid}/task/{tid}/stat"))
            schedstat = linux.read(f"/proc/{pid}/task/{tid}/schedstat")
            ran_ns, queued_ns, *_ = schedstat.split() or (b"0", b"0")
            progress = None if name == GLOO_LOOP_THREAD or tid in ignoring_work_of else schedstat
            readings[tid] = Reading(name, state, progress, int(ran_ns) / 1e9, int(queued_ns) / 1e9)
    return readings


def cpu_time_s(before: Sample, after: Sample) -> float:
    """Return the CPU time that all threads together used between two samples."""
    return sum(reading.ran_s - before.get(tid, Reading()).ran_s for tid, reading in after.items())


def stayed_blocked(before: Sample, after: Sample, *, polling_s: float = 0.0) -> bool:
    """Return whether every thread was blocked from one sample to the next.

    Samples that lie far apart always catch some polling, by a store or by torchrun. With `polling_s`, the
    threads may use that much CPU time in all, and gloo's loop may be in the middle of a turn. The caller
    must then find out in another way that the threads only poll.
    """
    if before.keys() != after.keys():
        return False
    for reading in (*before.values(), *after.values()):
        if reading.state not in BLOCKED_STATES and not (polling_s and reading.name == GLOO_LOOP_THREAD):
            return False
    if polling_s:
        return cpu_time_s(before, after) <= polling_s
    return all(reading.progress == before[tid].progress for tid, reading in after.items())
