"""CUDA events, through the driver.

torch's own hold the GIL, and both recording and querying can block while a stream is stuck. That would stop
the thread that is to abort the group.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

_NOT_READY = 600
_WITHOUT_TIMING = 2
_RELAXED_CAPTURE = 2


class DriverError(Exception):
    pass


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def current_stream(device: torch.device) -> tuple[int, int] | None:
    """The device's index and the stream's handle. None while the stream is being captured into a graph."""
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
    """Otherwise these calls would invalidate a graph that another thread is capturing."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


_spare: dict[int, list[ctypes.c_void_p]] = {}  # by device. Destroying an event can block too


class Event:
    """The present end of a stream's queue."""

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
        """Not to be asked again once it is."""
        with outside_captures():
            if _call("cuEventQuery", self._handle, allowed=_NOT_READY):
                return False
        self._spare.append(self._handle)
        return True
