"""Deletes every group and releases every store, whatever pins them, just before the process exits."""

import ctypes
import gc
import inspect
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from faultlab.c10d import census, holders, native
from faultlab.c10d.facts import GLOO_LOOP_THREAD, GLOO_WORKER_THREAD, NCCL_THREAD_PREFIX, STORE_THREAD_PREFIX
from faultlab.recovery import aborting
from faultlab.recovery.aborting import sweeping
from faultlab.recovery.teardown import native_objects, pinned_stores, python_threads

_REPORT_S = 1.0  # for the report and the flush, once the grace period is over
_SETTLE_S = 0.25
_SIGEV_THREAD = 2

listeners: list[Callable[[list[str]], None]] = []
"""Each is told what remained, just before the exit. Python objects that are left prove nothing."""

_exiting = threading.RLock()


def exit_after_teardown(code: int, grace_s: float, report: Callable[[list[str]], None]) -> NoReturn:
    """Tears down, passes what remained to `report`, flushes output, and calls `os._exit(code)`.

    The program's other Python threads have stopped by then, so `report` must not wait for them. Whatever
    blocks, even with the GIL held, the process ends with `code` a second after the grace.
    """
    _exiting.acquire()  # of two threads, the first decides the status
    try:
        exit_at_the_latest(code, grace_s + _REPORT_S)
        remained = tear_down(grace_s)
        for listener in (report, *listeners):
            listener(remained)
    finally:
        _flush()
        os._exit(code)


def exit_at_the_latest(code: int, delay_s: float) -> None:
    """Has libc call `_exit(code)` from a thread of its own, which needs no GIL and no signal."""
    libc = ctypes.CDLL(None)
    timers = libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")
    exit_function = ctypes.cast(libc._exit, ctypes.c_void_p).value or 0
    event = (ctypes.c_uint64 * 8)(code & 0xFF, _SIGEV_THREAD << 32, exit_function)  # struct sigevent
    fraction_s, whole_s = math.modf(min(delay_s, threading.TIMEOUT_MAX))
    times = (ctypes.c_long * 4)(0, 0, int(whole_s), int(fraction_s * 1e9))  # struct itimerspec
    timer = ctypes.c_void_p()
    if timers.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
        timers.timer_settime(timer, 0, times, None)


def tear_down(grace_s: float) -> list[str]:
    """Returns in words what remained after at most `grace_s`. The process must exit next.

    The program's other Python threads never run again.
    """
    if _is_forked_from_owner():
        return []
    teardown = _Teardown(time.monotonic() + grace_s)
    thread = threading.Thread(target=teardown.run, name="faultlab-teardown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down
        teardown.run()
    else:
        thread.join(min(grace_s, threading.TIMEOUT_MAX))
    return teardown.remains()


def _is_forked_from_owner() -> bool:
    """A forked child shares its parent's sockets and store, but has none of the threads."""
    if census.native_threads() or not any(map(aborting.uses_gloo, aborting.registered_groups())):
        return False
    python_threads.await_names(_SETTLE_S)
    return census.sees_gloo() and not census.native_threads()


class _Teardown:
    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._caller = threading.get_ident()
        self._others: list[int] = []
        self._doing: str | None = "starting"
        self._problems: list[str] = []

    def run(self) -> None:
        gc.disable()  # a collection could run any destructor, and some deadlock with the GIL held
        with self._step("stopping the program's other threads"), sweeping.sweeper.lock:
            sweepers = [t.ident for t in threading.enumerate() if t.name == sweeping.THREAD_NAME]
            self._others = python_threads.park_others([self._caller, threading.get_ident(), *sweepers])
        with self._step("aborting the groups"):
            aborting.interrupt_all()
            self._settle()
        with self._step("destroying the groups"):
            if dist.is_initialized():
                inspect.unwrap(dist.destroy_process_group)()
        with self._step("deleting what is pinned"):
            try:
                native.require()
                self._force()
            except native.UnknownBuild as reason:
                self._drop_references(reason)
        with self._step("waiting for NCCL's threads"):
            self._until_gone(NCCL_THREAD_PREFIX, lambda: None)  # the abort has told them to end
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
        except Exception as error:  # the later steps may still do their part
            self._problems.append(f"{doing} failed: {error!r}")

    def _settle(self) -> None:
        python_threads.settle(self._others, min(_SETTLE_S, self._deadline_s - time.monotonic()))

    def _force(self) -> None:
        python_threads.await_names(_SETTLE_S)
        self._until_gone(GLOO_WORKER_THREAD, self._delete_backends)
        self._until_gone(GLOO_LOOP_THREAD, native_objects.stop_loops)
        self._problems += pinned_stores.release_stores()
        self._until_gone(STORE_THREAD_PREFIX, native_objects.stop_servers)
        native_objects.close_server_ports()

    def _delete_backends(self) -> None:
        backends = native_objects.abort_backends()
        self._settle()
        native_objects.destruct_backends(backends)

    def _until_gone(self, thread_name: str, end_them: Callable[[], None]) -> None:
        """Polls, since a thread's owner can be read from its stack only while it sleeps."""
        while any(name.startswith(thread_name) for name in census.native_threads()):
            if time.monotonic() > self._deadline_s:
                return
            end_them()
            time.sleep(0.001)

    def _drop_references(self, reason: Exception) -> None:
        holders.release()
        gc.collect()
        if held := holders.holders():
            self._problems += [f"{holder} could not be released, as {reason}" for holder in held]


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # closed, broken or None
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)
