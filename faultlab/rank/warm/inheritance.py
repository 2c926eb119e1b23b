"""What a process inherits across `fork` and `execve`, read in the parent and given to a fork of another."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from faultlab.system import linux

PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)
_NAMESPACES = ("mnt", "net", "user")
_NOT_GIVEN = (b"Uid", b"Gid", b"Groups", b"NoNewPrivs", b"Seccomp", b"CapEff", b"CapBnd")


def _status() -> dict[bytes, bytes]:
    lines = linux.read("/proc/thread-self/status").splitlines()
    return {name: value for name, _, value in (line.partition(b":") for line in lines)}


def _signals(mask: bytes) -> list[int]:
    bits = int(mask, 16)
    return [number for number in signal.valid_signals() if bits >> (number - 1) & 1]


def fixed_traits() -> dict[str, object]:
    """What cannot be given. A fork is a true child only of a parent in which these have not changed."""
    status = _status()
    return {
        "user or privileges": [status.get(name, b"").decode() for name in _NOT_GIVEN],
        "session": os.getsid(0),
        "priority": [os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)],
        "resource limits": linux.read("/proc/self/limits").decode(),
        "cgroup": linux.read("/proc/self/cgroup").decode(),
        "namespaces": [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in _NAMESPACES],
    }


@dataclass(frozen=True)
class Inheritance:
    group: int | None  # the process group; 0 for a new one, and None for a new session
    umask: int
    cores: list[int]
    blocked: list[int]
    ignored: list[int]

    @classmethod
    def of_this_thread(cls, group: int | None, umask: int | None = None) -> Inheritance:
        status = _status()
        return cls(
            group,
            int(status[b"Umask"], 8) if umask is None else umask,
            sorted(os.sched_getaffinity(0)),
            _signals(status[b"SigBlk"]),
            _signals(status[b"SigIgn"]),
        )

    def take(self) -> None:
        """All but the signal mask, which `unblock` sets once the process can be signalled."""
        if self.group is None:
            os.setsid()
        else:
            os.setpgid(0, self.group)
        os.umask(self.umask)
        os.sched_setaffinity(0, self.cores)
        ignored = {*self.ignored, *PYTHON_IGNORES}
        for number in ignored ^ set(_signals(_status()[b"SigIgn"])):
            usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if number in ignored else usual)

    def unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def open_descriptors() -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # one of them has listed the others
            os.get_inheritable(fd)
            found.append(fd)
    return found


def inheritable_descriptors() -> list[int]:
    found = []
    for fd in open_descriptors():
        with contextlib.suppress(OSError):  # another thread may have closed it
            if os.get_inheritable(fd):
                found.append(fd)
    return found


def keep_only(descriptors: Mapping[int, int]) -> None:
    """Gives each key the file that its value has now, and closes all others."""
    floor = max([*descriptors, 2]) + 1
    copies = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for number, fd in descriptors.items()}
    for number, copy in copies.items():
        os.dup2(copy, number)
    for fd in open_descriptors():
        if fd not in descriptors:
            os.close(fd)
