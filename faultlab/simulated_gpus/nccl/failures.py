"""Waits for operations, and fails as NCCL does.

gloo raises as soon as a peer is gone, but NCCL leaves the thread blocked. So every way to wait is wrapped.
The wrapper catches gloo's error and calls `_block`, which returns or raises only when the operation times out
or its group is aborted.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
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
from faultlab.simulated_gpus.nccl.communicators import Communicator, OnTimeout, Operation, pending, true_wait

_UNUSED_TAG = 0x7FA0CC1
LONGEST_WAIT_S = 30 * 86400.0  # gloo's arithmetic overflows on much longer timeouts.
_UNFINISHED_REDUCTION = "Expected to have finished reduction"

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
    patching.around(native.ProcessGroup, "shutdown", _shut_down)
    patching.around(native.ProcessGroup, "abort", _abort)
    patching.around(native.Backend, "abort", _abort)
    aborting.listeners.append(_note_abort)
    for name in ("synchronize", "block_current_stream"):
        patching.around(native.Work, name, _order_streams)


def aborted_error(communicator: Communicator) -> Exception:
    return dist.DistBackendError(f"NCCL communicator was aborted on rank {communicator.rank}.")


def never_ending(group: dist.ProcessGroup) -> dist.Work:
    """Return a Work that only an abort ends. A receive from any source does not notice a lost peer."""
    backend: Any = group._get_backend(devices.CPU)
    return backend.recv_anysource([torch.empty(1, device=devices.CPU)], _UNUSED_TAG)  # type: ignore[no-any-return]


def synchronize(communicator: Communicator | None = None) -> None:
    """Wait for all operations, or for those of one group."""
    for operation in communicators.unfinished():
        if communicator in (None, operation.communicator) and not operation.communicator.is_aborted:
            on_behalf(operation.work.wait)()


def wait_unobserved(work: dist.Work) -> bool:
    """Wait as NCCL's `Work.wait` does, but below the taps."""
    return _wait(true_wait, work)


def _wait(original: Callable[..., bool], work: dist.Work, /, *args: Any, **kwargs: Any) -> bool:
    if (operation := pending.get(work)) is None:
        if not (communicator := _aborted.get(work) if _aborted else None):
            return work in transfers or original(work, *args, **kwargs)
        if args or kwargs or communicator.on_timeout is OnTimeout.RAISE:
            raise aborted_error(communicator)
        return False
    limit = tap.argument(args, kwargs, 0, "timeout")
    limit_s = (limit.total_seconds() if isinstance(limit, timedelta) else limit) or math.inf
    until_s, operation.has_waiter = time.monotonic() + limit_s, True
    try:
        if not operation.has_failed:
            result = original(work, *args, **kwargs)
            operation.close()
            return result
    except RuntimeError as error:
        if not _is_failure(operation, str(error)) and not (limit and errors.is_timeout(str(error))):
            pending.pop(work, None)
            raise
    finally:
        operation.has_waiter = False
    _block(operation, until_s, limit_s)
    return False


def _order_streams(original: Callable[[dist.Work], None], work: dist.Work) -> None:
    if work in pending:
        on_behalf(work.wait)()
    else:
        original(work)


def _is_failure(operation: Operation, message: str) -> bool:
    """Return whether gloo's error is a failure of communication, rather than a mistake in the call."""
    if errors.is_lacking_in_gloo(message):
        unsupported.refuse(f"this {operation.name} ({message})")
    if errors.ABORT_MARK in message:
        operation.communicator.is_aborted = True
    return errors.is_transport_error(message)


def _block(operation: Operation, until_s: float = math.inf, limit_s: float = math.inf) -> None:
    """Block on an operation that will never end, until it times out or its group is aborted.

    `limit_s` is the wait's own timeout, which runs out at `until_s`. Only a blocking wait raises. Any
    other returns once the group is aborted, and leaves the tensors wrong.
    """
    communicator, policy = operation.communicator, operation.communicator.on_timeout
    if policy is OnTimeout.RAISE and limit_s == math.inf:
        until_s, limit_s = operation.deadline_s, operation.timeout_s
    deadline_s = operation.deadline_s if communicator.has_watchdog else math.inf
    operation.has_failed = operation.has_waiter = True
    try:
        _sleep(communicator, min(deadline_s, until_s))
        if deadline_s <= until_s:
            communicators.time_out(operation)
    finally:
        operation.has_waiter = False
    was_aborted, communicator.is_aborted = communicator.is_aborted, True
    if limit_s < math.inf:
        timed_out = dist.DistBackendError(operation.timeout_message(limit_s))
        raise aborted_error(communicator) if was_aborted else timed_out


def _sleep(communicator: Communicator, until_s: float) -> None:
    """Sleep inside gloo, so that no signal handler runs and `faultlab.recovery` sees a blocked thread."""
    while not communicator.is_aborted:
        if (group := communicator.group()) is None:
            communicator.is_aborted = True
            return
        work, left_s = never_ending(group), until_s - time.monotonic()
        del group
        try:
            true_wait(work, timedelta(seconds=min(max(left_s, 0) + 0.001, LONGEST_WAIT_S)))
        except RuntimeError as error:
            if errors.ABORT_MARK in str(error):
                communicator.is_aborted = True
        if time.monotonic() >= until_s:
            return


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
            if _interrupted[0].on_timeout is not OnTimeout.RAISE:
                return None
            raise aborted_error(_interrupted[0]) from None
        if failed is None or not _is_failure(failed, message):  # The error is from a real gloo group.
            raise
    _block(failed)
    _interrupted[:] = [failed.communicator]
    return None


def wait_for_tensor(original: Callable[..., Any], keys: Any, tensor: torch.Tensor) -> Any:
    """Wait for the functional collective that produces a tensor."""
    address = torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else 0  # type: ignore[attr-defined]
    operations = [op for op in list(pending.values()) if op.output == address]
    if not operations:
        result = wait_natively(original, keys, tensor)
        return tensor if result is None else result
    operation = operations[-1]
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
    raise aborted_error(_interrupted[0])


def _shut_down(original: Callable[[Any], None], group: dist.ProcessGroup) -> None:
    if communicator := communicators.of_group.get(group):
        synchronize(communicator)
        communicators.forget(communicator)
    original(group)


def _abort(original: Callable[[Any], None], subject: object) -> None:
    for group, communicator in list(communicators.of_group.items()):
        if subject is group or subject is group._get_backend(devices.CPU):  # type: ignore[attr-defined]
            _note_abort(group)
            communicators.abort_group(communicator)
    original(subject)


def _note_abort(group: object) -> None:
    """Mark a group as aborted, and drop its operations, which would keep it alive."""
    if not (communicator := communicators.of_group.get(group)):
        return
    communicator.is_aborted = True
    for operation in communicators.unfinished():
        if operation.communicator is communicator:
            _aborted[operation.work] = communicator
            _interrupted[:] = [communicator]
    communicators.forget(communicator)
