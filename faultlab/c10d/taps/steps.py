"""Optimizer steps, and the `weights` value."""

from __future__ import annotations

import atexit
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from faultlab.c10d.taps import corruption, readback
from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.observe.observer import ObservedCall, Observer
from faultlab.protocol import events
from faultlab.protocol.events import UNREADABLE
from faultlab.training.recording import digests

_UNASKED_BYTES = 64 << 10  # larger weights are digested only for a scenario that names them


class _Local(threading.local):
    stepping = False  # an optimizer may wrap another


class _Hashed(NamedTuple):
    shapes: list[torch.Size]
    parameters: set[int]  # their ids
    digest: str
    tick: int


# Runs each step in order to record more of it.
around: Callable[[Observer, torch.optim.Optimizer, Callable[[], Any]], Any] | None = None

_local = _Local()
_clock = itertools.count()
_stepped = threading.Event()
# By optimizer's id.
_made: dict[int, int] = {}  # the tick
_latest: dict[int, _Hashed] = {}


def install() -> None:
    hook_step = torch.optim.Optimizer.profile_hook_step  # torch puts every optimizer's step through it
    torch.optim.Optimizer.profile_hook_step = staticmethod(  # type: ignore[method-assign,assignment]
        lambda step: tap.wrapped(hook_step(step), _step)
    )
    tap.patch(torch.optim.Optimizer, "__init__", _create)


class _LoadedParameters:
    """Hashes the loaded parameters of a job that resumes from its last checkpoint and so takes no step.

    Its optimizer holds it. A weak reference to a parameter would make `swap_tensors` fail, and a strong
    one from outside could keep the model and its group alive.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        atexit.register(_record_if_alive, weakref.ref(self))

    def record(self) -> None:
        if tap and tap.observer and not _stepped.is_set():  # at shutdown, the module may be cleared
            _made.pop(id(self), None)  # that of a dropped optimizer
            _record_weights(tap.observer, id(self), self._parameters)

    __del__ = record


def _record_if_alive(reference: weakref.ref[_LoadedParameters]) -> None:
    if parameters := reference():
        parameters.record()


def _create(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _made[id(args[0])] = next(_clock)
    if observer.settings.weights:
        args[0]._faultlab_parameters = _LoadedParameters(_parameters(args[0]))


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _step(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = None if _local.stepping else observer.arrive("step")
    if call is None:
        return original(*args, **kwargs)
    if call.instead == "skip":
        return None
    if call.corruptions:
        args, kwargs = _corrupt_gradients(observer, call, args, kwargs)

    def step() -> Any:
        _local.stepping = True
        try:
            work = functools.partial(original, *args, **kwargs)
            result = around(observer, args[0], work) if around else work()
        finally:
            _local.stepping = False
        _record_after_step(observer, args[0])
        return result

    return observer.perform(call, step, waits=False)


def _record_after_step(observer: Observer, optimizer: torch.optim.Optimizer) -> None:
    """After every step, since any of them may be the last."""
    if not _stepped.is_set():
        # Distributed checkpoint takes such a step before it loads, to have a state to load into.
        if all(group.get("lr") == 0 for group in optimizer.param_groups):
            return
        _stepped.set()
        _latest.clear()  # of optimizers that were dropped unused
    _made.setdefault(id(optimizer), next(_clock))  # a copy is made with no `__init__`
    _record_weights(observer, id(optimizer), _parameters(optimizer))


def _record_weights(observer: Observer, optimizer: int, parameters: list[torch.Tensor]) -> None:
    loaded = [parameter for parameter in parameters if not torch.nn.parameter.is_lazy(parameter)]
    shards = [getattr(parameter, "_local_tensor", parameter) for parameter in loaded]
    if not observer.settings.weights and sum(s.numel() * s.element_size() for s in shards) > _UNASKED_BYTES:
        return
    hashed = _Hashed([shard.shape for shard in shards], set(map(id, loaded)), "", next(_clock))
    digest = readback.read(shards, digests.of_tensors, unreadable="")

    def record() -> None:
        _remember(optimizer, hashed._replace(digest=digest()))
        parts = [its.digest for its in _latest.values()]
        together = hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:16]
        observer.emit(
            events.Value, name="weights", value=together if all(parts) else UNREADABLE + "parameters"
        )

    readback.then(record)


def _remember(optimizer: int, hashed: _Hashed) -> None:
    """An optimizer replaces those whose parameters it has, and those of the same shapes that have taken no
    step since it was made."""
    made = _made.get(optimizer, 0)
    for other, its in list(_latest.items()):
        if its.parameters <= hashed.parameters or (its.shapes == hashed.shapes and its.tick < made):
            del _latest[other]
    _latest[optimizer] = hashed


def _corrupt_gradients(
    observer: Observer, call: ObservedCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the step's arguments. With a closure, as under Lightning, the gradients come from that."""
    closure = tap.argument(args, kwargs, 1, "closure")

    def corrupt() -> None:
        gradients = [parameter.grad for parameter in _parameters(args[0]) if parameter.grad is not None]
        faults, call.corruptions = call.corruptions, ()
        for fault in faults:
            corruption.in_place(observer, fault, "a gradient", gradients)

    def corrupting_closure() -> Any:
        loss = on_behalf(closure)()
        corrupt()
        return loss

    if callable(closure):
        return tap.with_argument(args, kwargs, 1, "closure", corrupting_closure)
    corrupt()
    return args, kwargs
