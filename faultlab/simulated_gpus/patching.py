"""Replacing parts of torch, and telling the program's calls from torch's own."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch

from faultlab.observe import hook_errors, tap
from faultlab.observe.hook_errors import on_behalf

AfterImport = Callable[[str, Callable[[], None]], None]

# The parts of torch that must see GPUs as the program does: they count them, or refuse to do without.
_SEE_GPUS: tuple[str, ...] = ("torch.distributed.run", "torch.nn.modules.batchnorm", "torch.testing.")
_SEE_GPUS += ("faultlab.c10d.taps.stand_ins",)  # `do: timeout` would hand gloo's error to the program
_IMMUTABLE_TYPE = 1 << 8
_PY_TP_NEW = 65
_TYPE_WORDS = 32  # a type's flags lie within these


class _SeesGpus(dict[object, bool]):
    def __missing__(self, module: object) -> bool:
        name = f"{module}."
        answer = self[module] = name.startswith(_SEE_GPUS) or not name.startswith(("torch.", "faultlab."))
        return answer


_sees_gpus = _SeesGpus()


_GUARD = tap.guarded(print).__code__


def caller() -> FrameType:
    """Returns the frame that has called the hook which asks."""
    frame = sys._getframe(2)
    return sys._getframe(3) if frame.f_code is _GUARD else frame


def is_program() -> bool:
    """Whether the caller of the hook that asks is the program or one of its libraries, and not torch."""
    frame = sys._getframe(2)
    return _sees_gpus[(sys._getframe(3) if frame.f_code is _GUARD else frame).f_globals.get("__name__")]


class StandIn:
    """An object that takes the place of one of torch's, and may lack some of its attributes."""

    stands_for: ClassVar[type | None] = None  # None if this build of torch cannot say what the real one has

    def __getattr__(self, name: str) -> Any:
        kind = type(self)
        if hasattr(kind, name):  # a property has failed, and Python has dropped its error
            return object.__getattribute__(self, name)
        error = AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if kind.stands_for is None or hasattr(kind.stands_for, name):
            hook_errors.note_unsimulated(error, f"{(kind.stands_for or kind).__name__}.{name}")
        raise error


def standing_for(original: Any, wrapper: Any) -> Any:
    """Gives a wrapper the original's name, and has TorchScript compile the original in its place."""
    functools.update_wrapper(wrapper, original)
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)
    wrapper.__prepare_scriptable__ = functools.partial(inspect.unwrap, original)
    return wrapper


def put(owner: object, name: str, value: object) -> None:
    """Replaces an attribute, if this release of torch has it."""
    if hasattr(owner, name):
        setattr(owner, name, value)
    else:
        tap.note_missing(owner, name)


def wrap(owner: object, name: str, wrapping: Callable[[Any], Any], *, aliases_in: str | None = None) -> None:
    """Puts `wrapping(original)` in the place of a function, if this release of torch has it."""

    def guarding(original: Callable[..., Any]) -> Any:
        return standing_for(original, tap.guarded(wrapping(on_behalf(original)), original))

    if hasattr(owner, name):
        tap.replace(owner, name, guarding, aliases_in=aliases_in)
    else:
        tap.note_missing(owner, name)


def around(owner: object, name: str, wrapper: Callable[..., Any], *, aliases_in: str | None = None) -> None:
    """Has `wrapper(original, *args, **kwargs)` called in the function's place."""
    wrap(owner, name, lambda original: functools.partial(wrapper, original), aliases_in=aliases_in)


def substitute(owners: tuple[object, ...], **functions: Callable[..., Any]) -> None:
    """Replaces functions for all callers, in each owner that has the name. One that none has is missing."""
    for name, function in functions.items():
        for owner in [owner for owner in owners if hasattr(owner, name)] or owners[:1]:
            wrap(owner, name, constant(function))


def answer(owner: object, name: str, to_program: Callable[..., Any], to_torch: Any = None) -> None:
    """Gives the program one answer, and torch another: by default the true one."""

    def answering(original: Callable[..., Any]) -> Callable[..., Any]:
        other = to_torch or original
        return lambda *args, **kwargs: (to_program if is_program() else other)(*args, **kwargs)

    wrap(owner, name, answering)


def constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


nothing = constant(None)


def around_constructor(kind: type, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(original, cls, *args, **kwargs)` make the objects of a class that is written in C.

    A class of ours in its place would break `type(x) is torch.device`, pickling and TorchScript.
    """
    pointer, anything = ctypes.c_void_p, ctypes.py_object
    slot_of = ctypes.PYFUNCTYPE(pointer, anything, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    native = ctypes.PYFUNCTYPE(anything, anything, anything, anything)(slot_of(kind, _PY_TP_NEW))
    construct = on_behalf(native)

    def original(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs)

    words = (ctypes.c_ulong * _TYPE_WORDS).from_address(id(kind))
    flags = kind.__flags__
    at = list(words).index(flags)
    words[at] &= ~_IMMUTABLE_TYPE
    try:
        new = tap.guarded(functools.partial(wrapper, original), original)
        kind.__new__ = staticmethod(new)  # type: ignore[method-assign]
    finally:
        words[at] |= flags & _IMMUTABLE_TYPE
