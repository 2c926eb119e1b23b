"""Records the program's variables as it enters each optimizer step, to compare them across a restart.

The weights and the optimizer's state are recorded in `weights.py`. A snapshot has the rest: moving averages,
buffers, schedulers, scalers, best scores and counters. Of each tensor it reads a fixed number of elements, so
its cost does not depend on the size of the model.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from faultlab.c10d.taps import readback, steps
from faultlab.grouping import by_key
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.protocol.variables import TENSOR_KINDS, Variable, number_text
from faultlab.training.recording import digests, reachable, sampling

_MOST_TENSORS = 16  # Of a larger group, only so many are sampled.
_MOST_GROUPS = 200
_LARGEST_DIGESTED = 1 << 18  # elements
_NEAR = 0.5  # Unrelated tensors differ by more than their standard deviation.
_UNREADABLE = Variable("number", "")

_Read = Callable[[], Variable]
_ByShape = Mapping[torch.Size, list[torch.Tensor]]

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_previous: dict[str, Variable] = {}


@functools.cache
def install() -> None:
    steps.on_entry.append(_record)


def _record(observer: Observer, optimizer: torch.optim.Optimizer) -> None:
    if not observer.settings.variables:
        return
    _optimizers.add(optimizer)
    parameters = [p for each in _optimizers for group in each.param_groups for p in group["params"]]
    # A gradient is made anew in each step, although it may stay in the same tensor.
    left_out = {id(tensor) for p in parameters for tensor in (p, p.grad) if tensor is not None}
    shards = (shard for shard in map(sampling.shard, parameters) if shard is not None)
    weights = by_key(shards, lambda shard: shard.shape)
    reads: dict[str, _Read] = {}
    groups, read_s = 0, time.monotonic()
    for name, kind, value in reachable.search(sys._getframe(), left_out, list(optimizer.param_groups)):
        with contextlib.suppress(Exception):  # Any tensor may refuse to be read, and the step must not fail.
            if kind not in TENSOR_KINDS:
                reads[name] = _generator(value) if kind == "generator" else _number(Variable(kind, ""), value)
            elif (groups := groups + 1) <= _MOST_GROUPS:
                reads[name] = _tensors(Variable(kind, ""), value, weights)

    def emit() -> None:
        now = {name: found for name, read in reads.items() if (found := read()) is not _UNREADABLE}
        changed = {name: found for name, found in now.items() if _previous.get(name) != found}
        gone = [name for name in _previous if name not in now]
        observer.emit(events.Snapshot, changed=changed, gone=gone, age=round(time.monotonic() - read_s, 6))
        _previous.clear()
        _previous.update(now)

    readback.then(emit)


def _number(variable: Variable, value: Any) -> _Read:
    def of(number: Any) -> Variable:
        plain = number.item() if isinstance(number, torch.Tensor | numpy.generic) else number
        is_huge = isinstance(plain, int) and plain.bit_length() > 64
        return _UNREADABLE if is_huge else variable._replace(text=number_text(plain))

    if not isinstance(value, torch.Tensor):
        found = of(value)
        return lambda: found
    shard = sampling.shard(value)
    return (lambda: _UNREADABLE) if shard is None else readback.read([shard], of, _UNREADABLE)


def _generator(generator: Any) -> _Read:
    state: object
    if isinstance(generator, torch.Generator):
        state = generator.get_state().numpy().tobytes()
    elif isinstance(generator, random.Random):
        state = None if isinstance(generator, random.SystemRandom) else random.Random.getstate(generator)
    else:
        state = (getattr(generator, "bit_generator", None) or generator._bit_generator).state
    return lambda: Variable("generator", digests.of_bytes(repr(state).encode()))


def _tensors(variable: Variable, tensors: list[torch.Tensor], weights: _ByShape) -> _Read:
    """Sample a group of tensors, and digest the largest one that is cheap to read."""
    shards = [shard for shard in map(sampling.shard, tensors) if shard is not None and shard.numel()]
    if not shards:
        return lambda: _UNREADABLE
    sampled = sampling.evenly(shards, _MOST_TENSORS)
    samples = [sampling.sample(shard) for shard in sampled]
    cheap = (shard for shard in shards if shard.numel() <= _LARGEST_DIGESTED)
    probe = max(cheap, key=lambda shard: (shard.is_floating_point(), shard.numel()), default=None)
    digest = str if probe is None else readback.read([probe], lambda host: digests.of_tensor(host).text, "")
    largest = max(shards, key=torch.Tensor.numel)
    alike = weights.get(largest.shape, []) if variable.kind == "tensor" else []
    own, *others = (sampling.sample(shard) for shard in (largest, *alike[:_MOST_TENSORS]))

    def read() -> Variable:
        pairs = [(own(), other()) for other in others if other().size == own().size]
        # Against the spread and not the norm, as any tensor of about 1 is near the weights of a LayerNorm.
        with numpy.errstate(all="ignore"):
            is_near = any(a.size and numpy.mean((a - b) ** 2) < _NEAR**2 * b.var() for a, b in pairs)
        sketch = sampling.sketch([sample() for sample in samples])
        return Variable("near weights" if is_near else variable.kind, digest(), tuple(sketch))

    return read
