"""`write:GLOB`: opening a file for writing, and the moment at which so many bytes have reached it."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import io
import os
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.observe.observer import Call
from faultlab.protocol.plan import FaultPlan
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

_open_file = io.open


def install(recorder: Recorder, named: list[str]) -> None:
    _tap_opening()


@functools.cache
def _tap_opening() -> None:
    tap.patch(io, "open", _open, aliases_in="")
    builtins.open = io.open
    if accessor := getattr(importlib.import_module("pathlib"), "_NormalAccessor", None):  # Python 3.10
        accessor.open = staticmethod(io.open)
    imports.after(
        "torch", lambda: importlib.import_module("faultlab.c10d.taps.saves").install(_open_for_torch)
    )


def _arrive(recorder: Recorder, path: Any) -> Call | None:
    absolute = os.path.abspath(os.fsdecode(path))
    if absolute.startswith(("/dev/", "/proc/")) and not absolute.startswith("/dev/shm/"):
        return None
    return recorder.arrive("write:" + absolute.removeprefix(recorder.settings.workdir + os.sep))


def _open(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    file, mode = tap.argument(args, kwargs, 0, "file"), tap.argument(args, kwargs, 1, "mode")
    if not (isinstance(mode, str) and set(mode) & set("wax+")):
        return original(*args, **kwargs)
    if isinstance(file, str | bytes | os.PathLike) and not tap.argument(args, kwargs, 7, "opener"):
        return _opened(recorder, _arrive(recorder, file), lambda: original(*args, **kwargs))
    stream = original(*args, **kwargs)  # only the open file knows its name
    path = os.readlink(f"/proc/self/fd/{stream.fileno()}")
    return _opened(recorder, _arrive(recorder, path) if os.path.isabs(path) else None, lambda: stream)


def _open_for_torch(
    recorder: Recorder, path: Any, native: Callable[[], Any], through: Callable[[Any], Any]
) -> Any:
    """torch.save writes from C++, and is sent through a Python file only where bytes must be counted."""
    call = _arrive(recorder, path)
    if call and any(fault.bytes is not None for fault in call.faults):
        return through(_opened(recorder, call, lambda: _open_file(path, "wb")))
    return _opened(recorder, call, native)


def _opened(recorder: Recorder, call: Call | None, open_it: Callable[[], Any]) -> Any:
    if call is None:
        return open_it()
    counting = recorder.triggers.take_counting_bytes(call)
    stream = recorder.perform(call, open_it, waits=False)
    if counting:
        buffer = getattr(stream, "buffer", stream)
        raw = getattr(buffer, "raw", buffer)
        raw.write = _Counter(recorder, call, counting, raw.fileno()).write  # the buffer looks it up each time
    return stream


class _Counter:
    """Takes the place of a raw file's `write`, and stops at exactly each fault's number of bytes."""

    def __init__(self, recorder: Recorder, call: Call, faults: list[FaultPlan], fd: int) -> None:
        self._recorder, self._call, self._fd = recorder, call, fd
        self._faults = sorted(faults, key=lambda fault: fault.bytes or 0)
        self._written = 0
        self._fire_due()

    def write(self, data: Any) -> int:
        with memoryview(data) as whole, whole.cast("B") as view:
            done = 0
            while done < len(view):
                room = (self._faults[0].bytes or 0) - self._written if self._faults else len(view)
                count = os.write(self._fd, view[done : done + room])
                done, self._written = done + count, self._written + count
                self._fire_due()
            return done

    def _fire_due(self) -> None:
        while self._faults and (self._faults[0].bytes or 0) <= self._written:
            try:
                self._recorder.triggers.trigger(self._faults.pop(0), self._call)
            except BaseException:
                # A buffer writes its data again when it is closed. The file must stay torn.
                with contextlib.suppress(OSError), _open_file(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._fd, inheritable=False)
                raise
