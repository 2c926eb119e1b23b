"""Keeps the taps out of the way of Python subclasses of Store, Work and ProcessGroup.

For such an object, C++ takes any method that is written in Python for an override, and calls it. A tap would
call C++ again, without end.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any


def extends(kind: type, base: type) -> bool:
    """Whether a class is written in Python on `base` itself, not on a native subclass such as TCPStore."""
    native: Any = kind
    while native.__dictoffset__:  # the native classes' objects have no `__dict__`
        native = native.__base__
    return native is base and kind is not base


class _NativeOnly:
    """A tapped method, which an object of a Python subclass finds as it was."""

    def __init__(self, owner: type, tapped: Callable[..., Any]) -> None:
        self._owner, self._tapped = owner, tapped
        original = inspect.unwrap(tapped)
        self._original = getattr(original, "__func__", original)  # C++ recognises only the bare function

    def __get__(self, instance: object, kind: type) -> Callable[..., Any]:
        if instance is None:
            return self._tapped
        is_subclass = kind is not self._owner and extends(kind, self._owner)
        return MethodType(self._original if is_subclass else self._tapped, instance)


def hide_taps(owner: type) -> None:
    """Call it once all taps on `owner` are in place."""
    for name, method in list(vars(owner).items()):
        if isinstance(method, FunctionType) and hasattr(method, "__wrapped__") and name != "__init__":
            setattr(owner, name, _NativeOnly(owner, method))
