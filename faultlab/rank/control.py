"""Descriptors that survive a program which closes them all, or at least never become the program's.

Asking the harness. It never goes through the store or the group, and keeps no connection open.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import socket
from typing import Any

from faultlab.protocol import wire
from faultlab.protocol.plan import CONTROL_SOCKET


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


def dial(folder: str) -> wire.Wire:
    connection = socket.socket(fileno=moved_high(socket.socket(socket.AF_UNIX).detach()))
    return wire.connect(os.path.join(folder, CONTROL_SOCKET), connection)


def ask(folder: str, request: str, /, **fields: Any) -> wire.Message:
    """The answer, which is empty if the launch is over."""
    try:
        line = dial(folder)
    except OSError:
        return {}
    try:
        line.send(ask=request, **fields)
        return line.reply()
    except (EOFError, ConnectionError):
        return {}
    finally:
        with contextlib.suppress(OSError):
            line.close()
