"""Functional collectives, which a program waits for by their tensors. torch finds the Work by the storage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from faultlab.c10d.taps import waits
from faultlab.observe.observer import ObservedCall, Observer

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
