"""Tells from the system call that a thread is blocked in whether only another thread could end it."""

from __future__ import annotations

import ctypes
import os
import platform

from faultlab.harness.clock.memory import Memory

# By name: the number on x86-64, and on AArch64.
_NUMBERS = {
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "connect": (42, 203),
    "accept": (43, 202),
    "accept4": (288, 242),
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "sendmsg": (46, 211),
    "recvmsg": (47, 212),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "futex": (202, 98),
    "rt_sigtimedwait": (128, 137),
    "rt_sigsuspend": (130, 133),
    "pause": (34, None),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "tgkill": (234, 131),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
IS_KNOWN_MACHINE = _COLUMN is not None
NUMBERS = {name: numbers[_COLUMN or 0] for name, numbers in _NUMBERS.items()}
_NAMES = {number: name for name, number in NUMBERS.items()}

_UNTIMED = {"rt_sigsuspend", "pause", "wait4", "waitid"}
# Which argument holds the timeout.
_TIMEOUT_POINTER = {"ppoll": 2, "select": 4, "pselect6": 4, "futex": 3, "rt_sigtimedwait": 2}
_TIMEOUT_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}


def name_in(line: bytes) -> str | None:
    """`line` is from /proc/PID/task/TID/syscall."""
    return _NAMES.get(int(line.split()[0]))


def obstacle(pid: int, line: bytes, memory: Memory) -> str | None:
    """Why time cannot jump past a wait that has published no deadline."""
    number, *arguments = (int(word, 0) for word in line.split())
    name = _NAMES.get(number)
    if name is None:
        return f"waits in system call {number}, whose end faultlab cannot foresee"
    if name in _UNTIMED:
        return None
    if name in _TIMEOUT_POINTER:
        is_timed = arguments[_TIMEOUT_POINTER[name]] != 0
    elif name in _TIMEOUT_MILLISECONDS:
        is_timed = ctypes.c_int(arguments[_TIMEOUT_MILLISECONDS[name]]).value >= 0
    else:
        return _obstacle_at(os.readlink(f"/proc/{pid}/fd/{arguments[0]}"), memory)
    return f"waits in {name} with a timeout that does not go through libc" if is_timed else None


def _obstacle_at(target: str, memory: Memory) -> str | None:
    if target.startswith("socket:["):
        has_timeout = memory.has_timeout(int(target[8:-1]))
        return "waits on a socket with SO_RCVTIMEO or SO_SNDTIMEO" if has_timeout else None
    return None if target.startswith(("pipe:", "anon_inode:")) else f"waits for {target}"
