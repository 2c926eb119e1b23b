"""How to tell how far a queued operation has got."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from faultlab.c10d.taps.streams import cuda_events
from faultlab.observe.observer import Progress

Marker = Callable[[], bool]  # whether the stream has got there

_SUCCESS = 0  # of torch's WorkResult
# Without the taps, which would take these for the program's calls.
_is_completed, _wait, _is_done = native.Work.is_completed, native.Work.wait, torch._C.Future.done


def for_device(device: torch.device, *, is_blocking: bool) -> Progress:
    kind = _ByEvents if cuda_events.serves(device) else _ByWork
    return kind(device, is_blocking)


class _ByEvents(Progress):
    def __init__(self, device: torch.device, is_blocking: bool) -> None:
        self._device, self.is_blocking = device, is_blocking
        self._result: Any = None

    def issued(self, work: Any) -> None:
        if work is not None:
            # The watchdog completes this future. The ordinary one is complete from the start.
            self._result = work.get_future_result()

    def is_over(self) -> bool:
        return self._result is not None and _is_done(self._result) and self._result.value() == _SUCCESS

    def stream(self) -> Hashable | None:
        return cuda_events.current_stream(self._device)

    def mark(self, stream: Any, *, is_end: bool) -> Marker:
        return cuda_events.Event(*stream).is_reached


class _ByWork(Progress):
    """Without CUDA, only the Work can tell. A blocking call returns none, so it is issued asynchronously."""

    needs_work = True

    def __init__(self, device: torch.device, is_blocking: bool) -> None:
        self._device, self.is_blocking = device, is_blocking
        self._work: Any = None

    def issued(self, work: Any) -> None:
        self._work = work
        if self.is_blocking and work is not None:
            _wait(work)  # it only orders the streams

    def is_over(self) -> bool:
        if (work := self._work) is not None and not _is_completed(work):
            return False
        self._work = None  # it holds the group's connections
        return True

    def stream(self) -> Hashable | None:
        return self._device

    def mark(self, stream: Any, *, is_end: bool) -> Marker:
        return self.is_over if is_end else lambda: True
