"""`open` and `os.open`, and the functions that write to a descriptor."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

from faultlab.observe import tap
from faultlab.observe.observer import Call
from faultlab.protocol.events import WriteMode
from faultlab.rank.points.files import functions, open_files
from faultlab.rank.points.files.arrivals import absolute, arrive, perform
from faultlab.rank.points.files.open_files import OpenFile
from faultlab.rank.recording.recorder import Recorder

T = TypeVar("T")

_MODES: dict[str, WriteMode] = {"w": "truncate", "a": "append", "x": "create", "+": "update"}
_FLAGS: dict[int, WriteMode] = {os.O_EXCL: "create", os.O_TRUNC: "truncate", os.O_APPEND: "append"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def install() -> None:
    functions.patch(io, "open", _open)
    functions.patch(os, "open", _open_descriptor)
    functions.patch(os, "write", _write)
    functions.patch(os, "close", _close)
    functions.patch(os, "sendfile", _copying(0, "out_fd", 3))
    if hasattr(os, "copy_file_range"):
        functions.patch(os, "copy_file_range", _copying(1, "dst", 2))


def opened(recorder: Recorder, call: Call | None, open_it: Callable[[], T]) -> T:
    """Opens a stream or a descriptor for writing."""
    if call is None:
        return open_it()

    def open_and_follow() -> tuple[T, OpenFile]:
        handle: Any = open_it()
        file = OpenFile(recorder, call, handle if isinstance(handle, int) else handle.fileno())
        if not isinstance(handle, int):
            file.attach(handle)
        return handle, file

    handle, file = perform(recorder, call, open_and_follow)
    file.fire_due()
    return handle


def _open(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    file, letters = tap.argument(args, kwargs, 0, "file"), str(tap.argument(args, kwargs, 1, "mode") or "r")
    mode = next((mode for letter, mode in _MODES.items() if letter in letters), None)
    if isinstance(file, int) or tap.argument(args, kwargs, 7, "opener"):
        return _of_descriptor(recorder, original(*args, **kwargs), mode)
    if mode is None:
        return perform(recorder, arrive(recorder, "read:", absolute(file)), lambda: original(*args, **kwargs))
    call = arrive(recorder, "write:", absolute(file), mode=mode, anywhere=True)
    return opened(recorder, call, lambda: original(*args, **kwargs))


def _of_descriptor(recorder: Recorder, stream: Any, mode: WriteMode | None) -> Any:
    """It is no second arrival if `os.open` was one."""
    if mode is None:
        return stream
    if file := open_files.find(stream.fileno()):
        file.attach(stream)
        return stream
    call = arrive(recorder, "write:", absolute(stream.fileno()), mode=mode, anywhere=True)
    return opened(recorder, call, lambda: stream)


def _open_descriptor(recorder: Recorder, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    path = absolute(tap.argument(args, kwargs, 0, "path"), kwargs.get("dir_fd"))
    flags = tap.argument(args, kwargs, 1, "flags")

    def open_it() -> int:
        open_files.forget(fd := original(*args, **kwargs))
        return fd

    if path is None or not isinstance(flags, int) or flags & os.O_DIRECTORY or os.path.isdir(path):
        return open_it()
    if not flags & _WRITING:
        return perform(recorder, arrive(recorder, "read:", path), open_it)
    mode: WriteMode = next((mode for flag, mode in _FLAGS.items() if flags & flag), "update")
    return opened(recorder, arrive(recorder, "write:", path, mode=mode), open_it)


def _write(recorder: Recorder, original: Callable[..., int], fd: int, data: Any, /) -> int:
    file = open_files.find(fd)
    return file.write(data) if file and file.is_counted else original(fd, data)


def _close(recorder: Recorder, original: Callable[..., None], /, fd: int) -> None:
    if file := open_files.find(fd):
        file.note_closed()
        open_files.forget(fd)
    original(fd)


def _copying(target_at: int, target_name: str, count_at: int) -> tap.Around:
    """shutil copies with these."""

    def around(recorder: Recorder, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        def move(count: int) -> int:
            fewer, named = tap.with_argument(args, kwargs, count_at, "count", count)
            return original(*fewer, **named)

        file = open_files.find(tap.argument(args, kwargs, target_at, target_name))
        if file and file.is_counted:
            return file.transfer(tap.argument(args, kwargs, count_at, "count"), move)
        return original(*args, **kwargs)

    return around
