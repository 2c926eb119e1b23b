"""Taps the calls of outermost modules, without disturbing torch.compile.

Dynamo cannot trace a tap, and a global forward hook would be compiled into the program's graphs. So the tap
is a descriptor in place of `Module._call_impl`, which gives the real method to every call within a module.
When Dynamo first traces anything, the descriptor leaves `Module`. It stays only on the classes that have been
called as outermost modules, such as DDP and the wrapper that `torch.compile` returns.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from faultlab.observe import tap
from faultlab.observe.observer import Observer

_COMPILER = "torch._dynamo.convert_frame"


class _Local(threading.local):
    is_inside = False


_local = _Local()


class _Descriptor:
    def __init__(self, around: tap.Around) -> None:
        self._original = torch.nn.Module._call_impl
        self._around = around
        self._tap = tap.wrapped(self._original, self._call)
        self._outermost: set[type] = set()

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self._original
        return MethodType(self._original if _local.is_inside else self._tap, module)

    def _call(self, observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_recomputing = torch._C._current_graph_task_id() != -1  # Activation checkpointing does this.
        is_tracing = torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None
        if _local.is_inside or is_recomputing or is_tracing:
            return original(*args, **kwargs)
        self._outermost.add(type(args[0]))
        _local.is_inside = True
        try:
            return self._around(observer, original, *args, **kwargs)
        finally:
            _local.is_inside = False

    def make_way(self, observer: Observer, trace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if vars(torch.nn.Module)["_call_impl"] is self:
            torch.nn.Module._call_impl = self._original  # type: ignore[method-assign]
            for kind in self._outermost:
                if not kind.__module__.startswith("torch.nn.modules."):  # Those are inner layers too.
                    kind._call_impl = self
        return trace(*args, **kwargs)


def install(around: tap.Around, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    """Call `around(observer, original, module, *args, **kwargs)` in place of each outermost module."""
    descriptor = _Descriptor(around)
    torch.nn.Module._call_impl = descriptor  # type: ignore[method-assign,assignment]
    after_import(_COMPILER, lambda: tap.patch(sys.modules[_COMPILER], "_compile", descriptor.make_way))
