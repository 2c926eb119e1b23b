"""The file to which a process writes its events. It is mapped into memory, one window at a time.

A write costs no system call, needs no descriptor, and survives a SIGKILL in the next moment. The harness
reads up to the first zero byte, so a full window is padded with newlines.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import threading
from collections.abc import Callable

_WINDOW_BYTES = 64 << 10
_MAP_FIXED = 0x10

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


def map_file(path: str, offset: int, size: int, address: int | None = None) -> int:
    """Map part of a file, over the memory at `address` if that is given, and return the address."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
    try:
        os.posix_fallocate(fd, offset, size)  # Otherwise a full disk would show as SIGBUS.
        flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0)
        mapped: int = _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    finally:
        os.close(fd)
    if mapped == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    return mapped


class Spool:
    """Any thread or signal handler may write, because `mmap.write` never releases the GIL."""

    def __init__(self, path: str, on_failure: Callable[[OSError], object]) -> None:
        self._path, self._on_failure = path, on_failure
        self._lock = threading.RLock()
        self._window, self._end = self._window_at(0, _WINDOW_BYTES), _WINDOW_BYTES

    def write(self, line: bytes) -> None:
        window = self._window
        try:
            window.write(line)
        except ValueError:
            self._next_window(window, math.ceil(len(line) / _WINDOW_BYTES) * _WINDOW_BYTES)
            self.write(line)

    def _next_window(self, full: mmap.mmap, size: int) -> None:
        # A signal handler may write or raise after any call here, so the state changes in one assignment.
        with self._lock:
            while full.tell() < len(full):
                with contextlib.suppress(ValueError):  # Another thread's shorter line has just fitted.
                    full.write(b"\n" * (len(full) - full.tell()))
            if self._window is full:
                window = self._window_at(self._end, size)
                if self._window is full:
                    self._window, self._end = window, self._end + size

    def _window_at(self, offset: int, size: int) -> mmap.mmap:
        # Python's own file mapping keeps a descriptor, so the file is laid over an anonymous one.
        window = mmap.mmap(-1, size)
        try:
            map_file(self._path, offset, size, ctypes.addressof(ctypes.c_char.from_buffer(window)))
        except OSError as error:
            self._on_failure(error)
        return window
