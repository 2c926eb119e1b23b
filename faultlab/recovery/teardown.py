"""Deletes every group and releases every store, whatever pins them, just before the process exits.

A teardown runs in a thread of its own, so that the exit can go ahead when the grace period is over. It:

1. parks the program's other Python threads, so that none handles the errors that follow;
2. aborts and destroys the groups through torch;
3. deletes what is still pinned, through `pinned` or, on an unknown build, by dropping references.
"""

import ctypes
import gc
import inspect
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from faultlab.c10d import census, holders, native
from faultlab.c10d.facts import (
    GLOO_LOOP_THREAD,
    GLOO_WORKER_THREAD,
    NCCL_THREAD_PREFIX,
    STORE_THREAD_PREFIX,
    SWEEPER_THREAD,
)
from faultlab.recovery import aborting, pinned

Duration = float | timedelta

_REPORT_S = 1.0  # The time for the report and the flush, once the grace period is over.
_SETTLE_S = 0.25  # The longest wait for other threads to fall asleep. A busy thread never does.
_SIGEV_THREAD = 2

# Each listener is told what remained, just before the exit. Python objects that are left prove nothing.
listeners: list[Callable[[list[str]], None]] = []
_exiting = threading.RLock()
_parked: set[int] = set()


def seconds(name: str, duration: Duration, *, may_be_zero: bool = False) -> float:
    """Return `duration` in seconds, or raise an error that names the argument."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {duration!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
        bound = "at least" if may_be_zero else "above"
        raise ValueError(f"{name} must be finite and {bound} 0, not {duration!r}")
    return float(value)


def forced_exit(code: int, *, grace: Duration = 5.0) -> NoReturn:
    """Abort and delete every group, release every store, flush output, and call `os._exit(code)`.

    Any thread may call this, and the others stop where they are. What is left after `grace` is named on
    standard error, and the process exits all the same.
    """
    if not isinstance(code, int):
        raise TypeError(f"code must be an exit status from 0 to 255, not {code!r}")
    if not -255 <= code <= 255:  # An exit status of 256 would pass for success.
        raise ValueError(f"code must be an exit status from 0 to 255, not {code!r}")
    exit_after_teardown(code, seconds("grace", grace, may_be_zero=True), _report)


def _report(remained: list[str]) -> None:
    if remained:
        # A parked thread may hold the locks of logging and sys.stderr.
        message = f"faultlab: the forced exit is not clean: {'; '.join(remained)}\n"
        os.write(2, message.encode(errors="replace"))


def exit_after_teardown(code: int, grace_s: float, report: Callable[[list[str]], None]) -> NoReturn:
    """Tear down, pass what remained to `report`, flush output, and call `os._exit(code)`.

    The program's other Python threads have stopped by then, so `report` must not wait for them. Whatever
    blocks, even with the GIL held, the process ends with `code` a second after the grace period.
    """
    _exiting.acquire()  # If two threads exit, the first decides the status.
    try:
        exit_at_the_latest(code, grace_s + _REPORT_S)
        remained = _tear_down(grace_s)
        for listener in (report, *listeners):
            listener(remained)
    finally:
        _flush()
        os._exit(code)


def exit_at_the_latest(code: int, delay_s: float) -> None:
    """Have libc call `_exit(code)` after a delay, from its own thread, which needs no GIL and no signal."""
    libc = ctypes.CDLL(None)
    timers = libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")
    exit_function = ctypes.cast(libc._exit, ctypes.c_void_p).value or 0
    event = (ctypes.c_uint64 * 8)(code & 0xFF, _SIGEV_THREAD << 32, exit_function)  # struct sigevent
    fraction_s, whole_s = math.modf(min(delay_s, threading.TIMEOUT_MAX))
    times = (ctypes.c_long * 4)(0, 0, int(whole_s), int(fraction_s * 1e9))  # struct itimerspec
    timer = ctypes.c_void_p()
    if timers.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
        timers.timer_settime(timer, 0, times, None)


def _tear_down(grace_s: float) -> list[str]:
    """Tear down for at most `grace_s`, and describe what remained. The process must exit next."""
    if _is_forked_from_owner():
        return []
    teardown = _Teardown(time.monotonic() + grace_s)
    thread = threading.Thread(target=teardown.run, name="faultlab-teardown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down.
        teardown.run()
    else:
        thread.join(min(grace_s, threading.TIMEOUT_MAX))
    return teardown.remains()


def _is_forked_from_owner() -> bool:
    """Return whether this is a forked child, which has its parent's sockets and store but not the threads."""
    if census.native_threads() or not any(map(aborting.uses_gloo, aborting.registered_groups())):
        return False
    census.wait_for_thread_names(_SETTLE_S)
    return census.sees_gloo() and not census.native_threads()


