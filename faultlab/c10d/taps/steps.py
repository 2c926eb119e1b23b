"""Taps optimizer steps, and records the `weights` value: one digest of all optimized parameters.

Any step may be the last, so the digest is recorded after each. A program may have several optimizers, and may
replace them, so the latest digest of each optimizer is kept and the live ones are combined.
"""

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

_UNASKED_BYTES = 64 << 10  # Larger weights are digested only if the scenario names them.


class _Local(threading.local):
    stepping = False  # An optimizer may wrap another.


class _Hashed(NamedTuple):
    shapes: list[torch.Size]
    parameters: set[int]  # The ids of the parameters.
    digest: str
    tick: int


# Each of these is called as the program enters a step, before a fault at that step can end it.
on_entry: list[Callable[[Observer, torch.optim.Optimizer], None]] = []
# If this is set, it runs each step, in order to record more about it.
around: Callable[[Observer, torch.optim.Optimizer, Callable[[], Any]], Any] | None = None

_digest_of: Callable[..., str]
_local = _Local()
_clock = itertools.count()
_stepped = threading.Event()
# Both are keyed by the optimizer's id.
_made: dict[int, int] = {}  # The tick of `_clock` at which the optimizer was made.
_latest: dict[int, _Hashed] = {}


def install(digest_of: Callable[..., str]) -> None:
    """Tap optimizers. `digest_of(*tensors)` is the hash that the rest of faultlab uses for weights."""
    global _digest_of
    _digest_of = digest_of
    hook_step = torch.optim.Optimizer.profile_hook_step  # torch puts every optimizer's step through this.
    torch.optim.Optimizer.profile_hook_step = staticmethod(  # type: ignore[method-assign,assignment]
        lambda step: tap.wrapped(hook_step(step), _step)
    )
    tap.patch(torch.optim.Optimizer, "__init__", _create)


class _LoadedParameters:
    """Records the weights of a job that resumes from its last checkpoint, and so takes no step.

    The optimizer holds this object. A weak reference to a parameter would make `swap_tensors` fail, and a
    strong reference from outside could keep the model and its group alive.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        atexit.register(_record_if_alive, weakref.ref(self))

    def record(self) -> None:
        if tap and tap.observer and not _stepped.is_set():  # At shutdown, the module may have been cleared.
            _made.pop(id(self), None)  # A dropped optimizer may have had this id.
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
    for record in () if _local.stepping else on_entry:
        record(observer, args[0])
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
    if not _stepped.is_set():
        # Distributed checkpoint takes such a step before it loads, to have a state to load into.
        if all(group.get("lr") == 0 for group in optimizer.param_groups):
            return
        _stepped.set()
        _latest.clear()  # These belong to optimizers that were dropped unused.
    _made.setdefault(id(optimizer), next(_clock))  # A copy of an optimizer is made without `__init__`.
    _record_weights(observer, id(optimizer), _parameters(optimizer))


def _record_weights(observer: Observer, optimizer: int, parameters: list[torch.Tensor]) -> None:
    loaded = [parameter for parameter in parameters if not torch.nn.parameter.is_lazy(parameter)]
    shards = [getattr(parameter, "_local_tensor", parameter) for parameter in loaded]
    if not observer.settings.weights and sum(s.numel() * s.element_size() for s in shards) > _UNASKED_BYTES:
        return
    hashed = _Hashed([shard.shape for shard in shards], set(map(id, loaded)), "", next(_clock))
    digest = readback.read(shards, _digest_of, unreadable="")

    def record() -> None:
        _remember(optimizer, hashed._replace(digest=digest()))
        parts = [latest.digest for latest in _latest.values()]
        together = hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:16]
        value = together if all(parts) else UNREADABLE + "parameters"
        observer.emit(events.Value, name="weights", value=value)

    readback.then(record)


def _remember(optimizer: int, hashed: _Hashed) -> None:
    """Keep an optimizer's digest, and drop those of the optimizers that it replaces.

    It replaces an optimizer if it has all of that one's parameters, or if their shapes are the same and the
    other has taken no step since this one was made.
    """
    made = _made.get(optimizer, 0)
    for other, earlier in list(_latest.items()):
        has_stood_idle = earlier.shapes == hashed.shapes and earlier.tick < made
        if has_stood_idle or earlier.parameters <= hashed.parameters:
            del _latest[other]
    _latest[optimizer] = hashed


def _corrupt_gradients(
    observer: Observer, call: ObservedCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Corrupt a gradient and return the step's arguments. With a closure, this happens after the closure."""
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

    if callable(closure):  # The closure computes the gradients, as it does under Lightning.
        return tap.with_argument(args, kwargs, 1, "closure", corrupting_closure)
    corrupt()
    return args, kwargs
