"""Stand-ins for an operation that a `skip` or `timeout` fault leaves out."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from faultlab.observe.observer import ObservedCall, Observer
from faultlab.protocol import events

_UNUSED_TAG = 0x7FA017AB

_works: list[dist.Work] = []  # C++ can reach a Python Work only while Python holds it too.


class _FinishedWork(dist.Work):
    def __init__(self, tensors: list[torch.Tensor], error: str | None, source: int) -> None:
        super().__init__()
        self._tensors, self._error, self._source = tensors, error, source

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._error:
            raise RuntimeError(self._error)
        return True

    def is_completed(self) -> bool:
        return True

    def _source_rank(self) -> int:
        return self._source

    def get_future(self) -> Any:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._tensors)
        # Only a callback that raises fails a future in C++'s eyes. With set_exception, DDP segfaults.
        return future.then(lambda done: self.wait() and done.value())


def finished_work(group: dist.ProcessGroup, tensors: list[torch.Tensor], error: str | None) -> Any:
    """Return a boxed Work that has already ended. An any-source recv claims to be from the next rank."""
    _works.append(_FinishedWork(tensors, error, (group.rank() + 1) % group.size()))
    return _works[-1].boxed()


def time_out(observer: Observer, call: ObservedCall, group: dist.ProcessGroup) -> str | None:
    """Make the group really time out, and return the backend's message.

    A short timeout on the operation itself would not do, because it completes if the peers are waiting.
    """
    if group._get_backend_name() != "gloo" or group.size() < 2:
        observer.emit(events.Blind, reason="`do: timeout` needs a gloo group of two or more ranks")
        return None
    backend: Any = group._get_backend(torch.device("cpu"))
    wait = observer.wait(call, call.timeout)
    try:
        backend.recv_anysource([torch.empty(1)], _UNUSED_TAG).wait(timedelta(milliseconds=1))
    except RuntimeError as error:
        wait.end("raised", error)
        return str(error)
    raise AssertionError("a receive that nobody sends to has completed")
