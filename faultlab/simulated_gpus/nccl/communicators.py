"""Holds NCCL's state, and runs its watchdog.

Each simulated group has a `Communicator`, and each operation stays in `pending` until it is known to have
succeeded. The watchdog is a thread that acts on an operation which outlasts its timeout, whether or not the
program waits for it. `OnTimeout` says what it does then.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import math
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from faultlab.c10d import census, native
from faultlab.c10d.census import wait_until_asleep
from faultlab.c10d.facts import GLOO_WORKER_THREAD
from faultlab.c10d.taps import groups
from faultlab.observe.hook_errors import on_behalf
from faultlab.recovery import aborting, gloo
from faultlab.system import linux

_FEWEST_TO_PRUNE = 8  # Looking for finished operations on every call would slow the calls down.
_STOP_S = 1.0  # the longest that a process waits at exit for threads that should stop at once
_YES = ("1", "y", "yes", "t", "true")

# These are torch's own methods, without the taps and the simulation.
true_wait = on_behalf(dist.Work.wait)
_is_completed, _future_of, _is_done = dist.Work.is_completed, dist.Work.get_future, torch._C.Future.done


class OnTimeout(enum.Enum):
    """What happens when an operation times out. NCCL's environment variables decide this."""

    END_PROCESS = enum.auto()
    RAISE = enum.auto()  # in the thread that waits
    ABORT_GROUP = enum.auto()
    NOTHING = enum.auto()


def _setting(name: str) -> str:
    return os.environ.get(f"TORCH_{name}", os.environ.get(name, "")).strip().lower()


def _on_timeout() -> OnTimeout:
    if _setting("NCCL_BLOCKING_WAIT") in _YES:
        return OnTimeout.RAISE
    handling = {"0": OnTimeout.NOTHING, "2": OnTimeout.ABORT_GROUP}
    return handling.get(_setting("NCCL_ASYNC_ERROR_HANDLING"), OnTimeout.END_PROCESS)


class Communicator:
    """The state of one simulated NCCL group. It does not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup, timeout_s: float) -> None:
        self.group, self.rank = weakref.ref(group), group.rank()
        self.on_timeout = _on_timeout()  # NCCL also reads the variables when a group is created.
        self.host_name: str | None = None  # the name of the group that stands for its CPU backend
        self.issued = 0  # the number of operations so far
        self.coalesced: list[dist.Work] | None = None  # what has been issued since coalescing began
        self.is_aborted = False
        self._first_timeout_s = timeout_s
        self._view: Any = None

    @property
    def has_watchdog(self) -> bool:
        return not self.is_aborted and self.on_timeout in (OnTimeout.END_PROCESS, OnTimeout.ABORT_GROUP)

    @property
    def timeout_s(self) -> float:
        """The group's current timeout. It comes from the taps, which see the program change it."""
        self._view = self._view or groups.views.get(self.group() or self)
        return float(self._view.timeout.seconds) if self._view else self._first_timeout_s


@dataclass(eq=False, slots=True)
class Operation:
    """One collective, send or receive that gloo carries out in NCCL's place."""

    communicator: Communicator
    name: str
    number: int
    work: dist.Work
    start_s: float
    timeout_s: float
    is_transfer: bool = False  # a send or recv
    ends_in_wait: bool = False  # gloo finishes it only when something waits for it.
    output: int | None = None  # the address of the storage by which C++ waits for it
    finish: Callable[[], object] | None = None  # copies the result to the program's tensors
    has_waiter: bool = False
    has_failed: bool = False

    @property
    def deadline_s(self) -> float:
        return self.start_s + self.timeout_s

    def has_ended(self) -> bool:
        """Return whether gloo has finished or failed the operation, as far as shows without waiting."""
        if self.has_failed or _is_completed(self.work):
            return True
        if not (self.is_transfer or self.ends_in_wait):
            try:
                return _is_done(_future_of(self.work))  # The future can end before the Work does.
            except RuntimeError:  # This kind of Work has no future.
                self.ends_in_wait = True
        if self.ends_in_wait or native.why_unknown():
            return False
        address = native.pointer_of(self.work)
        transfer = gloo.TRANSFERS.get(native.class_of(address))
        return bool(transfer and native.int32(gloo.buffer_of(address) + transfer.completions))

    def has_succeeded(self) -> bool:
        if not self.has_ended():
            return False
        if not (self.is_transfer or self.has_failed):
            try:
                true_wait(self.work)
            except RuntimeError:
                self.has_failed = True
        return not self.has_failed

    def close(self) -> None:
        """Forget the operation and deliver its result. Call this once it has succeeded."""
        pending.pop(self.work, None)
        finish, self.finish = self.finish, None
        if finish:
            finish()

    def timeout_message(self, timeout_s: float) -> str:
        return (
            f"[Rank {self.communicator.rank}] Watchdog caught collective operation timeout: "
            f"WorkNCCL(SeqNum={self.number}, OpType={self.name}, Timeout(ms)={timeout_s * 1000:.0f}) "
            f"ran for {(time.monotonic() - self.start_s) * 1000:.0f} milliseconds before timing out."
        )