class _Teardown:
    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._caller = threading.get_ident()
        self._others: list[int] = []
        self._doing: str | None = "starting"
        self._problems: list[str] = []

    def run(self) -> None:
        # A collection could run any destructor, and some destructors deadlock with the GIL held.
        gc.disable()
        with self._step("stopping the program's other threads"), aborting.sweeper.lock:
            sweepers = [t.ident for t in threading.enumerate() if t.name == SWEEPER_THREAD]
            self._others = _park_others([self._caller, threading.get_ident(), *sweepers])
        with self._step("aborting the groups"):
            aborting.interrupt_all()
            self._settle()
        with self._step("destroying the groups"):
            if dist.is_initialized():
                inspect.unwrap(dist.destroy_process_group)()
        with self._step("deleting what is pinned"):
            try:
                native.require()
                self._delete_pinned()
            except native.UnknownBuild as reason:
                self._drop_references(reason)
        with self._step("waiting for NCCL's threads"):
            self._until_gone(NCCL_THREAD_PREFIX, lambda: None)  # The abort has told them to end.
        self._doing = None

    def remains(self) -> list[str]:
        remained = list(self._problems)
        if doing := self._doing:
            remained.append(f"the grace ran out while {doing}")
        if threads := census.native_threads():
            remained.append(f"threads still run: {', '.join(sorted(set(threads)))}")
        return remained

    @contextmanager
    def _step(self, doing: str) -> Iterator[None]:
        self._doing = doing
        try:
            yield
        except Exception as error:  # The later steps may still do their part.
            self._problems.append(f"{doing} failed: {error!r}")

    def _settle(self) -> None:
        census.wait_until_asleep(self._others, min(_SETTLE_S, self._deadline_s - time.monotonic()), _parked)

    def _delete_pinned(self) -> None:
        census.wait_for_thread_names(_SETTLE_S)
        self._until_gone(GLOO_WORKER_THREAD, self._delete_backends)
        self._until_gone(GLOO_LOOP_THREAD, pinned.stop_loops)
        self._problems += pinned.release_stores()
        self._until_gone(STORE_THREAD_PREFIX, pinned.stop_servers)
        pinned.close_store_sockets()

    def _delete_backends(self) -> None:
        backends = pinned.abort_backends()
        self._settle()
        for backend in backends:
            pinned.destruct_backend(backend)

    def _until_gone(self, thread_name: str, end_them: Callable[[], None]) -> None:
        """Call `end_them` until the threads are gone. A thread's owner can be found only while it sleeps."""
        while any(name.startswith(thread_name) for name in census.native_threads()):
            if time.monotonic() > self._deadline_s:
                return
            end_them()
            time.sleep(0.001)

    def _drop_references(self, reason: Exception) -> None:
        holders.release()
        gc.collect()
        self._problems += [f"{holder} could not be released, as {reason}" for holder in holders.holders()]


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # A stream may be closed, broken or None.
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


# Parking the program's other threads


def _park(*_: object) -> int:
    _parked.add(threading.get_native_id())
    while True:
        time.sleep(3600)


_TRACE_FUNCTION = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
)
_native_park = _TRACE_FUNCTION(_park)


def _park_others(spared: Collection[int | None]) -> list[int]:
    """Make all Python threads but `spared` stop when they next run Python code, and return their native ids.

    An abort wakes those threads with errors. They must not handle the errors, end the process with another
    status, or use what is being deleted. A trace function stops a thread between two instructions, where it
    holds no native lock.
    """
    # torch's own threads run Python callbacks now and then, and must be able to end.
    native_ids = census.native_thread_ids()
    others = [t for t in census.python_threads() if t.ident not in spared and t.native_id not in native_ids]
    threads = {thread.ident: thread.native_id for thread in others if thread.ident and thread.native_id}
    _trace(set(threads))
    return list(threads.values())


def _trace(idents: set[int]) -> None:
    def park_if_chosen(*_: object) -> None:
        if threading.get_ident() in idents:
            _park()

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(60)  # No thread may move on, or end, between being looked up and being traced.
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
    """Trace other threads through the C API, the only way before Python 3.12. These calls keep the GIL."""

    def call(name: str, *arguments: object) -> int | None:
        result: int | None = ctypes.PYFUNCTYPE(ctypes.c_void_p)((name, ctypes.pythonapi))(*arguments)
        return result

    wanted = set(map(id, frames))
    state = call("PyInterpreterState_ThreadHead", ctypes.c_void_p(call("PyInterpreterState_Get")))
    while state:
        if call("PyThreadState_GetFrame", ctypes.c_void_p(state)) in wanted:
            call("_PyEval_SetTrace", ctypes.c_void_p(state), _native_park, None)
        state = call("PyThreadState_Next", ctypes.c_void_p(state))
