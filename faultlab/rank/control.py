"""Sends requests to the harness, and keeps faultlab's descriptors out of the program's way.

A request goes over a Unix socket, never through the store or the group, which a fault may have broken. Each
request opens a new connection, because the program may close any descriptor that stays open.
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


def dial(folder: str) -> wire.Wire:
    connection = socket.socket(fileno=moved_high(socket.socket(socket.AF_UNIX).detach()))
    return wire.connect(os.path.join(folder, CONTROL_SOCKET), connection)


def ask(folder: str, request: str, /, **fields: Any) -> wire.Message:
    """Send a request, and return the harness's answer. The answer is empty if the launch is over."""
    try:
        connection = dial(folder)
    except OSError:
        return {}
    try:
        connection.send(ask=request, **fields)
        return connection.reply()
    except (EOFError, ConnectionError):
        return {}
    finally:
        with contextlib.suppress(OSError):
            connection.close()


def moved_high(fd: int) -> int:
    """Move a descriptor to a high number if possible, and return its number.

    If the program closes a low number, one of its own files soon gets it, and faultlab would write there.
    """
    floor = min(900, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 7 // 8)
    try:
        high: int = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor)
    except OSError:
        return fd
    os.close(fd)
    return high


def open_to_append(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC, 0o600)
