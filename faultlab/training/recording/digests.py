"""One digest for a tensor's bytes, whether they are in memory or in a file."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy

from faultlab.protocol.events import DIGEST_LENGTH, NonFinite

CHUNK_BYTES = 1 << 19  # it stays in the cache for the passes over it
_ROW_BYTES = 4096
_FACTORS = numpy.frombuffer(hashlib.shake_128(b"faultlab").digest(_ROW_BYTES), numpy.uint64) | numpy.uint64(1)
# By dtype: the bytes of one number, and the bits of infinity. Any larger magnitude is a NaN.
_FLOATS = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80 << 16),
    "complex64": (4, 0x7F80 << 16),
    "float64": (8, 0x7FF0 << 48),
    "complex128": (8, 0x7FF0 << 48),
}


class Digest(NamedTuple):
    text: str
    non_finite: NonFinite | None


def of_bytes(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def of_array(array: numpy.ndarray[Any, Any], dtype: str) -> Digest:
    """`dtype` is that of the elements, as `array` may hold only their bits."""
    flat = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
    return of_chunks((flat[start : start + CHUNK_BYTES] for start in range(0, flat.size, CHUNK_BYTES)), dtype)


def of_chunks(chunks: Iterable[Any], dtype: str) -> Digest:
    """Each row of 4 KiB is first reduced to a weighted sum, which is six times as fast as SHA-256.

    The factors are odd, so a change in one word always changes the sum. Changes in only the top bits of two
    words cancel out. Those are the signs of 64-bit numbers, so these are hashed whole.
    """
    digest, found = hashlib.sha256(), set()
    for chunk in chunks:
        data = numpy.frombuffer(chunk, numpy.uint8)
        summed = 0 if dtype.endswith(("64", "128")) else data.size - data.size % _ROW_BYTES
        if summed:
            digest.update((data[:summed].view(numpy.uint64).reshape(-1, _FACTORS.size) @ _FACTORS).data)
        digest.update(data[summed:].data)
        if dtype in _FLOATS and data.size:
            found.add(_non_finite(data, *_FLOATS[dtype]))
    worst: NonFinite | None = "NaN" if "NaN" in found else "infinity" if "infinity" in found else None
    return Digest(digest.hexdigest()[:DIGEST_LENGTH], worst)


def _non_finite(data: numpy.ndarray[Any, Any], size: int, infinity: int) -> NonFinite | None:
    """By the bits, as NumPy has no bfloat16. A signed maximum covers the positive, an unsigned the rest."""
    sign = 1 << (8 * size - 1)
    largest = max(int(data.view(f"i{size}").max()), int(data.view(f"u{size}").max()) - sign)
    return "NaN" if largest > infinity else "infinity" if largest == infinity else None
