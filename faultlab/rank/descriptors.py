"""Descriptors that survive a program which closes them all, or at least never become the program's."""

from __future__ import annotations

import fcntl
import os
import resource


def moved_high(fd: int) -> int:
    """Once closed, a low number is soon given to one of the program's files. A high one is not."""
    floor = min(900, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 7 // 8)
    try:
        high: int = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor)
    except OSError:
        return fd
    os.close(fd)
    return high


def open_to_append(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC, 0o600)
