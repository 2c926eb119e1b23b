"""The relay's way to wait. Sockets are watched for changes, so one that a fault holds costs nothing."""

from __future__ import annotations

import select
import socket
from collections.abc import Callable

_CHANGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, watched: socket.socket, on_change: Callable[[], object]) -> None:
        """Until it is closed. Watching it again replaces the callback."""
        self._callbacks[watched.fileno()] = on_change
        try:
            self._epoll.register(watched, _CHANGES)
        except FileExistsError:
            self._epoll.modify(watched, _CHANGES)

    def wait(self, others: list[int], wait_s: float) -> list[int]:
        """Calls back for what has changed, and returns those of `others` that are readable."""
        # epoll's own timeout counts in whole milliseconds.
        ready = select.select([self._epoll.fileno(), *others], [], [], max(wait_s, 0))[0]
        for callback in [self._callbacks[fd] for fd, _ in self._epoll.poll(0)]:
            callback()
        return ready
