"""How a program learns that an operation is over, other than by `Work.wait`: futures, callbacks and polls.

A thread that waits for a callback, or between two polls, blocks where no tap sees it. So a watch is recorded,
from the moment at which the program first polled or added a callback.

Functional collectives, which a program waits for by their tensors. torch finds the Work by the storage.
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


class _Source(NamedTuple):
    """The operations whose end a future stands for."""

    calls: tuple[ObservedCall, ...]
    derived: bool = False  # by `then` or `collect_all`, so it may end later than they do


_sources: weakref.WeakKeyDictionary[object, _Source] = weakref.WeakKeyDictionary()
_add_done_callback = torch._C.Future.add_done_callback


def install() -> None:
    tap.patch(native.Work, "get_future", _get_future)
    tap.patch(native.Work, "is_completed", _poll)
    tap.patch(torch._C.Future, "done", _poll)
    tap.patch(torch._C.Future, "wait", _wait)
    tap.patch(torch._C, "wait", _wait)  # behind torch.jit.wait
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
    if all(each := [_calls_of(future) for future in futures]):
        _sources[collected] = _Source(tuple(call for calls in each for call in calls), derived=True)
    return collected


def _wait(observer: Observer, original: Callable[..., Any], future: object) -> Any:
    if not (calls := _calls_of(future)):
        return waits.on_unknown("a future", observer, original, future)
    if not _sources[future].derived:
        return waits.on_one(observer, calls[0], functools.partial(original, future))
    for call in calls:
        observer.emit(events.Awaited, call=call.n)
    return waits.on_any(observer, original, future, sure=calls)


def _poll(observer: Observer, original: Callable[..., bool], subject: object) -> bool:
    is_over = original(subject)
    for call in _calls_of(subject):
        if not is_over:
            call.polling = observer.watch("poll", call) if call.polling is None else call.polling
        elif call.polling != _POLLS_OVER:
            observer.end_watch(observer.watch("poll", call) if call.polling is None else call.polling)
            call.polling = _POLLS_OVER
    return is_over


def _add_callback(
    how: str, observer: Observer, original: Callable[..., Any], future: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The program's own callback makes gloo's thread take the GIL, so one more adds no deadlock."""
    calls = _calls_of(future)
    if calls and waits.local.thread.hooked is None:  # DDP waits for what its hook returns
        watches = [observer.watch(how, call) for call in calls]
        _add_done_callback(future, functools.partial(_end_watches, observer, watches))
    following = original(future, *args, **kwargs)
    if calls and following is not None:
        _sources[following] = _Source(calls, derived=True)
    return following


def _end_watches(observer: Observer, watches: list[int | None], future: object) -> None:
    for watch in watches:
        observer.end_watch(watch)


_MOST_STORAGES = 4096  # a bound, since DDP's operations are never waited for by tensor

_calls: dict[int, ObservedCall] = {}  # by the address of the storage, which keeps no tensor alive
_address_of = torch._C._storage_address  # type: ignore[attr-defined]


def note(call: ObservedCall, tensors: Iterable[torch.Tensor]) -> None:
    """For an operation that C++ has issued."""
    for tensor in filter(torch._C._has_storage, tensors):
        _calls.pop(address := _address_of(tensor), None)  # so that it counts as the newest
        _calls[address] = call
    if len(_calls) > 2 * _MOST_STORAGES:
        for address in list(_calls)[:-_MOST_STORAGES]:
            _calls.pop(address, None)


def wait(observer: Observer, original: Callable[..., Any], keys: Any, tensor: torch.Tensor) -> Any:
    call = _calls.pop(_address_of(tensor), None) if torch._C._has_storage(tensor) else None
    if call is None and tensor.numel() == 0:  # a send is waited for by an empty tensor
        sends = (address for address, its in _calls.copy().items() if its.op == "send")
        call = _calls.pop(next(sends, 0), None)
    if call is None:
        return waits.on_unknown("a tensor", observer, original, keys, tensor)
    return waits.on_one(observer, call, functools.partial(original, keys, tensor))
