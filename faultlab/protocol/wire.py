"""Sends JSON messages, one on each line, over Unix sockets in a private folder."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]


def encode(value: object) -> bytes:
    """Return a value as a line of JSON. A dataclass becomes an object with its fields."""
    return json.dumps(value, default=vars).encode() + b"\n"


class Wire:
    """One end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        self.socket.sendall(encode(message), socket.MSG_NOSIGNAL)

    def read(self) -> list[Message]:
        """Read once, and return the messages that are now complete. Raise EOFError if the peer has gone."""
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def reply(self) -> Message:
        """Block until the answer arrives. Call this only when exactly one message is expected."""
        while not (messages := self.read()):
            pass
        return messages[0]

    def close(self) -> None:
        self.socket.close()


def listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    _with_short_path(path, listener.bind)
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(path: str, connection: socket.socket | None = None) -> Wire:
    connection = connection or socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # The program may have set a default timeout.
        # If a signal interrupts `connect`, Python reports success although a Unix socket is not connected.
        while not _is_connected(connection):
            _with_short_path(path, connection.connect)
    except BaseException:
        connection.close()
        raise
    return Wire(connection)


def _is_connected(connection: socket.socket) -> bool:
    try:
        connection.getpeername()
    except OSError:
        return False
    return True


def _with_short_path(path: str, use: Callable[[str], None]) -> None:
    """Call `use` with a short alias of `path`, because a socket's address holds only 108 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)
