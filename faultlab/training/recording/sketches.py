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
_BLOCK_ROWS = 32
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
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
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


def _blocks(values: NDArray[Any]) -> list[NDArray[Any]]:
    """Fold values into stacks of matrices that are too small for BLAS to wake its threads for.

    Those threads would cost several times as much as the work itself.
    """
    stacked, folded = (values.size - values.size % size for size in (_BLOCK_ROWS * _COLUMNS, _COLUMNS))
    blocks = [
        values[:stacked].reshape(-1, _BLOCK_ROWS, _COLUMNS),
        values[stacked:folded].reshape(-1, _COLUMNS),
        values[None, folded:],
    ]
    return [block for block in blocks if block.size]


def _squares(values: NDArray[Any]) -> float:
    rows = (block[..., None, :] @ block[..., None] for block in _blocks(values))
    return sum(float(squares.sum(dtype=numpy.float64)) for squares in rows)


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
            if values.dtype != numpy.float32 or not _fits_float32(values, squares := _squares(values)):
                values = values.astype(numpy.float64, copy=False)
                if not math.isfinite(squares := _squares(values)):
                    values = numpy.nan_to_num(values, posinf=0.0, neginf=0.0)
                    squares = _squares(values)
            self._squares += squares
            by_column = _BY_COLUMN_32 if values.dtype == numpy.float32 else _BY_COLUMN
            for block in _blocks(values):
                products = (block @ by_column[: block.shape[-1]]).reshape(-1, _PROJECTIONS)
                rows = numpy.arange(self._rows, self._rows + len(products))
                self._sums += (products * _BY_ROW.take(rows, 0, mode="wrap")).sum(0)
                self._rows += len(products)

    def sketch(self) -> list[float]:
        """Return the norm and the projections, to eight digits. It is empty if those would overflow."""
        numbers = [math.sqrt(self._squares), *self._sums.tolist()]
        return [float(f"{number:.8g}") for number in numbers] if all(map(math.isfinite, numbers)) else []
