"""Asking the harness. It never goes through the store or the group, and keeps no connection open."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any

from faultlab.protocol import wire
from faultlab.protocol.plan import CONTROL_SOCKET
from faultlab.rank.descriptors import moved_high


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
