"""Reads tensors on a GPU without waiting for it: the copy is queued, and used once the stream has made it."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from faultlab.c10d.taps import cuda_events
from faultlab.c10d.taps import streams as stream_waits
from faultlab.system.linux import start_aside

T = TypeVar("T")

_LOOK_S = 0.005
_STUCK_S = 0.25  # at exit, a stream that is this long in one wait is not waited for
_LONGEST_EXIT_S = 30.0


class _Pending(NamedTuple):
    events: list[cuda_events.Event]  # those not yet reached
    use: Callable[[], None]


class _Local(threading.local):
    def __init__(self) -> None:
        self.streams: set[tuple[int, int]] = set()  # with copies that no `then` has covered


_local = _Local()
_pending: deque[_Pending] = deque()
_using, _wanted = threading.RLock(), threading.Event()
_started = threading.Lock()  # taken by whoever starts the thread


def read(tensors: Sequence[torch.Tensor], work: Callable[..., T], unreadable: T) -> Callable[[], T]:
    """What `work` makes of the tensors' present values, on the CPU. Ask for it only within `then`."""

    def attempt(values: Sequence[torch.Tensor]) -> T:
        try:
            return work(*(value.cpu() for value in values))
        except Exception:  # a tensor subclass may raise anything, and the program's step must not
            return unreadable

    devices = {tensor.device for tensor in tensors}
    streams = [cuda_events.current_stream(device) for device in devices if cuda_events.serves(device)]
    if not streams:
        result = attempt(tensors)
        return lambda: result
    if None in streams:  # a graph would repeat the copy at each replay
        return lambda: unreadable
    try:
        copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    except Exception:
        return lambda: unreadable
    _local.streams.update(filter(None, streams))
    return lambda: attempt(copies)


def then(use: Callable[[], None]) -> None:
    """Calls it, in order and in any thread, when this thread's reads are complete, which may be never."""
    streams, _local.streams = _local.streams, set()
    if not (streams or _pending):
        use()
        return
    _use_complete()  # so copies do not pile up if the GPU makes them faster than they are used
    try:
        _pending.append(_Pending([cuda_events.Event(*stream) for stream in streams], use))
    except cuda_events.DriverError as error:
        stream_waits.note_blindness(error)
    if _started.acquire(blocking=False):
        start_aside(_follow)
    _wanted.set()


def finish(*, shuts_down: bool) -> None:
    """Before the process leaves. Its last step counts only if the GPU gets through it."""
    deadline_s = time.monotonic() + (_LONGEST_EXIT_S if shuts_down else _STUCK_S)
    while _use_complete() and time.monotonic() < deadline_s and stream_waits.blocked_s() < _STUCK_S:
        time.sleep(_LOOK_S)
    with _using:
        _pending.clear()  # no thread may be inside torch while Python shuts down


def _follow() -> None:
    while _wanted.wait():
        _wanted.clear()
        while _use_complete():
            time.sleep(_LOOK_S)


def _use_complete() -> bool:
    """Returns whether any are left."""
    if not _pending:
        return False
    with _using:
        try:
            with cuda_events.outside_captures():  # freeing a copy records an event
                while _pending and _is_complete(_pending[0]):
                    _pending[0].use()
                    _pending.popleft()
        except cuda_events.DriverError as error:
            stream_waits.note_blindness(error)
            _pending.clear()
        return bool(_pending)


def _is_complete(pending: _Pending) -> bool:
    pending.events[:] = [event for event in pending.events if not event.is_reached()]
    return not pending.events