of_group: weakref.WeakKeyDictionary[object, Communicator] = weakref.WeakKeyDictionary()
# Oldest first. As under NCCL, an operation goes on if the program drops its Work.
pending: dict[dist.Work, Operation] = {}
_prune_at = _FEWEST_TO_PRUNE
# A forked child keeps its parent's operations here, because freeing one would touch the parent's connections.
_inherited: list[Operation] = []


def add(operation: Operation) -> None:
    global _prune_at
    if len(pending) >= _prune_at:
        _prune_at = max(_FEWEST_TO_PRUNE, 2 * len(unfinished()))
    pending[operation.work] = operation


def unfinished() -> list[Operation]:
    """Close the operations that have succeeded and have no waiter, and return the rest."""
    operations = list(pending.values())
    done = [op for op in operations if not op.has_waiter and op.has_succeeded()]
    for operation in done:
        operation.close()
    return [op for op in operations if op.work in pending]


def forget(communicator: Communicator) -> None:
    """Drop a group's operations, because each Work keeps the group's connections open."""
    for operation in list(pending.values()):
        if operation.communicator is communicator:
            pending.pop(operation.work, None)


def _reset_in_child() -> None:
    _inherited.extend(pending.values())
    pending.clear()
    watchdog.reset()


def time_out(operation: Operation) -> None:
    """Handle a timeout as NCCL's watchdog does: end the process, or abort the group."""
    communicator = operation.communicator
    if communicator.is_aborted:
        return
    with contextlib.suppress(OSError):
        os.write(2, f"{operation.timeout_message(operation.timeout_s)} (simulated)\n".encode())
    if communicator.on_timeout is OnTimeout.END_PROCESS:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        linux.libc.abort()  # `os.abort` would be recorded as the program's own choice.
    abort_group(communicator)


def abort_group(communicator: Communicator) -> None:
    communicator.is_aborted = True
    if (group := communicator.group()) is not None:
        aborting.interrupt(group)


class _Watchdog:
    """NCCL's watchdog. Its thread starts with the first operation that Python might not wait for."""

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
                linux.start_aside(self._run)

    def idle_threads(self) -> list[int]:
        """Return the watchdog's thread, unless it has a deadline that the harness cannot see.

        The harness sees the deadlines of open waits and of operations in flight.
        """
        operations = [op for op in pending.copy().values() if op.communicator.has_watchdog]
        unseen = (op for op in operations if op.is_transfer or op.ends_in_wait or op.has_ended())
        has_waiter = any(op.has_waiter for op in operations)
        is_busy = not has_waiter and not all(op.has_succeeded() for op in unseen)
        return [] if is_busy or self._thread is None else [self._thread]

    def stop(self) -> None:
        """Stop at exit, and let gloo's threads finish. Unlike NCCL's, they can abort an exiting process."""
        self._is_stopping = True
        self._changed.set()
        if self._is_started:
            self._gone.wait(_STOP_S)
        if len(of_group):
            threads = census.native_thread_ids().items()
            wait_until_asleep([tid for tid, name in threads if name == GLOO_WORKER_THREAD], _STOP_S)
            unfinished()

    def _run(self) -> None:
        self._thread = threading.get_native_id()
        while not self._is_stopping:
            left_s = self._wakes_at_s - time.monotonic()
            if left_s <= 0:
                self._wakes_at_s = math.inf
                next_s = self._time_out_overdue()
                self._wakes_at_s = min(self._wakes_at_s, next_s)
            else:
                self._changed.wait(None if left_s == math.inf else min(left_s, threading.TIMEOUT_MAX))
                self._changed.clear()
        self._gone.set()

    def _time_out_overdue(self) -> float:
        """Time out the operations that are overdue, and return the next deadline."""
        watched = [op for op in unfinished() if op.communicator.has_watchdog]
        now_s = time.monotonic()
        for operation in watched:
            if operation.deadline_s <= now_s and not _may_have_succeeded(operation):
                time_out(operation)
        return min((op.deadline_s for op in watched if op.deadline_s > now_s), default=math.inf)


def _may_have_succeeded(operation: Operation) -> bool:
    """Return whether to spare an overdue operation. Waiting is safe, as gloo's timeout has passed too."""
    if operation.has_failed:
        return False
    if operation.work not in pending:
        return True
    if operation.has_waiter and (operation.ends_in_wait or operation.has_ended()):
        return True  # The thread that waits for the operation will find out.
    if operation.is_transfer:
        return native.why_unknown() is not None
    if operation.ends_in_wait:
        with contextlib.suppress(RuntimeError):
            true_wait(operation.work)
            operation.close()
            return True
    return False


watchdog = _Watchdog()
atexit.register(watchdog.stop)
os.register_at_fork(after_in_child=_reset_in_child)
