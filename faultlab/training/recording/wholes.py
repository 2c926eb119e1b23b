"""Sums up a rank's part of each weight and of each tensor of its optimizer, around every step.

A digest of a shard says nothing once the tensor is cut in another way. Sums do: those of the shards add up to
those of the whole tensor. `training/resizing.py` compares them across a change of the world size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch

from faultlab.c10d.taps import readback
from faultlab.protocol.events import Piece
from faultlab.training.recording import sampling


def start_reading(
    names: Sequence[str], parameters: Sequence[torch.Tensor], states: Mapping[Any, Any]
) -> Callable[[], dict[str, Piece | None]]:
    """Start to read the parameters and their states. The name of a state is as in "Net.bias/exp_avg".

    Call the result only within `readback.then`. It gives None for what cannot be read.
    """
    reads = {}
    for name, parameter in zip(names, parameters, strict=True):
        reads[name] = _read(parameter)
        state = states.get(parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor):
                reads[f"{name}/{key}"] = _read(value)
    return lambda: {name: read() for name, read in reads.items()}


def _read(tensor: torch.Tensor) -> Callable[[], Piece | None]:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    if not is_lazy and not getattr(tensor, "_local_tensor", tensor).numel():
        return lambda: Piece(0, 0.0, 0.0, 0.0, None)
    shard = None if is_lazy else sampling.shard(tensor)
    if shard is None:
        return lambda: None
    return readback.read([shard], functools.partial(_piece, _offsets(tensor)), None)


def _offsets(tensor: Any) -> list[int] | None:
    """Return where a DTensor's shard begins in each dimension, if the shard is one block of the whole."""
    if not hasattr(tensor, "_local_tensor"):
        return None
    offsets, sizes, mesh = [0] * tensor.ndim, list(tensor.shape), tensor.device_mesh
    for placement, count, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if type(placement).__name__ == "Shard":
            chunk = -(-sizes[placement.dim] // count)
            offsets[placement.dim] += chunk * index
            sizes[placement.dim] = min(chunk, sizes[placement.dim] - chunk * index)
        elif not placement.is_replicate():
            return None
    return offsets


def _piece(offsets: list[int] | None, shard: torch.Tensor) -> Piece | None:
    values = weighted = shard.to(torch.float64, copy=True).numpy()
    for dimension in reversed(range(values.ndim)):
        places = numpy.arange(values.shape[dimension]) + (offsets[dimension] if offsets else 0)
        weighted = (weighted * numpy.cos(places * (dimension + 1.0))).sum(-1)
    sums = values.sum(), numpy.square(values).sum(), weighted
    if not numpy.isfinite(sums).all():
        return None
    total, squares, by_place = (float(f"{number:.12g}") for number in sums)
    return Piece(values.size, total, squares, by_place, offsets)
