"""Follows NCCL's operations, whose calls return as soon as the work is queued on a stream.

What blocks on a peer is then the stream, and the program blocks only when it next needs a value. So a wait is
recorded for the time that a stream spends on an operation. A mark is placed on the stream before the wait and
another after it, and one thread polls the marks of all streams. Only a fault that must act in the calling
thread makes the program wait for its GPU.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C import _distributed_c10d as native

from faultlab.c10d.taps import groups
from faultlab.c10d.taps.cuda_events import DriverError, progress_on
from faultlab.observe import tap
from faultlab.observe.observer import (
    GroupView,
    ObservedCall,
    Observer,
    OpenWait,
    Progress,
    RecordedWait,
    Timeout,
)
from faultlab.protocol import events
from faultlab.system.linux import start_aside

_POLL_S = 0.002  # A stream cannot report its progress without blocking or calling back.
_NOTABLE_S = 0.05  # Smaller errors in the times of a wait are not recorded.
_LAST_POLL_S = 0.5

aborted: weakref.WeakSet[GroupView] = weakref.WeakSet()  # The groups whose abort has begun.
stopped: weakref.WeakSet[GroupView] = weakref.WeakSet()  # The groups whose abort has returned.


class _Mark(NamedTuple):
    wait: _StreamWait
    is_end: bool
    is_reached: Callable[[], bool]
    placed_s: float


@dataclass
class _Stream:
    marks: deque[_Mark] = field(default_factory=deque)  # The marks that have not been reached, in order.
    ends: int = 0  # How many of the marks end a wait.
    behind_s: float = 0.0  # When the stream was last seen not to have reached the first mark.


_streams: dict[Hashable, _Stream] = {}
_changing, _polling = threading.RLock(), threading.Lock()
_wanted = threading.Event()  # This is set while there are marks to poll.


def begin(observer: Observer, call: ObservedCall, timeout: Timeout | None) -> OpenWait:
    """Begin a wait for `call`: the current stream's if the call is queued, and otherwise this thread's."""
    if call.progress is None or (stream := call.progress.stream()) is None:
        return observer.wait(call, timeout)
    return _StreamWait(observer, call, call.progress, stream, timeout)


def blocked_s() -> float:
    """Return the longest time that any stream has now spent in one wait."""
    poll_before_exit(shuts_down=False)
    queues = [list(stream.marks) for stream in list(_streams.values())]
    began_s = [marks[0].wait.began_s for marks in queues if marks and marks[0].is_end]
    return time.monotonic() - min(began_s) if began_s else 0.0


def poll_before_exit(*, shuts_down: bool) -> None:
    """Poll the streams once more before the exit. Python's shutdown is slow, and stops the polling thread."""
    if _streams and _polling.acquire(timeout=_LAST_POLL_S):
        try:
            _poll()
        finally:
            _polling.release()
    if not shuts_down:
        return
    for stream in list(_streams.values()):
        for mark in list(stream.marks):
            if mark.is_end:
                mark.wait.observer.emit(events.Unseen, wait=mark.wait.record().n)


class _StreamWait:
    """A stream's wait. It is recorded once the stream is past earlier waits, as only then can it block."""

    def __init__(
        self,
        observer: Observer,
        call: ObservedCall,
        progress: Progress,
        key: Hashable,
        timeout: Timeout | None,
    ) -> None:
        self.observer, self._call, self._progress, self._timeout = observer, call, progress, timeout
        self._key, self._thread = key, threading.get_native_id()
        self.recorded: RecordedWait | None = None
        self.began_s, self._is_over = 0.0, False
        with _changing:
            if not _streams:
                start_aside(lambda: _keep_polling(observer))
            self._stream = _streams.setdefault(key, _Stream())
            if call.faults:
                self.recorded, self.began_s = observer.wait(call, timeout), time.monotonic()
            elif not self._stream.ends:
                self.record()
        self._place(is_end=False)

    def record(self) -> RecordedWait:
        with _changing:
            if self.recorded is None:
                self.recorded = self.observer.quiet_wait(self._call, self._timeout, self._thread)
                self.began_s = time.monotonic()
            return self.recorded

    def end(self, ended: str, error: BaseException | None = None) -> None:
        """Note that the call has returned to the program. The stream may still be waiting."""
        if ended != "completed":
            self._finish(ended, error)
        elif self.recorded and self.recorded.has_faults_to_fire():
            self._hold_for_faults(self.recorded)
        else:
            self._place(is_end=True)

    def _hold_for_faults(self, recorded: RecordedWait) -> None:
        """Keep the thread here while a fault has yet to fire after the operation, or in this thread."""
        is_reached = self._marker(is_end=True)
        try:
            while recorded.has_faults_to_fire():
                if _ask(is_reached):
                    break
                time.sleep(_POLL_S)
            else:
                self._place(is_end=True, is_reached=is_reached)
                return
        except BaseException as error:  # A signal handler has raised.
            self._finish("raised", error)
            raise
        self._finish(self._outcome())

    def _marker(self, *, is_end: bool) -> Callable[[], bool]:
        try:
            is_reached, view = self._progress.mark(self._key, is_end=is_end), self._call.group
        except DriverError as error:
            note_lost_track(error)
            return lambda: True
        if self._progress.needs_work and view:
            # An abort returns once the kernels have ended, which their Work need not show.
            return lambda: view in stopped or is_reached()
        return is_reached

    def _place(self, *, is_end: bool, is_reached: Callable[[], bool] | None = None) -> None:
        mark = _Mark(self, is_end, is_reached or self._marker(is_end=is_end), time.monotonic())
        with _changing:
            self._stream.marks.append(mark)
            self._stream.ends += is_end
        _wanted.set()

    def on_reached(self, mark: _Mark) -> None:
        if self._is_over:
            return
        recorded, behind_s = self.record(), self._stream.behind_s
        if not mark.is_end:
            if (queued_s := behind_s - self.began_s) > _NOTABLE_S:
                self.observer.emit(events.Queued, wait=recorded.n, seconds=queued_s)
            return
        self._is_over, ended = True, self._outcome()
        # This thread can lose the GIL for long at any line, so the time that is checked is the one recorded.
        seen_s = noted_s = max(behind_s, mark.placed_s, self.began_s)
        while (now_s := time.monotonic()) - noted_s > _NOTABLE_S:
            self.observer.emit(events.Unseen, wait=recorded.n, seconds=now_s - seen_s)
            noted_s = now_s
        recorded.end_at(ended, now_s)

    def _outcome(self) -> str:
        """Return how the wait ended. After an abort, a stream goes on as if the operation had succeeded."""
        if (view := self._call.group) is None:
            return "completed"
        if view not in aborted and time.monotonic() - self.began_s > _NOTABLE_S and _has_failed(view):
            aborted.add(view)
        return "aborted" if view in aborted else "completed"

    def _finish(self, ended: str, error: BaseException | None = None) -> None:
        with _changing:
            recorded, self._is_over = self.record(), True
        recorded.end(ended, error)


