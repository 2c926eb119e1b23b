"""Reads a fixed number of elements of a tensor, so that the cost does not depend on the tensor's size.

Reading a tensor on a GPU must not wait for its stream. So `sample` starts a read and returns a callable,
which may be called only within `readback.then`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy
import torch

from faultlab.c10d.taps import readback
from faultlab.training.recording.sketches import Sketcher

T = TypeVar("T")
Sample = Callable[[], "numpy.ndarray[Any, Any]"]

_ELEMENTS = 256
_NO_SAMPLE = numpy.zeros(0)


def evenly(items: Sequence[T], most: int) -> list[T]:
    return list(items[:: math.ceil(len(items) / most) or 1])


def shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's part of a tensor, or None if it has no elements that are safe to read."""
    local = getattr(tensor, "_local_tensor", tensor)
    # Touching a subclass may wait for a collective, and FSDP frees the storage of a parameter that it shards.
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
        return None
    try:
        is_freed = not local.untyped_storage().nbytes()
    except (RuntimeError, NotImplementedError):  # A tensor inside a function transform has no storage.
        return None
    return None if is_freed or local.is_meta or local.is_nested or local.is_complex() else local.detach()


def sample(value: object) -> Sample:
    """Read evenly spaced elements. A step count gives the same sample as a tensor and as a number."""
    if isinstance(value, int | float):
        return lambda: numpy.array([value], numpy.float64)
    try:
        spaced = _spaced(getattr(value, "_local_tensor", value).detach())  # type: ignore[attr-defined]
    except Exception:  # The value is sparse, or is no tensor at all.
        return lambda: _NO_SAMPLE
    return readback.read([spaced], lambda host: host.to(torch.float64, copy=True).numpy(), _NO_SAMPLE)


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    gap = (tensor.numel() // _ELEMENTS) | 1
    if tensor.is_contiguous() or gap == 1:
        flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
        return flat if flat.numel() <= _ELEMENTS else flat[: gap * _ELEMENTS : gap]
    # Flattening would copy it all, and an expanded tensor may have more elements than fit in memory.
    return tensor.take(torch.arange(0, min(tensor.numel(), gap * _ELEMENTS), gap, device=tensor.device))


def sketch(samples: Sequence[numpy.ndarray[Any, Any]]) -> list[float]:
    """Return a sketch of the samples together, or nothing if they are not finite."""
    return list(_sketch_of(b"".join([values.tobytes() for values in samples])))


@functools.lru_cache(maxsize=32)  # A step begins with the values that the one before it left.
def _sketch_of(data: bytes) -> list[float]:
    values, sketcher = numpy.frombuffer(data, numpy.float64), Sketcher()
    sketcher.add(values)
    return sketcher.sketch() if numpy.isfinite(values).all() else []
