"""NCCL's watchdog and heartbeat monitor, as one thread that keeps all of the simulation's deadlines.

The watchdog acts on an operation that outlasts its timeout, whether or not the program waits for it.
`ErrorHandling` says what it does then.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import resource
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from faultlab.c10d import census, native
from faultlab.c10d.errors import MONITOR_LOG
from faultlab.observe import tap
from faultlab.simulated_gpus.nccl import communicators
from faultlab.simulated_gpus.nccl.communicators import Communicator, Operation, pending, true_wait
from faultlab.system import linux

_STOP_S = 1.0  # the longest that a process waits at exit for threads that should stop at once
_ABORT_S = 1.0  # NCCL's abort frees the program at once, and takes about this long to return.
_LAST_LOOK_S = 1.0  # A wait for an operation that has finished returns within this time.


def end_process() -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.libc.abort()  # `os.abort` would be recorded as the program's own choice.
    raise AssertionError("abort() returned")


def _log(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{message} (simulated)\n".encode())


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.thread: int | None = None
        # The process is about to be ended, and meanwhile runs on with wrong tensors. How far it gets is a
        # race on GPUs. Here it is ended at its next operation, step or exit, so that no verdict is by chance.
        self.is_ending = False
        self._is_started = self._is_stopping = False
        self._wakes_at_s = math.inf
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._changed, self._gone = threading.Event(), threading.Event()

    def wake_at(self, deadline_s: float) -> None:
        if deadline_s < self._wakes_at_s:
            self._wakes_at_s = deadline_s
            self._changed.set()
            if not self._is_started:
                self._is_started = True
                linux.start_aside(self._run)

    def next_deadline_s(self) -> float:
        """Return the earliest time at which the watchdog may act if nothing else happens."""
        operations = (op for op in pending.copy().values() if not op.has_succeeded())
        return min([math.inf, *(op.deadline_s for op in operations), *(at_s for at_s, _ in self._timers)])

    def start_monitor(self, store: str) -> None:
        """Let the heartbeat monitor end this process, because a rank that uses `store` has timed out."""
        first = next(iter(communicators.of_group.values()), None)  # Only its monitor looks out for that.
        if first and first.store == store and first.handling.monitor_s is not None:
            self._after(first.handling.monitor_s, functools.partial(_end_unless_closed, first))

    def wait_for_end(self) -> None:
        self._gone.wait()

    def stop(self) -> None:
        """Stop at exit, and let gloo's threads finish. Unlike NCCL's, they can abort an exiting process."""
        if self.is_ending:
            end_process()
        self._is_stopping = True
        self._changed.set()
        if self._is_started:
            self._gone.wait(_STOP_S)
        if len(communicators.of_group):
            census.wait_for_idle_workers(_STOP_S)
            communicators.unfinished()

    def _after(self, delay_s: float, act: Callable[[], None]) -> None:
        at_s = time.monotonic() + delay_s
        self._timers.append((at_s, act))
        self.wake_at(at_s)

    def _run(self) -> None:
        self.thread = threading.get_native_id()
        while not self._is_stopping:
            left_s = self._wakes_at_s - time.monotonic()
            if left_s <= 0:
                self._wakes_at_s = math.inf
                self._act_on_what_is_due()
                self.wake_at(self.next_deadline_s())
            else:
                self._changed.wait(None if left_s == math.inf else min(left_s, threading.TIMEOUT_MAX))
                self._changed.clear()
        self._gone.set()

    def _act_on_what_is_due(self) -> None:
        now_s = time.monotonic()
        for operation in communicators.unfinished():
            if operation.deadline_s <= now_s and not _may_have_succeeded(operation):
                self._time_out(operation, now_s)
        for timer in [timer for timer in self._timers if timer[0] <= now_s]:
            timer[1]()
            self._timers.remove(timer)

    def _time_out(self, operation: Operation, now_s: float) -> None:
        communicator = operation.communicator
        operation.has_expired = operation.raises_at_s <= now_s
        if communicator.is_watched:
            communicator.has_timed_out = True
            _log(operation.timeout_message())
            # `comm_timeout` is there to make a run short, so it also cuts out the wait for debug dumps.
            is_capped = tap.observer and tap.observer.settings.timeout_cap_s and not operation.has_expired
            delay_s = 0 if is_capped else communicator.handling.delay_s
            self._after(delay_s, functools.partial(self._react, communicator))
            if tap.observer and communicator.handling.monitor_s is not None:
                tap.observer.ask("timed_out", store=communicator.store)
        if operation.has_expired:
            communicator.abort()  # This wakes the waiter, which then raises.

    def _react(self, communicator: Communicator) -> None:
        handling = communicator.handling
        if handling.ends_process:
            if communicator.is_aborted or not handling.aborts_group:
                end_process()
            self.is_ending = True
            register_optimizer_step_pre_hook(lambda *_: end_process())
            self._after(_ABORT_S, end_process)
        if handling.aborts_group:
            communicator.abort()


def _end_unless_closed(communicator: Communicator) -> None:
    if not communicator.is_closed and communicator.group() is not None:
        _log(f"[Rank {communicator.rank}] {MONITOR_LOG}, due to a collective timeout on some rank.")
        end_process()


def _may_have_succeeded(operation: Operation) -> bool:
    """Return whether to spare an overdue operation."""
    if operation.has_failed:
        return False
    if operation.work not in pending or operation.has_succeeded():
        return True  # The thread that waits for the operation is about to find that out.
    if operation.has_waiter:
        return False
    if operation.is_transfer and native.why_unknown():  # Only a wait can tell, and there can only be one.
        operation.start_s = time.monotonic()
        return True
    if not operation.ends_in_wait:
        return False
    has_returned = threading.Event()

    def wait() -> None:
        with contextlib.suppress(RuntimeError):
            true_wait(operation.work)
            operation.close()
        has_returned.set()

    linux.start_aside(wait)
    has_returned.wait(_LAST_LOOK_S)
    return operation.work not in pending


watchdog = _Watchdog()
atexit.register(watchdog.stop)
os.register_at_fork(after_in_child=watchdog.reset)
