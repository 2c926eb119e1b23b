"""Taps the calls of outermost modules, without disturbing torch.compile.

Dynamo cannot trace a tap, and a global forward hook would be compiled into the program's graphs. So the tap
is a descriptor in place of `Module._call_impl`, which gives the real method to every call within a module.
Whenever Dynamo is about to trace, the descriptor leaves every class whose call it might trace. It stays on
the wrapper that `torch.compile` returns, and on the class of the outermost module that is running, such as a
model with compiled blocks.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from faultlab.observe import tap
from faultlab.observe.observer import Observer

_COMPILER = "torch._dynamo.convert_frame"


class _Local(threading.local):
    running: torch.nn.Module | None = None  # the outermost module


_local = _Local()


class _Descriptor:
    def __init__(self, around: tap.Around) -> None:
        self._original = torch.nn.Module._call_impl
        self._around = around
        self._tap = tap.wrapped(self._original, self._call)
        self._holders: set[Any] = {torch.nn.Module}

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self._original
        return MethodType(self._tap if _local.running is None else self._original, module)

    def _call(self, observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_recomputing = torch._C._current_graph_task_id() != -1  # Activation checkpointing does this.
        is_tracing = torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None
        if _local.running is not None or is_recomputing or is_tracing:
            return original(*args, **kwargs)
        _local.running = args[0]
        try:
            return self._around(observer, original, *args, **kwargs)
        finally:
            _local.running = None

    def make_way(self, observer: Observer, trace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kept = {sys.modules["torch._dynamo.eval_frame"].OptimizedModule}
        if (running := _local.running) is not None:
            inner = list(torch.nn.Module.modules(running))[1:]
            if not any(isinstance(module, type(running)) for module in inner):
                kept.add(type(running))
        kept |= self._holders & {DistributedDataParallel}  # Dynamo does not trace into it.
        for kind in self._holders - kept:
            if vars(kind).get("_call_impl") is self and kind is torch.nn.Module:
                kind._call_impl = self._original  # type: ignore[method-assign]
            elif vars(kind).get("_call_impl") is self:
                del kind._call_impl
        for kind in kept - self._holders:
            if kind._call_impl is self._original:  # Otherwise the program or a fault has its own.
                kind._call_impl = self
        self._holders = kept
        return trace(*args, **kwargs)


def install(around: tap.Around, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    """Call `around(observer, original, module, *args, **kwargs)` in place of each outermost module."""
    descriptor = _Descriptor(around)
    torch.nn.Module._call_impl = descriptor  # type: ignore[method-assign,assignment]
    after_import(_COMPILER, lambda: tap.patch(sys.modules[_COMPILER], "_compile", descriptor.make_way))
