"""Issues an operation on NCCL, alone or in a batch."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from faultlab.c10d.taps.streams import stream_waits
from faultlab.c10d.taps.streams.progress import for_device
from faultlab.observe import tap
from faultlab.observe.observer import ObservedCall, Observer, Progress
from faultlab.protocol import events


class _Local(threading.local):
    batch: list[ObservedCall] | None = None  # while NCCL only collects what this thread issues


_local = _Local()
batches: weakref.WeakKeyDictionary[object, list[ObservedCall]] = (
    weakref.WeakKeyDictionary()
)  # by their one Work


def install() -> None:
    tap.patch(native.ProcessGroup, "_start_coalescing", _start_batch)
    tap.patch(native.ProcessGroup, "_end_coalescing", _end_batch)


def follow(observer: Observer, call: ObservedCall, device: torch.device, *, is_blocking: bool) -> None:
    """A captured operation runs only when its graph is replayed, which nothing shows."""
    progress = for_device(device, is_blocking=is_blocking)
    if progress.stream() is None:
        observer.emit(events.Transport, name="a CUDA graph")
    else:
        call.progress = progress


def is_batching() -> bool:
    return _local.batch is not None


def issue(observer: Observer, call: ObservedCall, progress: Progress, enqueue: Callable[[], Any]) -> Any:
    """Returns the operator's result: a boxed Work, which can be a null one, or a pair that ends with it."""

    def enqueue_and_follow() -> Any:
        result = enqueue()
        progress.issued(native.Work.unbox(result[1] if isinstance(result, tuple) else result))
        return result

    if _local.batch is not None:
        _local.batch.append(call)
    if not progress.is_blocking:
        return _connecting(observer, [call], enqueue_and_follow)
    wait = stream_waits.begin(observer, call, call.timeout)
    try:
        result = enqueue_and_follow()
        observer.issued(call)
    except BaseException as error:
        wait.end("raised", error)
        raise
    wait.end("completed")
    return result


def _connecting(observer: Observer, calls: list[ObservedCall], enqueue: Callable[[], Any]) -> Any:
    """NCCL connects to a peer when it first needs it, and that blocks even an asynchronous call."""
    thread = threading.get_native_id()
    waits = [observer.quiet_wait(call, call.timeout, thread) for call in calls]
    try:
        work = enqueue()
    except BaseException as error:
        for wait in waits:
            wait.end("raised", error)
        raise
    for wait in waits:
        wait.end("passed")
    return work


def _start_batch(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _local.batch = []


def _end_batch(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    calls, _local.batch = _local.batch or [], None
    work = _connecting(observer, calls, functools.partial(original, *args, **kwargs))
    if calls and work is not None:
        batches[work] = calls
        for call in calls:
            assert call.progress
            call.progress.issued(work)
    return work
