"""The loop that the keeper and a warm parent share. It serves requests, and reports when children end."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable

from faultlab.protocol.wire import Message, Wire


class Reaper:
    """Answers each request with a `started` message, and sends `exited` for every child, even if adopted."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller = select.poll()  # `select.select` refuses descriptors from 1,024 up.
        self._watched: dict[int, Callable[[int], object]] = {}
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def watch(self, fd: int, on_ready: Callable[[int], object]) -> None:
        """While serving, call `on_ready` with the events of `poll` whenever `fd` has any."""
        self._watched[fd] = on_ready
        self._poller.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        del self._watched[fd]
        self._poller.unregister(fd)

    def serve(self, start: Callable[[Message], Message], until: int | None = None) -> None:
        """Answer requests with `start`, until the harness hangs up or `until` becomes readable."""
        for fd in (self._wire.fileno(), self._wake, until):
            if fd is not None:
                self._poller.register(fd, select.POLLIN)
        try:
            while until not in (ready := dict(self._poller.poll())):
                for fd in ready.keys() & self._watched.keys():
                    self._watched[fd](ready[fd])
                if self._wake in ready:
                    os.read(self._wake, 4096)
                    self._report()
                if self._wire.fileno() in ready:
                    for request in self._wire.read():
                        self._wire.send(started=start(request))
        except (EOFError, ConnectionError):
            return

    def forget(self) -> None:
        """Undo, in a forked child, everything that the reaper has set up."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._wake)
        os.close(self._waker)
        self._wire.close()

    def _report(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._wire.send(exited=ended[0], status=ended[1], t=time.monotonic())
        except ChildProcessError:
            return
