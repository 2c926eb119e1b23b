"""Reads how much memory is left for this process, and how much other processes hold."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from faultlab.system import linux

_KB, _MB = 1 << 10, 1 << 20
_RESERVE_SHARE, _LEAST_RESERVE, _LARGEST_RESERVE = 0.05, 128 * _MB, 4096 * _MB


class Room(NamedTuple):
    """The memory of the machine, or of one control group, in bytes."""

    total: int
    available: int  # This includes the caches that the kernel would give up.

    @property
    def reserve(self) -> int:
        """What must stay available, so that other programs keep their caches and need not swap."""
        return int(min(max(self.total * _RESERVE_SHARE, _LEAST_RESERVE), _LARGEST_RESERVE))

    @property
    def spare(self) -> int:
        return self.available - self.reserve


class _Version(NamedTuple):
    """The names under which one version of control groups reports memory."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # These are lines of memory.stat.


_V1 = _Version(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_V2 = _Version(
    ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable")
)


class Limits:
    """The machine's memory, and the limits of the control groups that this process is in."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        machine = self._of_machine()
        limits = ((folder, version, _limit(folder, version)) for folder, version in _control_groups(proc))
        self._groups = [
            group for group in limits if group[2] > 0 and (not machine or group[2] < machine.total)
        ]

    def tightest(self) -> Room | None:
        """Return the room that would run out first, or None if the system reports none."""
        rooms = [self._of_machine(), *(_of_group(*group) for group in self._groups)]
        return min(filter(None, rooms), key=lambda room: room.spare, default=None)

    def oom_kills(self) -> int:
        """Return how many processes the kernel has killed for lack of memory since it started."""
        return _sum_of(linux.read(f"{self._proc}/vmstat"), "oom_kill")

    def _of_machine(self) -> Room | None:
        text = linux.read(f"{self._proc}/meminfo")
        if b"MemAvailable:" not in text:
            return None
        return Room(_sum_of(text, "MemTotal:") * _KB, _sum_of(text, "MemAvailable:") * _KB)


def _control_groups(proc: str) -> Iterator[tuple[str, _Version]]:
    """Yield the folder of this process's group, and those of the groups above it, whose limits also apply."""
    paths: dict[str, str] = {}
    for line in os.fsdecode(linux.read(f"{proc}/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    for line in os.fsdecode(linux.read(f"{proc}/self/mountinfo")).splitlines():
        mount, _, filesystem = line.partition(" - ")
        if filesystem.startswith("cgroup2 ") and "" in paths:
            version, path = _V2, paths[""]
        elif filesystem.startswith("cgroup ") and "memory" in filesystem.split()[-1].split(","):
            version, path = _V1, paths.get("memory", "/")
        else:
            continue
        root, point = mount.split()[3:5]
        # A container often has only its own group mounted, while `path` is the one on the host.
        parts = os.path.relpath(path, root).split(os.sep)
        parts = [] if parts[0] in (os.curdir, os.pardir) else parts
        yield from ((os.path.join(point, *parts[:depth]), version) for depth in range(len(parts) + 1))


def _limit(folder: str, version: _Version) -> int:
    texts = (linux.read(f"{folder}/{name}").strip() for name in version.limits)
    return min((int(text) for text in texts if text.isdigit()), default=0)


def _of_group(folder: str, version: _Version, limit: int) -> Room:
    usage = int(linux.read(f"{folder}/{version.usage}") or 0)
    reclaimable = _sum_of(linux.read(f"{folder}/memory.stat"), *version.reclaimable)
    return Room(limit, min(max(limit - usage + reclaimable, 0), limit))


def _sum_of(text: bytes, *names: str) -> int:
    """Add up the numbers on the lines that begin with these names."""
    return sum(map(int, re.findall(rb"^(?:%b)\s+(\d+)" % "|".join(names).encode(), text, re.MULTILINE)))


def held_at_least(pids: Iterable[int]) -> int:
    """Return a lower bound on the memory that these processes hold. Its cost does not grow with that.

    A fork shares its parent's pages, so only what it has beyond its parent's size is counted.
    """
    total = 0
    for pid in pids:
        status = linux.read(f"/proc/{pid}/status")
        of_parent = linux.read(f"/proc/{_sum_of(status, 'PPid:')}/status")
        total += max(_sum_of(status, "RssAnon:") - _sum_of(of_parent, "RssAnon:"), 0)
    return total * _KB


def held(pids: Iterable[int]) -> int:
    """Return the memory that these processes hold, with shared pages divided among those who share them.

    The kernel visits every page for this, which takes milliseconds for each gigabyte.
    """
    texts = (linux.read(f"/proc/{pid}/smaps_rollup") for pid in pids)
    return sum(_sum_of(text, "Pss_Anon:", "Pss_Shmem:") for text in texts) * _KB
