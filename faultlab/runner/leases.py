"""Stops a run before it writes to a linked file, whatever language the writer is in.

While a read lease is held, the kernel makes any process that opens the file for writing wait. The owner of a
file can take one without privileges.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

_MOST_LEASES = 256  # each takes a descriptor
_POLL_S = 0.05  # the kernel announces a writer only by a signal, which a thread cannot handle


class Leases:
    """Close it only once the run's processes are gone, as that lets a waiting writer go on."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._held: dict[str, int] = {}
        self.unguarded = [path for path in paths if os.access(path, os.W_OK) and not self._take(path)]

    def _take(self, path: str) -> bool:
        if len(self._held) == _MOST_LEASES:
            return False
        with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            undo.callback(os.close, fd)
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # it is ignored, whereas SIGIO would be fatal
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._held[path] = fd
            undo.pop_all()
        return path in self._held

    def wanted(self) -> list[str]:
        """The files that some process is waiting to write."""
        return [path for path, fd in self._held.items() if fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK]

    @contextlib.contextmanager
    def watched(self, on_writer: Callable[[], object]) -> Iterator[None]:
        """Calls back from another thread, at most once."""
        over = threading.Event()

        def watch() -> None:
            while self._held and not over.wait(_POLL_S):
                if self.wanted():
                    on_writer()
                    return

        thread = threading.Thread(target=watch, name="faultlab-leases", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
