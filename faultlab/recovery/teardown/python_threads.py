"""Stops the program's other Python threads permanently, before a forced exit.

An abort wakes them with errors. They must not handle those, end the process with another status, or use
what is being deleted. A trace function stops a thread between two instructions, so it holds no native lock.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Collection
from types import FrameType

from faultlab.c10d import census, native

_parked: set[int] = set()


def _park(*_: object) -> int:
    _parked.add(threading.get_native_id())
    while True:
        time.sleep(3600)


_TRACE_FUNCTION = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
)
_native_park = _TRACE_FUNCTION(_park)


def park_others(spared: Collection[int | None]) -> list[int]:
    """Returns the native ids of those threads. Each stops when it next runs Python code."""
    # torch's own threads run Python callbacks now and then, and must be able to end.
    torchs = census.native_thread_ids()
    threads = {
        thread.ident: thread.native_id
        for thread in threading.enumerate()
        if thread.ident and thread.native_id and thread.native_id not in torchs
        if thread.ident not in spared and not isinstance(thread, threading._DummyThread)
    }
    _trace(set(threads))
    return list(threads.values())


def _trace(idents: set[int]) -> None:
    def park_if_chosen(*_: object) -> None:
        if threading.get_ident() in idents:
            _park()

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(60)  # no thread may move on, or end, between being looked up and being traced
    try:
        frames = {ident: frame for ident, frame in sys._current_frames().items() if ident in idents}
        for frame in frames.values():
            frame.f_trace_opcodes = True
        if sys.version_info >= (3, 12):
            for frame in frames.values():
                frame.f_trace = park_if_chosen
            threading.settrace_all_threads(park_if_chosen)
        else:
            _trace_states(list(frames.values()))
    finally:
        sys.setswitchinterval(interval_s)


def _trace_states(frames: list[FrameType]) -> None:
    """Before Python 3.12, only the C API can trace another thread. Its calls here keep the GIL."""

    def call(name: str, *arguments: object) -> int | None:
        result: int | None = ctypes.PYFUNCTYPE(ctypes.c_void_p)((name, ctypes.pythonapi))(*arguments)
        return result

    wanted = set(map(id, frames))
    state = call("PyInterpreterState_ThreadHead", ctypes.c_void_p(call("PyInterpreterState_Get")))
    while state:
        if call("PyThreadState_GetFrame", ctypes.c_void_p(state)) in wanted:
            call("_PyEval_SetTrace", ctypes.c_void_p(state), _native_park, None)
        state = call("PyThreadState_Next", ctypes.c_void_p(state))


def await_names(limit_s: float) -> None:
    """A new native thread names itself when it first runs. Until then the census misses it."""
    known = {*census.native_thread_ids(), *(thread.native_id for thread in threading.enumerate())}
    settle([tid for tid in map(int, os.listdir("/proc/self/task")) if tid not in known], limit_s)


def settle(tids: list[int], limit_s: float) -> None:
    """Waits until each thread is parked, or has stayed asleep in native code for two polls in a row."""
    deadline_s = time.monotonic() + limit_s
    quiet_looks = 0
    while quiet_looks < 2 and time.monotonic() < deadline_s and (moving := set(tids) - _parked):
        time.sleep(0.002)
        quiet_looks = quiet_looks + 1 if all(map(native.is_asleep, moving)) else 0
