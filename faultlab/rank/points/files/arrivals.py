"""Which file operations are the program's, and recording one.

A file that is open for writing: the moment at which so many bytes have reached it, and its closing.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import FrameType, MethodType
from typing import Any, TypeVar

from faultlab.observe import library, sites, tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import ObservedCall
from faultlab.protocol import events
from faultlab.rank.recording.recorder import Recorder
from faultlab.sandbox.paths import BYTECODE, TEMPORARY_NAME, innermost, is_within

T = TypeVar("T")

_SYSTEM = ("/sys/", "/etc/", "/usr/lib/", "/usr/lib64/", "/usr/share/", sysconfig.get_path("stdlib") + os.sep)
_INSTALLED = frozenset({BYTECODE, "site-packages", "dist-packages"})
_CODE = (".py", ".pyc", ".pyi", ".so")
_METADATA = (".egg-info", ".dist-info")
_NOT_THE_PROGRAM = ("coverage.", "importlib.metadata", "zipimport")
_COMPILERS = ("torch._inductor", "torch._functorch", "torch.utils.cpp_extension", "triton", "numba")


def absolute(given: object, folder_fd: int | None = None) -> str | None:
    """None for what names no file, which the operation itself then refuses."""
    try:
        if isinstance(given, int):
            path = os.readlink(f"/proc/self/fd/{given}")
            return path if os.path.isabs(path) and not path.endswith(" (deleted)") else None
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        folder = "" if folder_fd is None else os.readlink(f"/proc/self/fd/{folder_fd}")
        return os.path.abspath(os.path.join(folder, os.fsdecode(given)))
    except OSError:
        return None


def arrive(
    recorder: Recorder,
    point: str,
    path: str | None,
    *,
    mode: events.WriteMode | None = None,
    to: str | None = None,
    anywhere: bool = False,
) -> ObservedCall | None:
    """With `anywhere`, it counts even among Python's own files, and during an import."""
    if path is None or (path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")):
        return None
    if not anywhere and all(_is_incidental(recorder, point, name) for name in (path, to) if name):
        return None
    settings = recorder.settings
    name, new_name = settings.name_of(path), to and settings.name_of(to)
    facts = {
        "to": new_name,
        "mode": mode,
        "compiler": any(module.startswith(_COMPILERS) for module, _ in _library_frames()),
        # Its name is that of the user's file, but this is the run's private copy of it.
        "copy": os.path.isabs(new_name or name) and (new_name or name) != (to or path),
        "cache": point != "read:"
        and bool(settings.caches and innermost(os.path.realpath(to or path), settings.caches)),
    }
    detail = {key: value for key, value in facts.items() if value}
    return recorder.arrive(point + name, lambda: detail, (mode, new_name), to=new_name)


def perform(recorder: Recorder, call: ObservedCall | None, work: Callable[[], T]) -> T:
    if call is None:
        return work()

    def noting_failure() -> T:
        try:
            return work()
        except Exception as error:
            note_failure(recorder, call, error)
            raise

    return recorder.perform(call, noting_failure, waits=False)


def note_failure(recorder: Recorder, call: ObservedCall, error: Exception) -> None:
    name = errno.errorcode.get(getattr(error, "errno", None) or 0, type(error).__name__)
    recorder.emit(events.FileFailed, call=call.n, error=name)


def note_closed(recorder: Recorder, call: ObservedCall | None, file: int | str | None) -> None:
    if call is None or file is None:
        return
    try:
        size = os.stat(file).st_size
    except OSError:  # another rank has moved it already
        size = None
    recorder.emit(events.FileClosed, call=call.n, size=size)
    if recorder.settings.state:
        library.current.record_content(
            recorder, call, f"/proc/self/fd/{file}" if isinstance(file, int) else file
        )


def _is_incidental(recorder: Recorder, point: str, path: str) -> bool:
    """What Python, an import or faultlab does for itself."""
    plan, name = recorder.plan, recorder.settings.name_of(path)
    is_inside = not name.startswith((os.sep, TEMPORARY_NAME))
    parts = name.split(os.sep)
    is_own = is_within(name, os.path.dirname(plan.folder)) or path.startswith(plan.files + ".")
    if is_own or not _INSTALLED.isdisjoint(parts):
        return True
    if point == "read:" and (path.endswith(_CODE) or any(part.endswith(_METADATA) for part in parts)):
        return True
    if not is_inside and name.startswith(_SYSTEM):
        return True
    for module, function in _library_frames():
        if module.startswith(_NOT_THE_PROGRAM) or function == "_get_default_tempdir":
            return True
        if function == "_find_and_load" and not is_inside:
            return True
    return False


def _library_frames() -> Iterator[tuple[str, str]]:
    """The module and function of each frame between here and the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame and not sites.is_users(frame.f_code.co_filename):
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name
        frame = frame.f_back


_open, _write, _close = os.open, on_behalf(os.write), os.close

_by_fd: dict[int, OpenFile] = {}


class OpenFile:
    """It holds no stream, which would then be closed later than it is without faultlab."""

    def __init__(self, recorder: Recorder, call: ObservedCall, fd: int) -> None:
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
