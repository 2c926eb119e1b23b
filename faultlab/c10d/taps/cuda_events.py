"""Tells how far an operation that is queued on a stream has got, with CUDA events or else by its Work.

The events come straight from the driver. torch's own events hold the GIL, and both recording and querying can
block while a stream is stuck. That would stop the thread that is to abort the group.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from faultlab.observe.observer import Progress

_NOT_READY = 600
_WITHOUT_TIMING = 2
_RELAXED_CAPTURE = 2
_SUCCESS = 0  # This is a value of torch's WorkResult.

Marker = Callable[[], bool]  # A marker tells whether the stream has got there.

# Reached events are kept by device and reused, because destroying one can block too.
_spare: dict[int, list[ctypes.c_void_p]] = {}
# These are the originals. The taps would take calls of them for the program's.
_is_completed, _wait, _is_done = native.Work.is_completed, native.Work.wait, torch._C.Future.done


class DriverError(Exception):
    """A call to the CUDA driver has failed."""


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def current_stream(device: torch.device) -> tuple[int, int] | None:
    """Return the device's index and the stream's handle, or None while a graph is being captured."""
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return None
        stream = torch.cuda.current_stream()
    return stream.device_index, stream.cuda_stream


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object, allowed: int = 0) -> int:
    status: int = getattr(_driver(), name)(*arguments)
    if status not in (0, allowed):
        raise DriverError(f"{name} gave CUDA error {status}")
    return status


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@contextlib.contextmanager
def outside_captures() -> Iterator[None]:
    """Keep the calls in this block from invalidating a graph that another thread is capturing."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


class Event:
    """Marks the present end of a stream's queue."""

    def __init__(self, index: int, stream: int) -> None:
        self._spare = _spare.setdefault(index, [])
        with _on_device(index), outside_captures():
            try:
                self._handle = self._spare.pop()
            except IndexError:
                self._handle = ctypes.c_void_p()
                _call("cuEventCreate", ctypes.byref(self._handle), _WITHOUT_TIMING)
            _call("cuEventRecord", self._handle, ctypes.c_void_p(stream))

    def is_reached(self) -> bool:
        """Return whether the stream has got here. Once it has, the handle is reused, so do not ask again."""
        with outside_captures():
            if _call("cuEventQuery", self._handle, allowed=_NOT_READY):
                return False
        self._spare.append(self._handle)
        return True


def progress_on(device: torch.device, *, is_blocking: bool) -> Progress:
    kind = _ByEvents if serves(device) else _ByWork
    return kind(device, is_blocking)


class _ByEvents(Progress):
    def __init__(self, device: torch.device, is_blocking: bool) -> None:
        self._device, self.is_blocking = device, is_blocking
        self._result: Any = None

    def issued(self, work: Any) -> None:
        if work is not None:
            # The watchdog completes this future. The ordinary one is complete from the start.
            self._result = work.get_future_result()

    def is_over(self) -> bool:
        return self._result is not None and _is_done(self._result) and self._result.value() == _SUCCESS

    def stream(self) -> Hashable | None:
        return current_stream(self._device)

    def mark(self, stream: Any, *, is_end: bool) -> Marker:
        return Event(*stream).is_reached


class _ByWork(Progress):
    """Asks the Work, where there is no CUDA. A blocking call has none, so it is issued asynchronously."""

    needs_work = True

    def __init__(self, device: torch.device, is_blocking: bool) -> None:
        self._device, self.is_blocking = device, is_blocking
        self._work: Any = None

    def issued(self, work: Any) -> None:
        self._work = work
        if self.is_blocking and work is not None:
            _wait(work)  # This only orders the streams.

    def is_over(self) -> bool:
        if (work := self._work) is not None and not _is_completed(work):
            return False
        self._work = None  # The Work holds the group's connections.
        return True

    def stream(self) -> Hashable | None:
        return self._device

    def mark(self, stream: Any, *, is_end: bool) -> Marker:
        return self.is_over if is_end else lambda: True
