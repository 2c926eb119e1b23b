"""The outputs of the outermost modules, while training."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from faultlab.c10d.taps import corruption
from faultlab.observe import tap
from faultlab.observe.observer import Observer

_is_inside = ContextVar("inside a module", default=False)


def install() -> None:
    tap.patch(torch.nn.Module, "_call_impl", _call)


def _call(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_recomputing = torch._C._current_graph_task_id() != -1  # for activation checkpointing
    if _is_inside.get() or is_recomputing or not torch.is_grad_enabled():
        return original(*args, **kwargs)
    token = _is_inside.set(True)
    try:
        output = original(*args, **kwargs)
    finally:
        _is_inside.reset(token)
    return corruption.handed_over(observer, "forward", "output", output)
