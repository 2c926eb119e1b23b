"""A file that is open for writing: the moment at which so many bytes have reached it, and its closing."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable
from types import MethodType
from typing import Any

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import Call
from faultlab.rank.points.files.arrivals import note_closed
from faultlab.rank.recording.recorder import Recorder

_open, _write, _close = os.open, on_behalf(os.write), os.close

_by_fd: dict[int, OpenFile] = {}


class OpenFile:
    """It holds no stream, which would then be closed later than it is without faultlab."""

    def __init__(self, recorder: Recorder, call: Call, fd: int) -> None:
        self._recorder, self._call, self._fd = recorder, call, fd
        self._identity = _identity(fd)
        self._faults = sorted(recorder.triggers.take_counting_bytes(call), key=lambda f: f.bytes or 0)
        self._failure: BaseException | None = None
        self.is_counted = bool(self._faults)
        self.written = 0
        _by_fd[fd] = self

    def attach(self, stream: Any) -> None:
        """A buffer looks these methods up each time, and flushes its raw file only by closing it."""
        buffer = getattr(stream, "buffer", stream)
        raw = getattr(buffer, "raw", buffer)
        raw.flush = tap.guarded(self.note_closed)
        if self.is_counted:
            # The method holds its file, or `open(path, "wb", 0).write(data)` would close it first.
            raw.write = MethodType(tap.guarded(lambda _, data: self.write(data), type(raw).write), raw)

    def note_closed(self) -> None:
        if tap.observer is self._recorder and find(self._fd) is self:
            note_closed(self._recorder, self._call, self._fd)

    def write(self, data: Any) -> int:
        with memoryview(data) as whole, whole.cast("B") as view:
            done = 0
            while done < len(view):
                done += self.transfer(len(view) - done, functools.partial(self._write_part, view, done))
            return done

    def _write_part(self, view: memoryview, start: int, count: int) -> int:
        with view[start : start + count] as part:
            return _write(self._fd, part)

    def transfer(self, wanted: int, move: Callable[[int], int]) -> int:
        """`move` puts at most so many bytes into the file, and says how many."""
        if self._failure:
            raise copy.copy(self._failure)
        self.fire_due()
        count = move(min(wanted, (self._faults[0].bytes or 0) - self.written) if self._faults else wanted)
        self.written += count
        self.fire_due()
        return count

    def fire_due(self) -> None:
        while (
            self._faults and (self._faults[0].bytes or 0) <= self.written and tap.observer is self._recorder
        ):
            fault = self._faults.pop(0)
            try:
                self._recorder.triggers.trigger(fault, self._call)
            except BaseException as error:
                if fault.effect.fails_call:
                    self._failure = copy.copy(error)  # without its frames. The disk stays full for this file
                else:
                    self._tear()
                raise

    def _tear(self) -> None:
        """A buffer writes its data again when it is closed. The file must stay torn."""
        self.note_closed()
        with contextlib.suppress(OSError):
            nowhere = _open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._fd, inheritable=False)
            _close(nowhere)


def find(fd: object) -> OpenFile | None:
    """The descriptor may have been closed, and used again for something else."""
    file = _by_fd.get(fd) if isinstance(fd, int) else None
    return file if file and file._identity == _identity(file._fd) else None


def forget(fd: int) -> None:
    _by_fd.pop(fd, None)


def _identity(fd: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino
