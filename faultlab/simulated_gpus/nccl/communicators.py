"""Holds NCCL's state: a `Communicator` for each group, and each operation until it has succeeded."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from faultlab.c10d import native
from faultlab.c10d.backends import ErrorHandling
from faultlab.observe.hook_errors import on_behalf
from faultlab.recovery import aborting, gloo
from faultlab.simulated_gpus import devices

_FEWEST_TO_PRUNE = 8  # Looking for finished operations on every call would slow the calls down.
LONGEST_WAIT = timedelta(days=30)  # gloo's arithmetic overflows on much longer timeouts.

# These are torch's own methods, without the taps and the simulation.
true_wait = on_behalf(dist.Work.wait)
_is_completed, _future_of, _is_done = dist.Work.is_completed, dist.Work.get_future, torch._C.Future.done


@dataclass(eq=False)
class Communicator:
    """The state of one simulated NCCL group. It does not keep the group alive."""

    group: weakref.ref[dist.ProcessGroup]
    rank: int
    handling: ErrorHandling
    timeout_s: float
    store: str  # the address of its store
    global_rank: int = 0
    gpu: int | None = None  # If this is set, tensors on another GPU are refused.
    is_lazy: bool = False  # It connects in its first collective.
    neighbours: list[int] | None = None  # the other members on this host, once it is connected
    transfer_peers: set[int] = field(default_factory=set)  # those of its sends and receives so far
    host_name: str | None = None  # the name of the group that stands for its CPU backend
    issued: int = 0  # the number of operations so far
    coalesced: list[dist.Work] | None = None  # what has been issued since coalescing began
    has_timed_out: bool = False  # The watchdog has found a failure.
    is_aborted: bool = False
    is_closed: bool = False  # The program has aborted or destroyed it, which stops its heartbeat monitor.

    @property
    def is_watched(self) -> bool:
        return not (self.handling.is_blocking_wait or self.has_timed_out or self.is_aborted)

    def abort(self) -> None:
        self.is_aborted = True
        if (group := self.group()) is not None:
            aborting.interrupt(group)

    def aborted_error(self) -> Exception:
        return dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}.")


def gloo_of(group: dist.ProcessGroup) -> Any:
    """Return the backend that stands for NCCL. The taps do not see the operations that it is given."""
    backend = group._get_backend(devices.CPU)
    return getattr(backend, "wrapped_pg", backend)


@dataclass(eq=False, slots=True)
class Operation:
    """One collective, send or receive that gloo carries out in NCCL's place."""

    communicator: Communicator
    name: str
    number: int
    work: dist.Work
    start_s: float
    timeout_s: float  # This is infinite if nothing times the operation.
    peer: int | None = None  # of a send or a receive
    ends_in_wait: bool = False  # gloo finishes it only when something waits for it.
    output: int | None = None  # the address of the storage by which C++ waits for it
    finish: Callable[[], object] | None = None  # copies the result to the program's tensors
    has_waiter: bool = False
    has_failed: bool = False
    limit_s: float = math.inf  # the timeout of a wait that raises. It too counts from the operation's issue.
    raises_at_s: float = math.inf
    has_expired: bool = False  # That wait's time is up.

    @property
    def is_transfer(self) -> bool:
        return self.peer is not None

    @property
    def deadline_s(self) -> float:
        """When the watchdog or a wait will give up on the operation."""
        if self.communicator.is_watched:
            return min(self.raises_at_s, self.start_s + self.timeout_s)
        return math.inf if self.communicator.is_aborted else self.raises_at_s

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

    def timeout_message(self) -> str:
        timeout_s = self.limit_s if self.has_expired else self.timeout_s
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


def group_of(subject: object) -> dist.ProcessGroup | None:
    """Return the simulated group that `subject` is, or whose backend it is."""
    groups = (group for group in list(of_group) if isinstance(group, dist.ProcessGroup))
    return next((g for g in groups if subject is g or subject is g._get_backend(devices.CPU)), None)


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
    for communicator in of_group.values():
        communicator.neighbours = []  # The connections are the parent's.


os.register_at_fork(after_in_child=_reset_in_child)