def _has_failed(view: GroupView) -> bool:
    """Return whether NCCL's watchdog has found an error. It may abort the group without an exit."""
    group: Any = groups.group_of(view)
    backends = [group._get_backend(device) for device in group._device_types] if group else []
    return any(int(backend.get_error()) for backend in backends if hasattr(backend, "get_error"))


def _ask(is_reached: Callable[[], bool]) -> bool:
    try:
        return is_reached()
    except (DriverError, RuntimeError) as error:
        note_lost_track(error)
        return True


def note_lost_track(error: Exception) -> None:
    if observer := tap.observer:
        observer.emit(events.Blind, reason=f"the GPU's progress could not be followed: {error}")


def _keep_polling(observer: Observer) -> None:
    while _wanted.wait() and tap.observer is observer:
        _wanted.clear()
        time.sleep(_POLL_S)
        with _polling:
            if tap.observer is observer and _poll():
                _wanted.set()


def _poll() -> bool:
    """Handle the marks that have been reached, and return whether any are left."""
    streams = list(_streams.values())
    for stream in streams:
        while stream.marks:
            mark, now_s = stream.marks[0], time.monotonic()
            mark.wait.record()
            if not _ask(mark.is_reached):
                stream.behind_s = now_s
                break
            mark.wait.on_reached(mark)
            with _changing:
                stream.marks.popleft()
                stream.ends -= mark.is_end
    return any(stream.marks for stream in streams)


# Issuing an operation, alone or in a batch


class _Local(threading.local):
    batch: list[ObservedCall] | None = None  # This is set while NCCL only collects what this thread issues.


_local = _Local()
# The key is the Work that a batch shares.
batches: weakref.WeakKeyDictionary[object, list[ObservedCall]] = weakref.WeakKeyDictionary()


def install() -> None:
    tap.patch(native.ProcessGroup, "_start_coalescing", _start_batch)
    tap.patch(native.ProcessGroup, "_end_coalescing", _end_batch)


def track_progress(
    observer: Observer, call: ObservedCall, device: torch.device, *, is_blocking: bool
) -> None:
    """Give `call` its progress. A captured operation runs when its graph is replayed, which nothing shows."""
    progress = progress_on(device, is_blocking=is_blocking)
    if progress.stream() is None:
        observer.emit(events.Transport, name="a CUDA graph")
    else:
        call.progress = progress


def is_batching() -> bool:
    return _local.batch is not None


def issue(observer: Observer, call: ObservedCall, progress: Progress, enqueue: Callable[[], Any]) -> Any:
    """Queue an operation, and return a boxed Work, which can be null, or a pair that ends with one."""

    def enqueue_and_follow() -> Any:
        result = enqueue()
        progress.issued(native.Work.unbox(result[1] if isinstance(result, tuple) else result))
        return result

    if _local.batch is not None:
        _local.batch.append(call)
    if not progress.is_blocking:
        return _connecting(observer, [call], enqueue_and_follow)
    wait = begin(observer, call, call.timeout)
    try:
        result = enqueue_and_follow()
        observer.issued(call)
    except BaseException as error:
        wait.end("raised", error)
        raise
    wait.end("completed")
    return result


def _connecting(observer: Observer, calls: list[ObservedCall], enqueue: Callable[[], Any]) -> Any:
    """Call `enqueue` as a wait. NCCL connects to a peer on first use, which blocks even an async call."""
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
