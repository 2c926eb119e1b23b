"""Taps the ways of waiting other than `Work.wait`: futures, callbacks, polls and `wait_tensor`.

A thread that waits for a callback, or sleeps between two polls, blocks where no tap sees it. So a watch is
recorded, from the moment at which the program first polled or added a callback.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._C import _distributed_c10d as native

from faultlab.c10d.taps import waits
from faultlab.observe import tap
from faultlab.observe.observer import ObservedCall, Observer
from faultlab.protocol import events

_POLLS_OVER = -1
_MAX_STORAGES = 4096  # DDP's operations are never waited for by tensor, so their entries would pile up.


class _Source(NamedTuple):
    """The operations whose end a future stands for."""

    calls: tuple[ObservedCall, ...]
    # The future comes from `then` or `collect_all`, so it may end later than the operations.
    derived: bool = False


_sources: weakref.WeakKeyDictionary[object, _Source] = weakref.WeakKeyDictionary()
_by_storage: dict[int, ObservedCall] = {}  # The key is an address, which keeps no tensor alive.
_add_done_callback = torch._C.Future.add_done_callback
_address_of = torch._C._storage_address  # type: ignore[attr-defined]


def install() -> None:
    tap.patch(native.Work, "get_future", _get_future)
    tap.patch(native.Work, "is_completed", _poll)
    tap.patch(torch._C.Future, "done", _poll)
    tap.patch(torch._C.Future, "wait", _wait)
    tap.patch(torch._C, "wait", _wait)  # torch.jit.wait calls this.
    tap.patch(torch._C, "_collect_all", _collect_all)
    for name, how in (("then", "then"), ("add_done_callback", "callback")):
        tap.patch(torch._C.Future, name, functools.partial(_add_callback, how))


def _calls_of(subject: object) -> tuple[ObservedCall, ...]:
    if isinstance(subject, native.Work):
        return (call,) if (call := waits.call_of(subject)) else ()
    return source.calls if isinstance(subject, torch._C.Future) and (source := _sources.get(subject)) else ()


def _get_future(observer: Observer, original: Callable[..., Any], work: object) -> Any:
    future = original(work)
    if calls := _calls_of(work):
        _sources[future] = _Source(calls)
    return future


def _collect_all(observer: Observer, original: Callable[..., Any], futures: list[object]) -> Any:
    collected = original(futures)
    calls_by_future = [_calls_of(future) for future in futures]
    if all(calls_by_future):
        _sources[collected] = _Source(
            tuple(call for calls in calls_by_future for call in calls), derived=True
        )
    return collected


def _wait(observer: Observer, original: Callable[..., Any], future: object) -> Any:
    if not (calls := _calls_of(future)):
        return waits.wait_for_unknown("a future", observer, original, future)
    if not _sources[future].derived:
        return waits.wait_for(observer, calls[0], functools.partial(original, future))
    for call in calls:
        observer.emit(events.Awaited, call=call.n)
    return waits.wait_for_any(observer, original, future, sure=calls)


def _poll(observer: Observer, original: Callable[..., bool], subject: object) -> bool:
    is_over = original(subject)
    for call in _calls_of(subject):
        if call.polling is None:
            call.polling = observer.watch("poll", call)
        if is_over and call.polling != _POLLS_OVER:
            observer.end_watch(call.polling)
            call.polling = _POLLS_OVER
    return is_over


def _add_callback(
    how: str, observer: Observer, original: Callable[..., Any], future: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Add the program's callback. It makes gloo's thread take the GIL, so adding ours adds no deadlock."""
    calls = _calls_of(future)
    if calls and waits.local.thread.hooked is None:  # DDP itself waits for what its hook returns.
        watches = [observer.watch(how, call) for call in calls]
        _add_done_callback(future, functools.partial(_end_watches, observer, watches))
    following = original(future, *args, **kwargs)
    if calls and following is not None:
        _sources[following] = _Source(calls, derived=True)
    return following


def _end_watches(observer: Observer, watches: list[int | None], future: object) -> None:
    for watch in watches:
        observer.end_watch(watch)


def note_tensors(call: ObservedCall, tensors: Iterable[torch.Tensor]) -> None:
    """Remember the tensors of an operation that C++ has issued, in case the program waits for one of them."""
    for tensor in filter(torch._C._has_storage, tensors):
        _by_storage.pop(address := _address_of(tensor), None)  # The entry then counts as the newest.
        _by_storage[address] = call
    if len(_by_storage) > 2 * _MAX_STORAGES:
        for address in list(_by_storage)[:-_MAX_STORAGES]:
            _by_storage.pop(address, None)


def wait_tensor(observer: Observer, original: Callable[..., Any], keys: Any, tensor: torch.Tensor) -> Any:
    """Wait for a functional collective. Like torch, this finds the operation by the tensor's storage."""
    call = _by_storage.pop(_address_of(tensor), None) if torch._C._has_storage(tensor) else None
    if call is None and tensor.numel() == 0:  # A send is waited for with an empty tensor.
        sends = (address for address, earlier in _by_storage.copy().items() if earlier.op == "send")
        call = _by_storage.pop(next(sends, 0), None)
    if call is None:
        return waits.wait_for_unknown("a tensor", observer, original, keys, tensor)
    return waits.wait_for(observer, call, functools.partial(original, keys, tensor))
