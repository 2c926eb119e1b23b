"""Gives the difference between two tensors a size, from their sketches (see `recording/sketches.py`)."""

from __future__ import annotations

import math
from collections.abc import Sequence

Sketch = Sequence[float]  # a tensor's norm, and then its projections


def distance(one: Sketch, other: Sketch) -> float:
    """Estimate the norm of the difference of two tensors."""
    projected = math.dist(one[1:], other[1:]) / math.sqrt(len(one) - 1)
    return max(projected, abs(one[0] - other[0]))


def relative_distance(one: Sketch, other: Sketch) -> float:
    """Estimate the norm of the difference, as a share of the larger tensor's norm."""
    return distance(one, other) / (max(one[0], other[0]) or 1.0)
