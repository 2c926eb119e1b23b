"""Taps `open` and the functions of `os` that open, write, rename, remove or link a file, or make a folder."""

from __future__ import annotations

import functools
import io
import os
import pathlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import ObservedCall
from faultlab.protocol.events import WriteMode
from faultlab.rank.points.files import arrivals
from faultlab.rank.points.files.arrivals import OpenFile, absolute, arrive, note_closed, perform
from faultlab.rank.recording.recorder import Recorder

T = TypeVar("T")

_MODES: dict[str, WriteMode] = {"w": "truncate", "a": "append", "x": "create", "+": "update"}
_FLAGS: dict[int, WriteMode] = {os.O_EXCL: "create", os.O_TRUNC: "truncate", os.O_APPEND: "append"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def install() -> None:
    patch(io, "open", _open)
    patch(os, "open", _open_descriptor)
    patch(os, "write", _write)
    patch(os, "close", _close)
    patch(os, "sendfile", _copying(0, "out_fd", 3))
    if hasattr(os, "copy_file_range"):
        patch(os, "copy_file_range", _copying(1, "dst", 2))
    patch(os, "rename", _rename)
    patch(os, "replace", _rename)
    for name in ("remove", "unlink", "rmdir"):
        patch(os, name, functools.partial(_on_one_path, "remove:"))
    patch(os, "mkdir", functools.partial(_on_one_path, "mkdir:"))
    patch(os, "link", _link)
    patch(os, "symlink", _link)
    patch(os, "truncate", _truncate)


class _Builtin(functools.partial[Any]):
    """A tap that, like a builtin, pickles by name and stays unbound in `class A: remove = os.remove`."""

    __name__: str

    def __get__(self, instance: object, owner: type | None = None) -> _Builtin:
        return self

    def __reduce__(self) -> Any:
        return self.__name__


def patch(module: ModuleType, name: str, around: tap.Around) -> None:
    """Tap a function of `os` or `io` under all the names that it has."""
    original = getattr(module, name)
    tapped = functools.update_wrapper(_Builtin(tap.wrapped(original, around)), original)
    tap.replace(module, name, lambda _: tapped, aliases_in="")
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:  # shutil looks the function up in these sets.
            supported.add(tapped)
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 keeps its own references.
        for alias in [alias for alias, value in vars(accessor).items() if value is original]:
            setattr(accessor, alias, tapped)


def opened(recorder: Recorder, call: ObservedCall | None, open_it: Callable[[], T]) -> T:
    """Open a stream or a descriptor for writing with `open_it`, and follow it until it is closed."""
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
    if mode == "update" and (read := arrive(recorder, "read:", absolute(file))):
        # The program may only want to read the file. If that is missing, `stat` fails as `open` would.
        perform(recorder, read, lambda: on_behalf(os.stat)(os.fspath(file)))
    call = arrive(recorder, "write:", absolute(file), mode=mode, anywhere=True)
    return opened(recorder, call, lambda: original(*args, **kwargs))


def _of_descriptor(recorder: Recorder, stream: Any, mode: WriteMode | None) -> Any:
    """Follow a stream that wraps a descriptor. If `os.open` recorded the write, it is not recorded again."""
    if mode is None:
        return stream
    if file := arrivals.find(stream.fileno()):
        file.attach(stream)
        return stream
    call = arrive(recorder, "write:", absolute(stream.fileno()), mode=mode, anywhere=True)
    return opened(recorder, call, lambda: stream)


def _open_descriptor(recorder: Recorder, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    path = absolute(tap.argument(args, kwargs, 0, "path"), kwargs.get("dir_fd"))
    flags = tap.argument(args, kwargs, 1, "flags")

    def open_it() -> int:
        fd = original(*args, **kwargs)
        arrivals.forget(fd)
        return fd

    if path is None or not isinstance(flags, int) or flags & os.O_DIRECTORY or os.path.isdir(path):
        return open_it()
    if not flags & _WRITING:
        return perform(recorder, arrive(recorder, "read:", path), open_it)
    mode: WriteMode = next((mode for flag, mode in _FLAGS.items() if flags & flag), "update")
    return opened(recorder, arrive(recorder, "write:", path, mode=mode), open_it)


def _write(recorder: Recorder, original: Callable[..., int], fd: int, data: Any, /) -> int:
    file = arrivals.find(fd)
    return file.write(data) if file and file.is_counted else original(fd, data)


def _close(recorder: Recorder, original: Callable[..., None], /, fd: int) -> None:
    if file := arrivals.find(fd):
        file.note_closed()
        arrivals.forget(fd)
    original(fd)


def _copying(target_at: int, target_name: str, count_at: int) -> tap.Around:
    """Return a tap for a function with which shutil copies, given the positions of its arguments."""

    def around(recorder: Recorder, original: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
        def move(count: int) -> int:
            fewer, named = tap.with_argument(args, kwargs, count_at, "count", count)
            return original(*fewer, **named)

        file = arrivals.find(tap.argument(args, kwargs, target_at, target_name))
        if file and file.is_counted:
            return file.transfer(tap.argument(args, kwargs, count_at, "count"), move)
        return original(*args, **kwargs)

    return around


def _rename(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    old = absolute(tap.argument(args, kwargs, 0, "src"), kwargs.get("src_dir_fd"))
    new = absolute(tap.argument(args, kwargs, 1, "dst"), kwargs.get("dst_dir_fd"))
    call = arrive(recorder, "rename:", old, to=new) if new else None
    return perform(recorder, call, lambda: original(*args, **kwargs))


def _on_one_path(
    point: str, recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    path = absolute(tap.argument(args, kwargs, 0, "path"), kwargs.get("dir_fd"))
    return perform(recorder, arrive(recorder, point, path), lambda: original(*args, **kwargs))


def _link(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    path = absolute(tap.argument(args, kwargs, 1, "dst"), kwargs.get("dst_dir_fd", kwargs.get("dir_fd")))
    return perform(recorder, arrive(recorder, "write:", path, mode="link"), lambda: original(*args, **kwargs))


def _truncate(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    path = absolute(tap.argument(args, kwargs, 0, "path"))
    call = arrive(recorder, "write:", path, mode="update")
    perform(recorder, call, lambda: original(*args, **kwargs))
    note_closed(recorder, call, path)
