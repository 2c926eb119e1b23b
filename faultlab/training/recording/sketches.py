"""Computes a sketch of a tensor: a few numbers from which the distance to another tensor can be estimated.

A digest says only whether two tensors are equal. A sketch is the tensor's norm, followed by its products with
a few fixed random vectors. Those products are linear, so the difference of two sketches is the sketch of the
difference, and `training/sizes.py` gets the size of that from it. A sketch depends on the values and not on
their dtype, so a tensor that was cast to 16 bits has nearly the sketch of its original.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy
import torch

from faultlab.training.recording import digests

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PROJECTIONS = 4  # With four, an estimated distance is seldom off by more than a factor of three.
# A tensor is folded into rows. Each random vector is the outer product of one for the columns and one for the
# rows, so it needs no memory, and a projection is a single pass over the data.
_COLUMNS, _ROWS = 1024, 8191
_SMALLEST_SQUARES = 1e-24  # Below this, the squares of float32 numbers are lost to underflow.
_GOLDEN = (1 + math.sqrt(5)) / 2
_NUMPY_TYPES = {
    "float16": "f2",
    "float32": "f4",
    "float64": "f8",
    "complex32": "f2",
    "complex64": "f4",
    "complex128": "f8",
}


def _irregular(rows: int, start: int) -> NDArray[Any]:
    """Return fixed numbers with a mean of 0 and a variance of 1. NumPy's generators vary between releases."""
    counts = numpy.arange(start, start + rows * _PROJECTIONS, dtype=numpy.float64)
    return (((counts * counts * _GOLDEN) % 1 - 0.5) * math.sqrt(12)).reshape(rows, _PROJECTIONS)


_BY_COLUMN = _irregular(_COLUMNS, 1)
_BY_COLUMN_32 = _BY_COLUMN.astype(numpy.float32)
_BY_ROW = numpy.sign(_irregular(_ROWS, 10_000))


def of_tensor(tensor: torch.Tensor) -> list[float]:
    """Return the sketch of a tensor on the CPU, which is empty unless it holds floating-point numbers.

    The tensor has the same sketch in any file that it is saved to.
    """
    dtype, sketcher = digests.dtype_of(tensor), Sketcher()
    if not is_floating(dtype):
        return []
    for chunk in digests.chunks_of(digests.bytes_of(tensor)):
        sketcher.add(decoded(chunk, dtype))
    return sketcher.sketch()


def is_floating(dtype: str) -> bool:
    """Return whether `decoded` can read numbers of this dtype."""
    return (
        dtype in _NUMPY_TYPES or dtype == "bfloat16" or (dtype.startswith("float8") and hasattr(torch, dtype))
    )


def decoded(data: Any, dtype: str) -> NDArray[Any]:
    """Return the floating-point numbers in some bytes. A complex number counts as two real ones."""
    if dtype == "bfloat16":
        return numpy.left_shift(numpy.frombuffer(data, numpy.uint16), 16, dtype=numpy.uint32).view(
            numpy.float32
        )
    if dtype.startswith("float8"):
        return _float8_values(dtype).take(numpy.frombuffer(data, numpy.uint8))
    values = numpy.frombuffer(data, _NUMPY_TYPES[dtype])
    return values.astype(numpy.float32) if values.itemsize == 2 else values


@functools.cache
def _float8_values(dtype: str) -> NDArray[Any]:
    return torch.from_numpy(numpy.arange(256, dtype=numpy.uint8)).view(getattr(torch, dtype)).float().numpy()


def _fits_float32(values: NDArray[Any], squares: float) -> bool:
    return _SMALLEST_SQUARES < squares < math.inf or not values.any()


class Sketcher:
    """Adds up the sketch of a tensor whose elements come in parts.

    Each part but the last must hold a multiple of 1,024 elements.
    """

    def __init__(self) -> None:
        self._squares, self._sums, self._rows = 0.0, numpy.zeros(_PROJECTIONS), 0

    def add(self, values: NDArray[Any]) -> None:
        """Add the next elements, from a flat array of real numbers. NaN and infinity count as 0."""
        with numpy.errstate(all="ignore"):
            if values.dtype != numpy.float32 or not _fits_float32(values, squares := float(values @ values)):
                values = numpy.nan_to_num(values.astype(numpy.float64), posinf=0.0, neginf=0.0)
                squares = float(values @ values)
            self._squares += squares
            by_column = _BY_COLUMN_32 if values.dtype == numpy.float32 else _BY_COLUMN
            rows, rest = divmod(values.size, _COLUMNS)
            if rows:
                signs = _BY_ROW.take(range(self._rows, self._rows + rows), 0, mode="wrap")
                self._sums += (values[: rows * _COLUMNS].reshape(rows, _COLUMNS) @ by_column * signs).sum(0)
                self._rows += rows
            if rest:
                self._sums += values[-rest:] @ by_column[:rest] * _BY_ROW[self._rows % _ROWS]

    def sketch(self) -> list[float]:
        """Return the norm and the projections, to eight digits. It is empty if those would overflow."""
        numbers = [math.sqrt(self._squares), *self._sums.tolist()]
        return [float(f"{number:.8g}") for number in numbers] if all(map(math.isfinite, numbers)) else []
