"""Writes a run's history.jsonl, from the harness's own events and from the spool of each process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec

from faultlab.history.reader import HISTORY_FILE
from faultlab.protocol import events

P = ParamSpec("P")
_CHUNK_BYTES = 1 << 16


class Journal:
    def __init__(self, folder: Path) -> None:
        self._file = (folder / HISTORY_FILE).open("ab")
        self.now: Callable[[], float] = time.monotonic  # Each launch replaces this with its own clock.
        self._spools: dict[str, int] = {}  # How many bytes have been copied, by path.
        self._file.write(b'{"e":"history","version":%d}\n' % events.HISTORY_VERSION)

    def emit(self, kind: Callable[P, object], /, *_: P.args, **fields: P.kwargs) -> None:
        """Write an event of the harness. Its time is now, unless the field `t` gives another."""
        t = fields.pop("t", None)
        self._file.write(events.line(kind, t if isinstance(t, float) else self.now(), fields))

    def follow(self, spool: str) -> None:
        self._spools[spool] = 0

    def drain(self) -> bool:
        """Copy what the processes have written since the last call, and return whether there was anything."""
        copied = [self._copy(spool) for spool in self._spools]
        self._file.flush()
        return any(copied)

    def end_launch(self) -> None:
        self.drain()
        self._spools.clear()

    def close(self) -> None:
        self._file.close()

    def _copy(self, spool: str) -> bool:
        """Copy the new lines of a spool. Its unwritten part is zeros, and its last line may be unfinished."""
        start, size = self._spools[spool], _CHUNK_BYTES
        try:
            fd = os.open(spool, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            while True:
                written = os.pread(fd, size, self._spools[spool]).partition(b"\0")[0]
                whole = written[: written.rfind(b"\n") + 1]
                self._file.write(b"\n".join([*filter(None, whole.split(b"\n")), b""]))
                self._spools[spool] += len(whole)
                if len(written) < size:
                    return self._spools[spool] > start
                size = _CHUNK_BYTES if whole else size * 2
        finally:
            os.close(fd)
