"""Gives the difference between two tensors a size, from their sketches (see `recording/sketches.py`)."""

from __future__ import annotations

import math
from collections.abc import Sequence

Sketch = Sequence[float]  # a tensor's norm, and then its projections

_FLOAT32 = 2.0**-23
_EPSILONS = {
    "float64": 2.0**-52,
    "float32": _FLOAT32,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "float8": 0.25,
}


def distance(one: Sketch, other: Sketch) -> float:
    """Estimate the norm of the difference of two tensors."""
    projected = math.dist(one[1:], other[1:]) / math.sqrt(len(one) - 1)
    return max(projected, abs(one[0] - other[0]))


def relative_distance(one: Sketch, other: Sketch) -> float:
    """Estimate the norm of the difference, as a share of the larger tensor's norm."""
    return distance(one, other) / (max(one[0], other[0]) or 1.0)


def rounding_of(epsilon: float) -> float:
    """Return the largest relative difference that another order of summation explains, at this precision."""
    return min(200 * epsilon, 4 * epsilon + 1e-4) if epsilon > _FLOAT32 else 200 * _FLOAT32


def epsilon_of(entry: str) -> float:
    """Return the precision of a file's tensor, given as "float16[4, 2] DIGEST", or 0 for whole numbers."""
    return next((epsilon for dtype, epsilon in _EPSILONS.items() if entry.startswith(dtype)), 0.0)


def is_nearer(found: Sketch, one: Sketch, other: Sketch) -> bool:
    """Return whether `found` is clearly nearer to `one` than to `other`."""
    return 2 * distance(found, one) < distance(found, other)


def size_text(size: float) -> str:
    """Format a relative distance, which is an estimate, as in "about 3%"."""
    return f"about {float(f'{100 * size:.1g}'):g}%" if size >= 1e-5 else f"about {size:.0e} of the values"
