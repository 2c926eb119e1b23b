"""NCCL's state: a communicator for each group, and the operations that are not known to be over.

NCCL's watchdog: it acts on an operation that outlasts its timeout, whether or not anyone waits for it.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import enum
import math
import os
import resource
import signal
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

_FEWEST_TO_PRUNE = 8
_YES = ("1", "y", "yes", "t", "true")

# Without the taps and the simulation.
true_wait = on_behalf(dist.Work.wait)
_is_completed, _future_of, _is_done = dist.Work.is_completed, dist.Work.get_future, torch._C.Future.done


class OnTimeout(enum.Enum):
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
    """It does not keep its group alive."""

    def __init__(self, group: dist.ProcessGroup, timeout_s: float) -> None:
        self.group, self.rank = weakref.ref(group), group.rank()
        self.on_timeout = _on_timeout()  # NCCL too reads the variables as a group is made
        self.host_name: str | None = None  # of the group that stands for its CPU backend
        self.issued = 0  # operations
        self.coalesced: list[dist.Work] | None = None  # what has been issued since coalescing began
        self.is_aborted = False
        self._first_timeout_s = timeout_s
        self._view: Any = None

    @property
    def has_watchdog(self) -> bool:
        return not self.is_aborted and self.on_timeout in (OnTimeout.END_PROCESS, OnTimeout.ABORT_GROUP)

    @property
    def timeout_s(self) -> float:
        """The taps follow the program's changes to it."""
        self._view = self._view or groups.views.get(self.group() or self)
        return float(self._view.timeout.seconds) if self._view else self._first_timeout_s


@dataclass(eq=False, slots=True)
class Operation:
    communicator: Communicator
    name: str
    number: int
    work: dist.Work
    start_s: float
    timeout_s: float
    is_transfer: bool = False  # a send or recv
    ends_in_wait: bool = False  # gloo finishes it only when it is waited for
    output: int | None = None  # the address of the storage by which C++ waits for it
    finish: Callable[[], object] | None = None  # copies the result to the program's tensors
    has_waiter: bool = False
    has_failed: bool = False

    @property
    def deadline_s(self) -> float:
        return self.start_s + self.timeout_s

    def has_ended(self) -> bool:
        """Whether gloo is through with it, well or badly, as far as can be told without waiting."""
        if self.has_failed or _is_completed(self.work):
            return True
        if not (self.is_transfer or self.ends_in_wait):
            try:
                return _is_done(_future_of(self.work))  # it ends first, and wakes its own waiters
            except RuntimeError:  # this kind of Work has none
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
        """Once it has succeeded."""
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


def add(operation: Operation) -> None:
    global _prune_at
    if len(pending) >= _prune_at:
        _prune_at = max(_FEWEST_TO_PRUNE, 2 * len(unfinished()))
    pending[operation.work] = operation


def unfinished() -> list[Operation]:
    """Forgets the others."""
    operations = list(pending.values())
    done = [one for one in operations if not one.has_waiter and one.has_succeeded()]
    for operation in done:
        operation.close()
    return [one for one in operations if one.work in pending]


def forget(communicator: Communicator) -> None:
    """A Work keeps its group's connections open."""
    for operation in list(pending.values()):
        if operation.communicator is communicator:
            pending.pop(operation.work, None)


os.register_at_fork(after_in_child=lambda: _inherited.extend(map(pending.pop, list(pending))))
_inherited: list[Operation] = []  # freeing one would touch the parent's connections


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
        operations = [one for one in pending.copy().values() if one.communicator.has_watchdog]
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
        if len(of_group):
            threads = census.native_thread_ids().items()
            wait_until_asleep([tid for tid, name in threads if name == GLOO_WORKER_THREAD], _STOP_S)
            unfinished()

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
        watched = [one for one in unfinished() if one.communicator.has_watchdog]
        now_s = time.monotonic()
        for operation in watched:
            if operation.deadline_s <= now_s and not _ends_well(operation):
                time_out(operation)
        return min((one.deadline_s for one in watched if one.deadline_s > now_s), default=math.inf)


def _ends_well(operation: Operation) -> bool:
    """For one that is overdue. Where only a wait can tell, gloo's own timeout has run out too."""
    if operation.has_failed:
        return False
    if operation.work not in pending:
        return True
    if operation.has_waiter and (operation.ends_in_wait or operation.has_ended()):  # its waiter will know
        return True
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
os.register_at_fork(after_in_child=watchdog.reset)
