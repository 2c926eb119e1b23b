"""Reads tensors on a GPU without waiting for the GPU.

`read` queues a copy to the CPU, and `then` runs a function once the stream has made the copies. For tensors
that are on the CPU already, both happen at once.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from faultlab.c10d.taps import cuda_events, streams
from faultlab.system.linux import start_aside

T = TypeVar("T")

_POLL_S = 0.005
_STUCK_S = 0.25  # At exit, a stream that has been in one wait for this long is not waited for.
_LONGEST_EXIT_S = 30.0


class _Pending(NamedTuple):
    events: list[cuda_events.Event]  # The events that have not been reached yet.
    use: Callable[[], None]


class _Local(threading.local):
    def __init__(self) -> None:
        self.streams: set[tuple[int, int]] = set()  # The streams with copies that no `then` has covered.


_local = _Local()
_pending: deque[_Pending] = deque()
_using, _wanted = threading.RLock(), threading.Event()
_started = threading.Lock()  # Whoever starts the thread takes this, and never releases it.


def read(tensors: Sequence[torch.Tensor], work: Callable[..., T], unreadable: T) -> Callable[[], T]:
    """Return a function that applies `work` to the tensors' present values. Call it only within `then`."""

    def attempt(values: Sequence[torch.Tensor]) -> T:
        try:
            return work(*(value.cpu() for value in values))
        except Exception:  # A tensor subclass may raise anything, and the program's step must not.
            return unreadable

    devices = {tensor.device for tensor in tensors}
    current = [cuda_events.current_stream(device) for device in devices if cuda_events.serves(device)]
    if not current:
        result = attempt(tensors)
        return lambda: result
    if None in current:  # A graph would repeat the copy at each replay.
        return lambda: unreadable
    try:
        copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    except Exception:
        return lambda: unreadable
    _local.streams.update(stream for stream in current if stream)
    return lambda: attempt(copies)


def then(use: Callable[[], None]) -> None:
    """Call `use`, in order and in any thread, once this thread's reads are complete, which may be never."""
    copying, _local.streams = _local.streams, set()
    if not (copying or _pending):
        use()
        return
    _use_complete()  # Otherwise copies would pile up if the GPU made them faster than they are used.
    try:
        _pending.append(_Pending([cuda_events.Event(*stream) for stream in copying], use))
    except cuda_events.DriverError as error:
        streams.note_lost_track(error)
    if _started.acquire(blocking=False):
        start_aside(_follow)
    _wanted.set()


def finish(*, shuts_down: bool) -> None:
    """Use the remaining reads before the process exits. Its last step counts only if the GPU completes it."""
    catch_up(_LONGEST_EXIT_S if shuts_down else _STUCK_S)
    with _using:
        _pending.clear()  # No thread may be inside torch while Python shuts down.


def catch_up(limit_s: float = _LONGEST_EXIT_S) -> None:
    """Use the reads that have been started, unless their stream is stuck."""
    deadline_s = time.monotonic() + limit_s
    while _use_complete() and time.monotonic() < deadline_s and streams.blocked_s() < _STUCK_S:
        time.sleep(_POLL_S)


def _follow() -> None:
    while _wanted.wait():
        _wanted.clear()
        while _use_complete():
            time.sleep(_POLL_S)


def _use_complete() -> bool:
    """Use the reads that are complete, and return whether any are left."""
    if not _pending:
        return False
    with _using:
        try:
            with cuda_events.outside_captures():  # Freeing a copy records an event.
                while _pending and _is_complete(_pending[0]):
                    _pending[0].use()
                    _pending.popleft()
        except cuda_events.DriverError as error:
            streams.note_lost_track(error)
            _pending.clear()
        return bool(_pending)


def _is_complete(pending: _Pending) -> bool:
    pending.events[:] = [event for event in pending.events if not event.is_reached()]
    return not pending.events
