"""The relay's epoll loop. It is edge-triggered, so a socket that a fault holds back costs nothing."""

from __future__ import annotations

import math
import select
import socket
from collections.abc import Callable

_CHANGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_LONGEST_WAIT_S = 3600.0


class Poller:
    def __init__(self, *plain_fds: int) -> None:
        """`plain_fds` have no callback: `wait` returns them among the descriptors that are ready."""
        self._epoll = select.epoll()
        self._plain_fds = plain_fds
        for fd in plain_fds:
            self._epoll.register(fd, select.EPOLLIN)
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, watched: socket.socket, on_change: Callable[[], object]) -> None:
        """Until it is closed. Watching it again replaces the callback."""
        self._callbacks[watched.fileno()] = on_change
        try:
            self._epoll.register(watched, _CHANGES)
        except FileExistsError:
            self._epoll.modify(watched, _CHANGES)

    def wait(self, wait_s: float) -> list[int]:
        if 0 < wait_s < math.inf:  # epoll's own timeout counts in whole milliseconds
            select.select([self._epoll], [], [], min(wait_s, _LONGEST_WAIT_S))
        ready = [fd for fd, _ in self._epoll.poll(None if wait_s == math.inf else 0)]
        for callback in [self._callbacks[fd] for fd in ready if fd not in self._plain_fds]:
            callback()
        return ready
