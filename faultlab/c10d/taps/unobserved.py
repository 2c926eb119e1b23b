"""Communication that bypasses the dispatcher, above all in Python subclasses of Store, Work and ProcessGroup.

Its operations cannot be seen, but the time that it may block for is recorded as a watch. Such subclasses must
also be kept from the taps. C++ takes any method that is written in Python for an override, and calls it, so a
tap would call C++ again without end.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch.distributed as dist

from faultlab.observe import sites, tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events

# This module saves checkpoints from a second process, which has a group of its own.
CHECKPOINT_PROCESS = "torch.distributed.checkpoint._async_process_executor"
# The methods of ProcessGroup that issue an operation have names with these prefixes.
ISSUING = (
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all"),
    *("reduce", "_reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier", "send", "recv"),
)
_BLOCKING = {
    dist.ProcessGroup: ISSUING,
    dist.Work: ("wait",),
    dist.Store: ("wait", "get", "multi_get", "barrier", "queue_pop"),
}

_timed: weakref.WeakSet[type] = weakref.WeakSet()


def install() -> None:
    for base in _BLOCKING:
        tap.patch(base, "__init__", functools.partial(_construct, base))
    if dist.rpc.is_available():
        tap.patch(dist.rpc.api, "_init_rpc_states", _start_rpc, aliases_in="torch.distributed.rpc")


def tap_checkpoint_process() -> None:
    """Time the waits for the checkpoint process, once `CHECKPOINT_PROCESS` has been imported."""
    process = sys.modules[CHECKPOINT_PROCESS]._AsyncCheckpointProcess
    tap.patch_present(process, ["_wait_for_response"], functools.partial(timed, "the checkpoint process"))


def timed(what: str, observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that may block on `what`, and record the time that it takes."""
    watch = observer.watch(what)
    try:
        return original(*args, **kwargs)
    finally:
        observer.end_watch(watch)


def _construct(
    base: type, observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    original(*args, **kwargs)
    if (kind := type(args[0])) not in _timed and extends(kind, base):
        for ancestor in kind.__mro__:
            if ancestor not in _timed and ancestor is not base:
                _time_methods(ancestor, _BLOCKING[base])


def _time_methods(kind: type, names: tuple[str, ...]) -> None:
    _timed.add(kind)
    for name, method in list(vars(kind).items()):
        if not isinstance(method, FunctionType) or method.__code__.co_filename.startswith(sites.PACKAGE):
            continue
        if name in names or (names is ISSUING and name.startswith(names)):
            tap.patch(kind, name, functools.partial(timed, f"{kind.__name__}.{name}"))


def _start_rpc(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    observer.emit(events.Transport, name="RPC")
    return original(*args, **kwargs)


def extends(kind: type, base: type) -> bool:
    """Return whether the Python class `kind` is built on `base` itself, and not on TCPStore or the like."""
    native: Any = kind
    while native.__dictoffset__:  # Instances of the native classes have no `__dict__`.
        native = native.__base__
    return native is base and kind is not base


class _NativeOnly:
    """A tapped method. An instance of a Python subclass finds the original method in its place."""

    def __init__(self, owner: type, tapped: Callable[..., Any]) -> None:
        self._owner, self._tapped = owner, tapped
        original = inspect.unwrap(tapped)
        self._original = getattr(original, "__func__", original)  # C++ recognises only the bare function.

    def __get__(self, instance: object, kind: type) -> Callable[..., Any]:
        if instance is None:
            return self._tapped
        is_subclass = kind is not self._owner and extends(kind, self._owner)
        return MethodType(self._original if is_subclass else self._tapped, instance)


def hide_taps(owner: type) -> None:
    """Hide the taps on `owner` from its Python subclasses. Call this once all of the taps are in place."""
    for name, method in list(vars(owner).items()):
        if isinstance(method, FunctionType) and hasattr(method, "__wrapped__") and name != "__init__":
            setattr(owner, name, _NativeOnly(owner, method))
