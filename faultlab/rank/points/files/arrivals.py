"""Records the program's file operations, and follows each file that is open for writing.

`arrive` ignores what Python and faultlab do for themselves, such as imports, and `perform` then runs the
operation. An `OpenFile` records when the file is closed. If a fault has `bytes`, it also splits the writes,
so that the fault fires when exactly that many bytes are in the file.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import os
import sys
import sysconfig
import weakref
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
# The frozen modules have their other names until `importlib` itself is imported.
_IMPORTLIB = ("importlib", "_frozen_importlib")
_COMPILERS = ("torch._inductor", "torch._functorch", "torch.utils.cpp_extension", "triton", "numba")

_open, _write, _close = os.open, on_behalf(os.write), os.close  # These stay untapped.
_by_fd: dict[int, OpenFile] = {}
# On a simulated node, `look_ups` sets this. It runs each operation.
on_node: Callable[[Recorder, ObservedCall, Callable[[], Any]], Any] | None = None


def absolute(given: object, folder_fd: int | None = None) -> str | None:
    """Return the path that an argument names, or None if it names no file, so that the operation fails."""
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
    """Record the start of a file operation, unless it is not the program's.

    With `anywhere`, the operation counts even among Python's own files, and during an import.
    """
    if path is None or (path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")):
        return None
    if not anywhere and all(is_incidental(recorder, point, name) for name in (path, to) if name):
        return None
    settings = recorder.settings
    name, new_name = settings.name_of(path), to and settings.name_of(to)
    modules = [module for module, _ in _library_frames()]
    is_importlibs = point == "read:" and any(module.startswith(_IMPORTLIB) for module in modules)
    facts = {
        "to": new_name,
        "mode": mode,
        "compiler": any(module.startswith(_COMPILERS) for module in modules),
        "importlib": is_importlibs,
        # The name is that of the user's file, but the operation is on the run's private copy.
        "copy": os.path.isabs(new_name or name) and (new_name or name) != (to or path),
        "cache": point != "read:"
        and bool(settings.caches and innermost(os.path.realpath(to or path), settings.caches)),
    }
    detail = {key: value for key, value in facts.items() if value}
    if call := recorder.arrive(point + name, lambda: detail, (mode, new_name, is_importlibs), to=new_name):
        call.paths = (path, to) if to else (path,)
    return call


def perform(recorder: Recorder, call: ObservedCall | None, work: Callable[[], T]) -> T:
    """Run an operation with the faults that are due at it, and record its error if it fails."""
    if call is None:
        return work()

    def noting_failure() -> T:
        try:
            return on_node(recorder, call, work) if on_node else work()
        except Exception as error:
            name = errno.errorcode.get(getattr(error, "errno", None) or 0, type(error).__name__)
            recorder.emit(events.FileFailed, call=call.n, error=name)
            raise

    return recorder.perform(call, noting_failure, waits=False)


def note_closed(recorder: Recorder, call: ObservedCall | None, file: int | str | None) -> None:
    """Record the size of a file that has been written and, if the run records state, its content."""
    if call is None or file is None:
        return
    try:
        size = os.stat(file).st_size
    except OSError:  # Another rank has moved the file already.
        size = None
    recorder.emit(events.FileClosed, call=call.n, size=size)
    if recorder.settings.state:
        library.current.record_content(
            recorder, call, f"/proc/self/fd/{file}" if isinstance(file, int) else file
        )
    if recorder.gate:
        recorder.gate.files_written += 1


def follow_mapping(
    recorder: Recorder, call: ObservedCall | None, path: str, mapping: object
) -> Callable[[], None]:
    """Record a mapped file's content again when `mapping` is dropped, or the process exits.

    A write through a mapping makes no call. The function that is returned records the content at once.
    """
    if call is None or not recorder.settings.state:
        return lambda: None
    try:
        fd = _open(path, os.O_PATH)  # This follows the file if it is renamed.
    except OSError:  # Another rank has moved the file already.
        return lambda: None

    def record() -> None:
        if tap.observer is recorder:
            library.current.record_content(recorder, call, f"/proc/self/fd/{fd}")

    def finish() -> None:
        record()
        _close(fd)

    weakref.finalize(mapping, tap.guarded(finish))
    return record


def latest_write(path: str | None) -> ObservedCall | None:
    """Return the call with which this process last opened a file for writing."""
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    calls = [file._call for file in list(_by_fd.values()) if file._identity == (status.st_dev, status.st_ino)]
    return max(calls, key=lambda call: call.n, default=None)


def is_within_call(*functions: tuple[str, str]) -> bool:
    """Return whether one of these functions, each given as a module and a name, led here by itself."""
    return any(frame in functions for frame in _library_frames())


def is_incidental(recorder: Recorder, point: str, path: str) -> bool:
    """Return whether Python, an import or faultlab does this operation for itself."""
    plan, name = recorder.plan, recorder.settings.name_of(path)
    is_inside = not name.startswith((os.sep, TEMPORARY_NAME))
    parts = name.split(os.sep)
    is_faultlabs = (
        is_within(name, os.path.dirname(plan.folder))
        or is_within(path, plan.folder)
        or path.startswith(plan.files + ".")
    )
    if is_faultlabs or not _INSTALLED.isdisjoint(parts):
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
    """Yield the module and function of each frame between here and the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame and not sites.is_users(frame.f_code.co_filename):
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name
        frame = frame.f_back


