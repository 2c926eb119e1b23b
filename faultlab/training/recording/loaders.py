"""Follows the batches that DataLoaders return, with the indices that their samplers chose.

A fetched batch has not been trained on yet: it may be for validation, be thrown away to skip ahead, or be
read ahead. So this module only remembers the latest ones, and `batches.py` decides which of them count.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch.utils.data import DistributedSampler, IterableDataset, Subset, SubsetRandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from faultlab.observe import sites, tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.training.recording import rows

_REMEMBERED = 256  # Gradient accumulation may fetch all the batches of a step before it trains on any.
_MOST_WRAPPERS = 6  # of samplers around one another


@dataclass(eq=False)
class Pass:
    """One iteration over a DataLoader."""

    facts: events.LoaderPass
    subsets: list[Any]  # the indices of each `Subset` around the data set, outermost first
    has_indices: bool
    chosen: deque[list[int]] = field(default_factory=deque)  # the indices of batches not yet returned
    returned: int = 0
    is_over: bool = False
    is_one_ahead: bool = False  # The program is known to get each batch only after the next was fetched.


@dataclass(eq=False)
class Fetch:
    """A batch that a DataLoader returned."""

    loader_pass: Pass
    position: int
    indices: list[int]
    tensors: list[rows.Reading]
    has_grad: bool  # Gradients were enabled when it was fetched.
    is_used: bool = False


recent: deque[Fetch] = deque(maxlen=_REMEMBERED)
_numbers = itertools.count()
_passes: weakref.WeakKeyDictionary[object, Pass] = weakref.WeakKeyDictionary()
_set_epoch_lines: dict[int, events.Site | None] = {}  # by the sampler's id


def install() -> None:
    tap.patch(_BaseDataLoaderIter, "_reset", _reset)
    tap.patch(_BaseDataLoaderIter, "_next_index", _next_index)
    tap.patch(_BaseDataLoaderIter, "__next__", _next_batch)
    tap.patch(DistributedSampler, "set_epoch", _set_epoch)


def _set_epoch(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    frame = sys._getframe()
    site = sites.caller(frame)
    # If a library made the call, the user's line did not choose the epoch.
    _set_epoch_lines[id(args[0])] = None if sites.library_below(site, frame) else sites.site_of(site)


def _reset(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Begin a new pass. With persistent workers, one iterator serves all epochs."""
    if ended := _passes.pop(args[0], None):
        ended.is_over = True
    original(*args, **kwargs)


def _next_index(observer: Observer, original: Callable[[Any], Any], iterator: Any) -> Any:
    current = _pass_of(iterator)
    chosen = original(iterator)
    if current.has_indices:
        current.chosen.append(_resolved(chosen, current.subsets))
    return chosen


def _next_batch(observer: Observer, original: Callable[[Any], Any], iterator: Any) -> Any:
    current = _pass_of(iterator)
    try:
        batch = original(iterator)
    except StopIteration:
        current.is_over = True
        raise
    finally:  # A batch that fails to load uses up its indices too.
        indices = current.chosen.popleft() if current.chosen else []
    if not current.returned:
        current.is_one_ahead = _is_called_by_accelerate()
    tensors = [rows.Reading(tensor) for tensor in rows.tensors_in(batch)]
    recent.append(Fetch(current, current.returned, indices, tensors, torch.is_grad_enabled()))
    current.returned += 1
    return batch


def _is_called_by_accelerate() -> bool:
    """Return whether Accelerate's `DataLoaderShard` is fetching. It always stays one batch ahead."""
    frame: Any = sys._getframe()
    while frame and sites.package_of(frame.f_code.co_filename) in ("faultlab", "torchdata"):
        frame = frame.f_back
    caller = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return bool(caller == ("accelerate.data_loader", "__iter__"))


def _pass_of(iterator: Any) -> Pass:
    if iterator not in _passes:
        _passes[iterator] = _describe(iterator)
    return _passes[iterator]


def _describe(iterator: Any) -> Pass:
    dataset, subsets = getattr(iterator, "_dataset", None), []
    while isinstance(dataset, Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    samplers = [getattr(iterator, "_index_sampler", None)]
    for _ in range(_MOST_WRAPPERS):
        attributes = _attributes(samplers[-1])
        samplers.append(attributes.get("batch_sampler", attributes.get("sampler")))
    facts = events.LoaderPass(number=next(_numbers), dataset=_identity(dataset))
    for owner in (dataset, *samplers):  # The innermost sampler has the last word.
        attributes = _attributes(owner)
        if type(epoch := attributes.get("epoch")) is int:
            facts["epoch"] = epoch
            facts["set_epoch"] = _set_epoch_lines.get(id(owner))
            if isinstance(owner, DistributedSampler):
                facts["is_epoch_unset"] = id(owner) not in _set_epoch_lines
        if attributes.get("replacement") is True:
            facts["with_replacement"] = True
    splits = [sampler.indices for sampler in samplers if isinstance(sampler, SubsetRandomSampler)] + subsets
    if splits and (split := _summary(splits[-1])):
        facts["split"] = split
    is_in_order = getattr(iterator, "_in_order", True)
    return Pass(facts, subsets, has_indices=is_in_order and not isinstance(dataset, IterableDataset))


def _identity(dataset: Any) -> str:
    """Name a data set by its class and size. A job may resume on a slice, whose indices begin again at 0."""
    name = type(dataset).__name__
    with contextlib.suppress(Exception):  # A data set need not have a length.
        return name if isinstance(dataset, IterableDataset) else f"{name} of {len(dataset)}"
    return name


def _attributes(owner: object) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})  # A property could run any of the program's code.


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu  # Reading it would wait for its stream.


def _summary(indices: Any) -> tuple[int, int] | None:
    """Return the number of indices, and a hash of them that does not depend on their order."""
    try:
        if _is_on_gpu(indices) or _is_on_gpu(indices[0]):
            return None
        values = numpy.asarray(indices).astype(numpy.uint64)
    except Exception:  # The program's own sequence may raise anything.
        return None
    mixed = values * numpy.uint64(0x9E3779B97F4A7C15)
    return len(values), int((mixed ^ (mixed >> numpy.uint64(29))).sum()) >> 16


def _resolved(chosen: Any, subsets: list[Any]) -> list[int]:
    """Return a batch's first indices in the underlying data set, or none unless they are integers."""
    try:
        is_batch = isinstance(chosen, list | range) or getattr(chosen, "ndim", 0) > 0
        indices = list(chosen[: events.MOST_ROWS]) if is_batch else [chosen]
        for subset in subsets:
            indices = [] if any(map(_is_on_gpu, indices[:1])) else [subset[index] for index in indices]
        return [] if any(map(_is_on_gpu, indices[:1])) else [operator.index(i) % 2**63 for i in indices]
    except Exception:  # A sampler may yield any key that its data set understands.
        return []
