"""Gives every operation a future with the value that NCCL's has: the list of its output tensors.

The exception is an even `all_gather`, which NCCL receives into one stacked tensor. Its list has only that.

gloo has no future for a reduce-scatter, a send or a receive, and where an adapter has replaced the tensors,
its future would hold the wrong ones. So gloo's future is used only for an operation that works in place on
the program's own tensors. Any other operation gets a deferred future. The first call that needs its result
waits for the operation and then completes it, so it fails just as a stream does.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import patching
from faultlab.simulated_gpus.nccl import communicators, failures


class _Outputs(NamedTuple):
    tensors: list[torch.Tensor]
    are_in_place: bool
    are_stacked: bool

    def value(self) -> list[torch.Tensor]:
        """Return the future's value. Unless the tensors `are_in_place`, the operation must be over."""
        return [torch.stack(self.tensors).detach()] if self.are_stacked else self.tensors


_outputs: weakref.WeakKeyDictionary[dist.Work, _Outputs] = weakref.WeakKeyDictionary()
_values: weakref.WeakKeyDictionary[object, list[torch.Tensor]] = weakref.WeakKeyDictionary()  # by future
_deferred: weakref.WeakKeyDictionary[object, list[dist.Work]] = weakref.WeakKeyDictionary()  # by future


def install() -> None:
    future = torch._C.Future
    patching.around(dist.Work, "get_future", _get_future)
    patching.around(dist.Work, "result", _get_result)
    patching.around(future, "wait", _wait)
    patching.around(torch._C, "wait", _wait)
    patching.answer(future, "value", functools.partial(_value, on_behalf(future.value)))
    for name in ("done", "then", "add_done_callback"):
        patching.around(future, name, _when_complete)
    patching.around(torch._C, "_collect_all", _collect_all)
    patching.around(dist.ProcessGroup, "_start_coalescing", _start_coalescing)
    patching.around(dist.ProcessGroup, "_end_coalescing", _end_coalescing)


def note_outputs(work: dist.Work, name: str, tensors: list[torch.Tensor], *, is_in_place: bool) -> None:
    """Remember the outputs of an operation whose Work the program is given. `name` is the operator."""
    are_stacked = name == "allgather_" and len({tensor.shape for tensor in tensors}) == 1
    _outputs[work] = _Outputs([] if name == "barrier" else tensors, is_in_place, are_stacked)


def _get_future(original: Callable[[dist.Work], Any], work: dist.Work) -> Any:
    if (outputs := _outputs.get(work)) is None:
        return original(work)
    if not outputs.are_in_place:
        return _defer([work])
    future = original(work)
    _values[future] = outputs.tensors
    return future


def _get_result(original: Callable[[dist.Work], Any], work: dist.Work) -> Any:
    if (outputs := _outputs.get(work)) is None:
        return original(work)
    if work in communicators.pending:
        failures.wait_as_stream(work)
    return outputs.value()


def _defer(works: list[dist.Work]) -> Any:
    future: Any = torch._C.Future([])
    _deferred[future] = works
    return future


def _complete(future: Any, wait: Callable[[dist.Work], object] = failures.wait_as_stream) -> None:
    if isinstance(future, torch._C.Future) and (works := _deferred.get(future)) is not None:
        for work in works:
            wait(work)
        if _deferred.pop(future, None) is not None:  # Another thread may have been first.
            values = [_outputs[work].value() for work in works if work in _outputs]
            future.set_result([tensor for tensors in values for tensor in tensors])


def _result(original: Callable[[Any], Any], future: Any) -> Any:
    """Return a future's value. After an abort, that is still the tensors, with whatever is in them."""
    result = failures.wait_natively(original, future)
    return _values.get(future) if result is None else result


def _wait(original: Callable[[Any], Any], future: Any) -> Any:
    _complete(future, failures.wait_unobserved)  # The tap on this call has already recorded the wait.
    return _result(original, future)


def _value(original: Callable[[Any], Any], future: Any) -> Any:
    _complete(future)
    return _result(original, future)


def _when_complete(original: Callable[..., Any], future: Any, /, *args: Any, **kwargs: Any) -> Any:
    _complete(future)
    return original(future, *args, **kwargs)


def _collect_all(original: Callable[[list[Any]], Any], futures: list[Any]) -> Any:
    for future in futures:
        _complete(future)
    return original(futures)


class _Coalesced(patching.StandIn):
    """Replaces the single Work that NCCL returns for operations which it launches together."""

    stands_for = dist.Work

    def __init__(self, works: list[dist.Work]) -> None:
        self._works = works

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        results = [on_behalf(work.wait)(*args, **kwargs) for work in self._works]
        return False not in results

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        return _defer(self._works)


def _start_coalescing(original: Callable[..., None], group: dist.ProcessGroup, device: object) -> None:
    if communicator := communicators.of_group.get(group):
        communicator.coalesced = []
    else:
        original(group, device)


def _end_coalescing(original: Callable[..., Any], group: dist.ProcessGroup, device: object) -> Any:
    if not (communicator := communicators.of_group.get(group)):
        return original(group, device)
    works, communicator.coalesced = communicator.coalesced or [], None
    return _Coalesced(works)
