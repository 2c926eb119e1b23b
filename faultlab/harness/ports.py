"""Free loopback ports that stay free."""

from __future__ import annotations

import socket

from faultlab.system.loopback import LOOPBACK


class Ports:
    """Each port stays bound here, without listening. The kernel then gives it to nobody who asks for
    any free port, while a server that names it and sets SO_REUSEADDR, as nearly all do, can listen on it.
    """

    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}
        self._numbers: dict[str, int] = {}

    @property
    def numbers(self) -> set[int]:
        return set(self._numbers.values())

    def get(self, name: str) -> int:
        if name not in self._numbers:
            holder = self._held[name] = socket.socket()
            holder.bind((LOOPBACK, 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._numbers[name] = holder.getsockname()[1]
        return self._numbers[name]

    def let_go(self, name: str) -> None:
        """For a server that may not set SO_REUSEADDR, just before it starts."""
        if holder := self._held.pop(name, None):
            holder.close()

    def close(self) -> None:
        for name in list(self._held):
            self.let_go(name)
