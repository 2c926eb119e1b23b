"""Replaces parts of torch, and tells the program's calls from torch's own.

A name that this release of torch lacks is skipped and noted in `tap.missing`, where a test looks for it.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch

from faultlab.observe import hook_errors, sites, tap
from faultlab.observe.hook_errors import on_behalf

AfterImport = Callable[[str, Callable[[], None]], None]

# These parts of torch must see GPUs as the program does, because they count them or refuse to run without.
_SEE_GPUS: tuple[str, ...] = ("torch.distributed.run", "torch.nn.modules.batchnorm", "torch.testing.")
_SEE_GPUS += ("faultlab.c10d.taps.stand_ins",)  # Otherwise `do: timeout` would give the program gloo's error.
_SEE_GPUS += ("faultlab.training.recording.casts",)  # This passes on the program's calls of `Tensor.to`.
_IMMUTABLE_TYPE = 1 << 8  # CPython's Py_TPFLAGS_IMMUTABLETYPE
_PY_TP_NEW = 65  # CPython's Py_tp_new
_TYPE_WORDS = 32  # The flags of a type object lie within this many words of its start.

# For each module name, whether code in that module is told that there are GPUs.
_sees_gpus = sites.Cache(
    lambda module: f"{module}.".startswith(_SEE_GPUS) or not f"{module}.".startswith(("torch.", "faultlab."))
)
_GUARD = tap.guarded(print).__code__


def caller() -> FrameType:
    """Return the frame that called a hook. The hook must call this function directly."""
    frame = sys._getframe(2)
    return sys._getframe(3) if frame.f_code is _GUARD else frame


def is_program() -> bool:
    """Return whether a hook's caller is the program or a library, not torch. The hook must ask directly."""
    frame = sys._getframe(2)
    return _sees_gpus[(sys._getframe(3) if frame.f_code is _GUARD else frame).f_globals.get("__name__", "")]


class StandIn:
    """An object that replaces one of torch's objects, and may lack some of its attributes."""

    stands_for: ClassVar[type | None] = None  # None if this build of torch cannot say what the real one has

    def __getattr__(self, name: str) -> Any:
        kind = type(self)
        if hasattr(kind, name):  # A property has failed and Python has dropped its error, so fail again.
            return object.__getattribute__(self, name)
        error = AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if kind.stands_for is None or hasattr(kind.stands_for, name):
            hook_errors.note_unsimulated(error, f"{(kind.stands_for or kind).__name__}.{name}")
        raise error


def _disguised(original: Any, wrapper: Any) -> Any:
    """Give a wrapper the original's name, and make TorchScript compile the original in its place."""
    functools.update_wrapper(wrapper, original)
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)
    wrapper.__prepare_scriptable__ = functools.partial(inspect.unwrap, original)
    return wrapper


def put(owner: object, name: str, value: object) -> None:
    """Replace an attribute, if this release of torch has it."""
    if hasattr(owner, name):
        setattr(owner, name, value)
    else:
        tap.note_missing(owner, name)


def wrap(owner: object, name: str, wrapping: Callable[[Any], Any], *, aliases_in: str | None = None) -> None:
    """Replace a function with `wrapping(original)`, if this release of torch has it."""

    def guarding(original: Callable[..., Any]) -> Any:
        return _disguised(original, tap.guarded(wrapping(on_behalf(original)), original))

    if hasattr(owner, name):
        tap.replace(owner, name, guarding, aliases_in=aliases_in)
    else:
        tap.note_missing(owner, name)


def around(owner: object, name: str, wrapper: Callable[..., Any], *, aliases_in: str | None = None) -> None:
    """Make calls of a function go to `wrapper(original, *args, **kwargs)`."""
    wrap(owner, name, lambda original: functools.partial(wrapper, original), aliases_in=aliases_in)


def substitute(owners: tuple[object, ...], **functions: Callable[..., Any]) -> None:
    """Replace functions for all callers, in each owner that has them. If none has one, note it as missing."""
    for name, function in functions.items():
        for owner in [owner for owner in owners if hasattr(owner, name)] or owners[:1]:
            wrap(owner, name, constant(function))


def answer(owner: object, name: str, to_program: Callable[..., Any], to_torch: Any = None) -> None:
    """Send the program's calls to `to_program`, and torch's to `to_torch` or else to the real function."""

    def answering(original: Callable[..., Any]) -> Callable[..., Any]:
        other = to_torch or original
        return lambda *args, **kwargs: (to_program if is_program() else other)(*args, **kwargs)

    wrap(owner, name, answering)


def constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


nothing = constant(None)


def around_constructor(kind: type, wrapper: Callable[..., Any]) -> None:
    """Make `wrapper(original, cls, *args, **kwargs)` create the objects of a class that is written in C.

    Replacing the class would break `type(x) is torch.device`, pickling and TorchScript.
    """
    pointer, anything = ctypes.c_void_p, ctypes.py_object
    slot_of = ctypes.PYFUNCTYPE(pointer, anything, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    native = ctypes.PYFUNCTYPE(anything, anything, anything, anything)(slot_of(kind, _PY_TP_NEW))
    construct = on_behalf(native)

    def original(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs)

    # Python refuses to set an attribute of an immutable type, so clear that flag for a moment.
    words = (ctypes.c_ulong * _TYPE_WORDS).from_address(id(kind))
    flags = kind.__flags__
    flags_index = list(words).index(flags)
    words[flags_index] &= ~_IMMUTABLE_TYPE
    try:
        new = tap.guarded(functools.partial(wrapper, original), original)
        kind.__new__ = staticmethod(new)  # type: ignore[method-assign]
    finally:
        words[flags_index] |= flags & _IMMUTABLE_TYPE
