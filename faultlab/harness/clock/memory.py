"""The memory that the harness shares with the C library. `native/clock.h` describes its layout."""

from __future__ import annotations

import mmap
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from faultlab.system import linux

VARIABLE = "FAULTLAB_CLOCK"
WAKE_SIGNAL = signal.SIGRTMAX - 4
NEVER = 1 << 62

_MAGIC = 0x6B636F6C63746C66
_MOST_JUMPS = _SOCKET_FLAGS = 1 << 20
# These are positions in `struct shared`, in words of 8 bytes.
_MAGIC_AT, _SLOT_COUNT_AT, _OFFSET_AT, _JUMP_COUNT_AT, _ALARMS_SET_AT = range(5)
_JUMPS_AT = 8
_FLAGS_AT = _JUMPS_AT + 2 * _MOST_JUMPS
_SLOTS_AT = _FLAGS_AT + _SOCKET_FLAGS // 8
_SLOT_WORDS = 8

_LONGEST_KERNEL_TICK_S = 0.02


class Slot(NamedTuple):
    """What one thread has published. Times are nanoseconds on the virtual clock, or 0 if they are not set."""

    deadline: int
    period: int
    caller: int
    wakes: int
    alarm: int
    itimer_until: int
    timer_until: int


class Memory:
    """The shared mapping. It is sparse, so only the pages of thread ids in use take any room."""

    def __init__(self) -> None:
        self._slot_count = int(Path("/proc/sys/kernel/pid_max").read_text())
        size = 8 * (_SLOTS_AT + _SLOT_WORDS * self._slot_count)
        with open(linux.memfd_create("faultlab-clock"), "r+b", buffering=0) as file:
            file.truncate(size)
            self._map = mmap.mmap(file.fileno(), size)
            self._fd = os.dup(file.fileno())
        self._words = memoryview(self._map).cast("q")
        self._words[_MAGIC_AT], self._words[_SLOT_COUNT_AT] = _MAGIC, self._slot_count
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    @property
    def offset(self) -> int:
        return self._words[_OFFSET_AT]

    @property
    def alarms_set(self) -> int:
        return self._words[_ALARMS_SET_AT]

    @property
    def is_full(self) -> bool:
        return self._words[_JUMP_COUNT_AT] == _MOST_JUMPS

    def slot(self, tid: int) -> Slot:
        start = _SLOTS_AT + _SLOT_WORDS * tid
        return Slot(*(self._words[start : start + 7] if tid < self._slot_count else [0] * 7))

    def clear_slot(self, tid: int) -> None:
        if tid < self._slot_count:
            start = 8 * (_SLOTS_AT + _SLOT_WORDS * tid)
            self._map[start : start + 8 * _SLOT_WORDS] = bytes(8 * _SLOT_WORDS)

    def has_timeout(self, socket_inode: int) -> bool:
        return bool(self._map[8 * _FLAGS_AT + socket_inode % _SOCKET_FLAGS])

    def file_time(self, *, distinct: bool) -> int:
        """Return the date that the kernel now gives to a file.

        With `distinct`, return a date that no file has yet. Before Linux 6.13, that means waiting for the
        kernel's next tick.
        """
        first, give_up_s = self._touch(), time.monotonic() + _LONGEST_KERNEL_TICK_S
        while (latest := self._touch()) == first and distinct and time.monotonic() < give_up_s:
            time.sleep(0.0005)
        return latest

    def jump(self, by: int, file_time: int) -> None:
        """Move the clock forward. Files that the kernel dates `file_time` or later count as newer."""
        count, offset = self._words[_JUMP_COUNT_AT], self.offset + by
        self._words[_JUMPS_AT + 2 * count], self._words[_JUMPS_AT + 2 * count + 1] = file_time, offset
        self._words[_JUMP_COUNT_AT], self._words[_OFFSET_AT] = count + 1, offset

    def reset(self) -> None:
        """Go back to real time, and free the pages."""
        self._words[_OFFSET_AT] = self._words[_JUMP_COUNT_AT] = 0
        self._map.madvise(mmap.MADV_REMOVE, mmap.PAGESIZE)

    def close(self) -> None:
        self._words.release()
        self._map.close()
        os.close(self._fd)

    def _touch(self) -> int:
        os.utime(self._fd)
        return os.fstat(self._fd).st_mtime_ns