class OpenFile:
    """A descriptor that is open for writing. This holds no stream, as that would delay its closing."""

    def __init__(self, recorder: Recorder, call: ObservedCall, fd: int) -> None:
        self._recorder, self._call, self._fd = recorder, call, fd
        self._identity = _identity(fd)
        self._faults = sorted(recorder.triggers.take_counting_bytes(call), key=lambda f: f.bytes or 0)
        self._failure: BaseException | None = None
        self.is_counted = bool(self._faults)
        self._began_empty = self.is_counted and not os.fstat(fd).st_size
        self.written = 0
        _by_fd[fd] = self

    def attach(self, stream: Any) -> None:
        """Tap the raw file below a stream.

        This works because a buffer looks its raw file's methods up on each call, and calls `flush` only when
        it closes that file.
        """
        buffer = getattr(stream, "buffer", stream)
        raw = getattr(buffer, "raw", buffer)
        raw.flush = tap.guarded(self.finish)
        if self.is_counted:
            # The method holds its file, or `open(path, "wb", 0).write(data)` would close it first.
            raw.write = MethodType(tap.guarded(lambda _, data: self.write(data), type(raw).write), raw)

    def finish(self) -> None:
        """Record that the file is being closed. If native code has written past a fault, cut the file there.

        Such code, as in PIL and NumPy, takes the descriptor from the stream.
        """
        try:
            is_own = tap.observer is self._recorder and find(self._fd) is self
            if self._faults and self._began_empty and is_own and not self._failure:
                due, effect = self._faults[0].bytes or 0, self._faults[0].effect
                if self.written < due <= os.fstat(self._fd).st_size:
                    if effect.ends_process or effect.raises or effect.fails_call:
                        os.ftruncate(self._fd, due)
                    self.written = due
                    self.fire_due()
        finally:
            self.note_closed()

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
        """Write up to the next fault. `move(n)` writes at most n bytes, and returns how many it wrote."""
        if self._failure:
            raise copy.copy(self._failure)
        self.fire_due()
        count = move(min(wanted, (self._faults[0].bytes or 0) - self.written) if self._faults else wanted)
        self.written += count
        self.fire_due()
        return count

    def fire_due(self) -> None:
        """Fire the faults whose number of bytes has been written."""
        while (
            self._faults and (self._faults[0].bytes or 0) <= self.written and tap.observer is self._recorder
        ):
            fault = self._faults.pop(0)
            try:
                self._recorder.triggers.trigger(fault, self._call)
            except BaseException as error:
                if fault.effect.fails_call:
                    # The disk stays full for this file. A copy of the error holds no frames.
                    self._failure = copy.copy(error)
                else:
                    self._tear()
                raise

    def _tear(self) -> None:
        """Point the descriptor at /dev/null, or a buffer would complete the file when it is closed."""
        self.note_closed()
        with contextlib.suppress(OSError):
            nowhere = _open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._fd, inheritable=False)
            _close(nowhere)


def find(fd: object) -> OpenFile | None:
    """Return the open file with this descriptor, unless the descriptor has been reused since."""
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
