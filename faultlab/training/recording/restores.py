"""Records the calls that put state back, so that a remedy never advises what the program already does."""

from __future__ import annotations

import functools
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy.random
import torch
from torch.optim.lr_scheduler import LRScheduler

from faultlab.c10d.taps import steps
from faultlab.observe import sites, tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.protocol.events import Site
from faultlab.protocol.variables import Restored

_Line = tuple[Site | None, Site | None]  # the user's line, and the library's below it

# A load is recorded once an optimizer steps, as only then is it known which model and optimizer are trained.
_loaded_parameters: dict[int, _Line] = {}  # by the parameter's id
_loaded_optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Line] = weakref.WeakKeyDictionary()
_recorded: set[tuple[Restored, _Line]] = set()


@functools.cache
def install() -> None:
    steps.on_entry.append(_record_loads)
    tap.patch(torch.nn.Module, "load_state_dict", _load_module)
    tap.patch(torch.optim.Optimizer, "load_state_dict", _load_optimizer)
    tap.patch(LRScheduler, "__init__", _make_scheduler)
    # A tap on `step` itself would become the place that its warnings name.
    tap.patch(torch.optim.lr_scheduler._enable_get_lr_call, "__enter__", _step_scheduler)
    for owner in (torch, torch.random, torch.cuda):
        tap.patch(owner, "set_rng_state", _set_generator)
    tap.patch(torch.cuda, "set_rng_state_all", _set_generator)
    tap.patch(random, "setstate", _set_generator)
    tap.patch(numpy.random, "set_state", _set_generator)


def _record_loads(observer: Observer, optimizer: torch.optim.Optimizer) -> None:
    """Record where an optimizer that is about to step was loaded, and where its parameters were."""
    if line := _loaded_optimizers.pop(optimizer, None):
        _emit(observer, "optimizer", line)
    parameters = (p for group in optimizer.param_groups if _loaded_parameters for p in group["params"])
    for line in dict.fromkeys(filter(None, (_loaded_parameters.pop(id(p), None) for p in parameters))):
        _emit(observer, "weights", line)


def _line() -> _Line:
    frame = sys._getframe()
    caller = sites.caller(frame)
    return sites.site_of(caller), sites.library_below(caller, frame)


def _record(observer: Observer, what: Restored, line: _Line) -> None:
    if (what, line) not in _recorded:
        _recorded.add((what, line))
        _emit(observer, what, line)


def _emit(observer: Observer, what: Restored, line: _Line) -> None:
    observer.emit(events.Restore, what=what, site=line[0], library=line[1])


def _load_module(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, line = original(*args, **kwargs), _line()
    _loaded_parameters.update(dict.fromkeys(map(id, torch.nn.Module.parameters(args[0])), line))
    if result.missing_keys:
        _record(observer, "missing keys", line)
    return result


def _load_optimizer(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _loaded_optimizers[args[0]] = _line()


def _make_scheduler(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if args[0].optimizer in _loaded_optimizers:
        _record(observer, "new scheduler", _line())


def _step_scheduler(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if getattr(args[0].o, "_step_count", 0) > 1:  # The constructor takes the first step.
        _record(observer, "scheduler step", _line())
    return original(*args, **kwargs)


def _set_generator(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    frame: Any = sys._getframe()
    while frame and sites.kind_of(frame.f_code.co_filename) is sites.Code.OBSERVING:
        frame = frame.f_back
    # torch sets generators back after its own draws, as when it recomputes activations.
    if frame and sites.package_of(frame.f_code.co_filename) != "torch":
        _record(observer, "generator", _line())
    return original(*args, **kwargs)
