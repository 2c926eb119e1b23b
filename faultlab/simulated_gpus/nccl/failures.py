"""Waits for operations, and fails as NCCL does.

gloo raises as soon as a peer is gone, but NCCL leaves the thread blocked. So every way to wait is wrapped.
The wrapper catches gloo's error and calls `_block`, which returns or raises only once the group is aborted.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from faultlab.c10d import errors
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.recovery import aborting
from faultlab.simulated_gpus import devices, patching, unsupported
from faultlab.simulated_gpus.nccl import communicators
from faultlab.simulated_gpus.nccl.communicators import (
    LONGEST_WAIT,
    Communicator,
    Operation,
    pending,
    true_wait,
)
from faultlab.simulated_gpus.nccl.watchdog import watchdog

_UNUSED_TAG = 0x7FA0CC1
_SHORTEST_WAIT_S = 0.1  # Even a wait that begins too late succeeds if its operation has finished.
_UNFINISHED_REDUCTION = "Expected to have finished reduction"


class _Local(threading.local):
    is_streams_wait = False  # On a GPU, this wait would be a stream's, which nothing times or makes raise.


_local = _Local()
# gloo's send and recv can be waited for only once.
transfers: weakref.WeakSet[dist.Work] = weakref.WeakSet()
_aborted: weakref.WeakKeyDictionary[dist.Work, Communicator] = weakref.WeakKeyDictionary()
_interrupted: list[Communicator] = []  # at most one: the latest whose abort cut an operation short


def install() -> None:
    patching.around(native.Work, "wait", _wait)
    patching.around(native.Work, "is_completed", _is_completed)
    for owner, name in (
        (torch.autograd, "_engine_run_backward"),
        (dist, "_broadcast_coalesced"),
        (dist, "_verify_params_across_processes"),
        (native.Reducer, "_delay_all_reduce"),
    ):
        patching.around(owner, name, wait_natively)
    patching.around(native.Reducer, "_rebuild_buckets", _rebuild_buckets)
    patching.around(native.ProcessGroup, "abort", _abort)
    patching.around(native.Backend, "abort", _abort)
    aborting.listeners.append(_note_abort)
    for name in ("synchronize", "block_current_stream"):
        patching.around(native.Work, name, _order_streams)


def never_ending(group: dist.ProcessGroup) -> dist.Work:
    """Return a Work that only an abort ends. A receive from any source does not notice a lost peer."""
    backend = communicators.gloo_of(group)
    return backend.recv_anysource([torch.empty(1, device=devices.CPU)], _UNUSED_TAG)  # type: ignore[no-any-return]


def synchronize(communicator: Communicator | None = None) -> None:
    """Wait for all operations, or for those of one group."""
    for operation in communicators.unfinished():
        if communicator in (None, operation.communicator) and not operation.communicator.is_aborted:
            wait_as_stream(operation.work)


def wait_as_stream(work: dist.Work) -> None:
    """Wait where the program has not called `Work.wait`, through the taps, so that they see it block."""
    with _as_stream():
        on_behalf(work.wait)()


def wait_unobserved(work: dist.Work) -> None:
    """Wait as `wait_as_stream` does, but below the taps."""
    with _as_stream():
        _wait(true_wait, work)


@contextlib.contextmanager
def _as_stream() -> Iterator[None]:
    outer, _local.is_streams_wait = _local.is_streams_wait, True
    try:
        yield
    finally:
        _local.is_streams_wait = outer


def limit_wait(operation: Operation, limit_s: float | None = None) -> None:
    """Make a wait on the operation's Work raise, if it has its own timeout or NCCL's wait is blocking."""
    if limit_s or operation.communicator.handling.is_blocking_wait:
        operation.limit_s = limit_s or operation.timeout_s
        earliest_s = time.monotonic() + _SHORTEST_WAIT_S
        operation.raises_at_s = max(operation.start_s + operation.limit_s, earliest_s)
        watchdog.wake_at(operation.raises_at_s)


def _wait(original: Callable[..., bool], work: dist.Work, /, *args: Any, **kwargs: Any) -> bool:
    limit = tap.argument(args, kwargs, 0, "timeout")
    if (operation := pending.get(work)) is None:
        if not (communicator := _aborted.get(work) if _aborted else None):
            return work in transfers or original(work, *args, **kwargs)
        if limit or (communicator.handling.is_blocking_wait and not _local.is_streams_wait):
            raise communicator.aborted_error()
        return False
    if not _local.is_streams_wait:
        limit_wait(operation, limit.total_seconds() if isinstance(limit, timedelta) else limit)
    operation.has_waiter = True
    try:
        if not operation.has_failed:
            result = original(work)
            operation.close()
            return result
    except RuntimeError as error:
        if not _is_failure(operation, str(error)):
            pending.pop(work, None)
            raise
    finally:
        operation.has_waiter = False
    _block(operation)
    return False


def _order_streams(original: Callable[[dist.Work], None], work: dist.Work) -> None:
    if work in pending:
        wait_as_stream(work)
    else:
        original(work)


def _is_failure(operation: Operation, message: str) -> bool:
    """Return whether gloo's error is a failure of communication, rather than a mistake in the call."""
    if errors.is_lacking_in_gloo(message):
        unsupported.refuse(f"this {operation.name} ({message})")
    if errors.ABORT_MARK in message:
        operation.communicator.is_aborted = True
    return errors.is_transport_error(message)


