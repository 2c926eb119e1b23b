"""Replacing parts of torch, and telling the program's calls from torch's own."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from faultlab.observe import tap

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


def is_program(depth: int = 1) -> bool:
    """Whether the caller of the function that asks is the program or one of its libraries, and not torch."""
    return _sees_gpus[sys._getframe(depth + 1).f_globals.get("__name__")]


def standing_for(original: Any, wrapper: Any) -> Any:
    """Gives a wrapper the original's name, and has TorchScript compile the original in its place."""
    functools.update_wrapper(wrapper, original)
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)
    wrapper.__prepare_scriptable__ = functools.partial(inspect.unwrap, original)
    return wrapper


def wrap(owner: object, name: str, wrapping: Callable[[Any], Any]) -> None:
    """For functions that are called too often for `around`."""
    if original := getattr(owner, name, None):
        setattr(owner, name, standing_for(original, wrapping(original)))


def around(owner: object, name: str, wrapper: Callable[..., Any], *, aliases_in: str | None = None) -> None:
    """Has `wrapper(original, *args, **kwargs)` called in its place, if this release of torch has it."""

    def wrapping(original: Callable[..., Any]) -> Any:
        def simulated(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except BaseException as error:
                tap.hide_frames(error)
                raise

        return standing_for(original, simulated)

    if hasattr(owner, name):
        tap.replace(owner, name, wrapping, aliases_in=aliases_in)


def substitute(owners: tuple[object, ...], **functions: Callable[..., Any]) -> None:
    """For all callers, in each owner that has the name."""
    for owner in owners:
        for name, function in functions.items():
            around(owner, name, lambda _, *args, _function=function, **kwargs: _function(*args, **kwargs))


def answer(owner: object, name: str, to_program: Callable[..., Any], to_torch: Any = None) -> None:
    """Gives the program one answer, and torch another: by default the true one."""
    if (original := getattr(owner, name, None)) is None:
        return
    to_torch = to_torch or original

    def simulated(*args: Any, **kwargs: Any) -> Any:
        return (to_program if is_program() else to_torch)(*args, **kwargs)

    setattr(owner, name, standing_for(original, simulated))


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
    words = (ctypes.c_ulong * _TYPE_WORDS).from_address(id(kind))
    flags = kind.__flags__
    at = list(words).index(flags)
    words[at] &= ~_IMMUTABLE_TYPE
    try:
        new = functools.partial(wrapper, lambda cls, *args, **kwargs: native(cls, args, kwargs))
        kind.__new__ = staticmethod(new)  # type: ignore[method-assign]
    finally:
        words[at] |= flags & _IMMUTABLE_TYPE
