"""NCCL's watchdog: it acts on an operation that outlasts its timeout, whether or not anyone waits for it."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import math
import os
import resource
import signal
import threading
import time

from faultlab.c10d import census, native
from faultlab.c10d.facts import GLOO_WORKER_THREAD
from faultlab.recovery import aborting
from faultlab.recovery.teardown import python_threads
from faultlab.simulated_gpus.nccl import communicators
from faultlab.simulated_gpus.nccl.communicators import Communicator, OnTimeout, Operation
from faultlab.system import linux

_STOP_S = 1.0


def time_out(operation: Operation) -> None:
    """It returns only if the process is to go on."""
    communicator = operation.communicator
    if communicator.is_aborted:
        return
    with contextlib.suppress(OSError):
        os.write(2, f"{operation.timeout_message(operation.timeout_s)} (simulated)\n".encode())
    if communicator.on_timeout is OnTimeout.END_PROCESS:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        linux.libc.abort()  # `os.abort` would be recorded as the program's own choice
    abort_group(communicator)


def abort_group(communicator: Communicator) -> None:
    communicator.is_aborted = True
    if (group := communicator.group()) is not None:
        aborting.interrupt(group)


class _Watchdog:
    """Its thread starts with the first operation that Python may not wait for."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._thread: int | None = None
        self._is_started = self._is_stopping = False
        self._wakes_at_s = math.inf
        self._changed, self._gone = threading.Event(), threading.Event()

    def watch(self, operation: Operation) -> None:
        if operation.deadline_s < self._wakes_at_s and operation.communicator.has_watchdog:
            self._wakes_at_s = operation.deadline_s
            self._changed.set()
            if not self._is_started:
                self._is_started = True
                _thread.start_new_thread(self._run, ())

    def idle_threads(self) -> list[int]:
        """Its thread, unless that has a deadline which no open wait and no operation in flight shows."""
        operations = [one for one in communicators.pending.copy().values() if one.communicator.has_watchdog]
        unseen = (one for one in operations if one.is_transfer or one.ends_in_wait or one.has_ended())
        is_busy = not any(one.has_waiter for one in operations) and not all(
            one.has_succeeded() for one in unseen
        )
        return [] if is_busy or self._thread is None else [self._thread]

    def stop(self) -> None:
        """gloo's threads can abort a process that shuts down under them, which NCCL's do not."""
        self._is_stopping = True
        self._changed.set()
        if self._is_started:
            self._gone.wait(_STOP_S)
        if len(communicators.of_group):
            threads = census.native_thread_ids().items()
            python_threads.settle([tid for tid, name in threads if name == GLOO_WORKER_THREAD], _STOP_S)
            communicators.unfinished()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._thread = threading.get_native_id()
        while not self._is_stopping:
            left_s = self._wakes_at_s - time.monotonic()
            if left_s <= 0:
                self._wakes_at_s = math.inf
                next_s = self._look()
                self._wakes_at_s = min(self._wakes_at_s, next_s)
            else:
                self._changed.wait(None if left_s == math.inf else min(left_s, threading.TIMEOUT_MAX))
                self._changed.clear()
        self._gone.set()

    def _look(self) -> float:
        """The next deadline."""
        watched = [one for one in communicators.unfinished() if one.communicator.has_watchdog]
        now_s = time.monotonic()
        for operation in watched:
            if operation.deadline_s <= now_s and not _ends_well(operation):
                time_out(operation)
        return min((one.deadline_s for one in watched if one.deadline_s > now_s), default=math.inf)


def _ends_well(operation: Operation) -> bool:
    """For one that is overdue. Where only a wait can tell, gloo's own timeout has run out too."""
    if operation.has_failed:
        return False
    if operation.work not in communicators.pending:
        return True
    if operation.has_waiter and (operation.ends_in_wait or operation.has_ended()):  # its waiter will know
        return True
    if operation.is_transfer:
        return native.why_unknown() is not None
    if operation.ends_in_wait:
        with contextlib.suppress(RuntimeError):
            communicators.true_wait(operation.work)
            operation.close()
            return True
    return False


watchdog = _Watchdog()
atexit.register(watchdog.stop)
os.register_at_fork(after_in_child=watchdog.reset)