def _block(operation: Operation) -> None:
    """Block on an operation that will never end, until its group is aborted.

    Only a wait that has a limit raises then. Any other returns, and leaves the tensors wrong.
    """
    operation.has_failed = operation.has_waiter = True
    try:
        sleep_until_aborted(operation.communicator)
    finally:
        operation.has_waiter = False
    if operation.limit_s < math.inf and not _local.is_streams_wait:
        if operation.has_expired:
            raise dist.DistBackendError(operation.timeout_message())
        raise operation.communicator.aborted_error()


def sleep_until_aborted(communicator: Communicator, until_s: float = math.inf) -> None:
    """Sleep inside gloo, so that no signal handler runs and `faultlab.recovery` sees a blocked thread."""
    while not communicator.is_aborted and (left_s := until_s - time.monotonic()) > 0:
        if (group := communicator.group()) is None:
            communicator.is_aborted = True
            return
        work = never_ending(group)
        del group
        try:
            true_wait(work, timedelta(seconds=min(left_s + 0.001, LONGEST_WAIT.total_seconds())))
        except RuntimeError as error:
            if errors.ABORT_MARK in str(error):
                communicator.is_aborted = True


def _is_completed(original: Callable[[dist.Work], bool], work: dist.Work) -> bool:
    if (operation := pending.get(work)) is None:
        return work in transfers or original(work)
    if operation.communicator.is_aborted:
        return True
    if operation.ends_in_wait and not operation.has_failed:
        try:
            true_wait(work)
        except RuntimeError:
            operation.has_failed = True
            return False
    elif not operation.has_succeeded():
        return False
    operation.close()
    return True


def wait_natively(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call C++ code that waits for an unknown operation, and block if that operation has failed."""
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        message = str(error)
        if not (errors.is_transport_error(message) or errors.is_lacking_in_gloo(message)):
            raise
        failed = next((op for op in communicators.unfinished() if op.has_failed), None)
        if failed is None and _interrupted and errors.ABORT_MARK in message:
            return None
        if failed is None or not _is_failure(failed, message):  # The error is from a real gloo group.
            raise
    _interrupted[:] = [failed.communicator]
    _block(failed)
    return None


def wait_for_tensor(original: Callable[..., Any], keys: Any, tensor: torch.Tensor) -> Any:
    """Wait for the functional collective that produces a tensor."""
    address = torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else 0  # type: ignore[attr-defined]
    operations = [op for op in list(pending.values()) if op.output == address]
    if not operations:
        result = wait_natively(original, keys, tensor)
        return tensor if result is None else result
    operation = operations[-1]
    limit_wait(operation)
    operation.has_waiter = True
    try:
        result = original(keys, tensor)
    except RuntimeError as error:
        if not _is_failure(operation, str(error)):
            raise
    else:
        operation.close()
        return result
    finally:
        operation.has_waiter = False
    _block(operation)
    return tensor


def _rebuild_buckets(original: Callable[[Any], bool], reducer: Any) -> Any:
    """Raise NCCL's error after an abort. NCCL lets the backward pass end, and fails the next operation."""
    try:
        return wait_natively(original, reducer)
    except RuntimeError as error:
        if not (_interrupted and _UNFINISHED_REDUCTION in str(error)):
            raise
    raise _interrupted[0].aborted_error()


def _abort(original: Callable[[Any], None], subject: object) -> None:
    if (group := communicators.group_of(subject)) is not None:
        _note_abort(group)
        communicators.of_group[group].abort()
    original(subject)


def _note_abort(group: object) -> None:
    """Mark a group as aborted, and drop its operations, which would keep it alive."""
    if not (communicator := communicators.of_group.get(group)):
        return
    communicator.is_aborted = communicator.is_closed = True
    for operation in communicators.unfinished():
        if operation.communicator is communicator:
            _aborted[operation.work] = communicator
            _interrupted[:] = [communicator]
    communicators.forget(communicator)
