"""Computes the digest of a tensor's bytes, which is the same whether they are in memory or in a file.

That is how faultlab tells which file holds a model's weights. The digest runs after every optimizer step, so
it is built for speed, and detects accidents rather than attacks.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy
import torch

from faultlab.protocol.events import DIGEST_LENGTH, NonFinite

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK_BYTES = 1 << 19  # A chunk of this size stays in the CPU's cache for all passes over it.
_ROW_BYTES = 4096
_TWISTER_BYTES = 625 * 4  # A Mersenne Twister has 624 words, and its position among them.
_FACTORS = numpy.frombuffer(hashlib.shake_128(b"faultlab").digest(_ROW_BYTES), numpy.uint64) | numpy.uint64(1)
# For each dtype, the bytes of one number and the bits of infinity. Any larger magnitude is a NaN.
_FLOATS = {
    "float8_e5m2": (1, 0x7C),
    "float16": (2, 0x7C00),
    "complex32": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "bcomplex32": (2, 0x7F80),
    "float32": (4, 0x7F80 << 16),
    "complex64": (4, 0x7F80 << 16),
    "float64": (8, 0x7FF0 << 48),
    "complex128": (8, 0x7FF0 << 48),
}
# These have no infinity, and only these bytes are NaN.
_NAN_BYTES = {
    "float8_e4m3fn": (0x7F, 0xFF),
    "float8_e4m3fnuz": (0x80,),
    "float8_e5m2fnuz": (0x80,),
    "float8_e5m3fnu": (0xFF,),
    "float8_e8m0fnu": (0xFF,),
}


class Digest(NamedTuple):
    text: str
    non_finite: NonFinite | None  # "NaN" if the tensor holds both a NaN and an infinity


def of_bytes(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def of_tensor(tensor: torch.Tensor) -> Digest:
    """Return the digest of a tensor on the CPU."""
    return of_chunks(chunks_of(bytes_of(tensor)), dtype_of(tensor))


def of_tensors(*tensors: torch.Tensor) -> str:
    """Return one digest for several tensors on the CPU, without looking for NaN or infinity."""
    digest = hashlib.sha256()
    for tensor in tensors:
        _update(digest, bytes_of(tensor), str(tensor.dtype))
    return digest.hexdigest()


def of_array(array: NDArray[Any], dtype: str) -> Digest:
    """Return the digest of an array. `dtype` names the elements' type, as `array` may hold only raw bytes."""
    return of_chunks(chunks_of(array), dtype)


def of_chunks(chunks: Iterable[Any], dtype: str) -> Digest:
    """Return the digest of a tensor whose bytes come in chunks of `CHUNK_BYTES`."""
    digest, found = hashlib.sha256(), set()
    for chunk in chunks:
        data = numpy.frombuffer(chunk, numpy.uint8)
        _update(digest, data, dtype)
        if dtype in _FLOATS and data.size:
            found.add(_non_finite(data, *_FLOATS[dtype]))
        elif any((data == byte).any() for byte in _NAN_BYTES.get(dtype, ())):
            found.add("NaN")
    worst: NonFinite | None = "NaN" if "NaN" in found else "infinity" if "infinity" in found else None
    return Digest(digest.hexdigest()[:DIGEST_LENGTH], worst)


def chunks_of(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield the bytes of an array's elements in logical order, in chunks of `CHUNK_BYTES`."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat  # Only a chunk is ever copied.
    count = max(1, CHUNK_BYTES // max(1, array.itemsize))
    return (flat[start : start + count].view(numpy.uint8) for start in range(0, array.size, count))


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's bytes. `numpy` forbids resizing a storage for good, so it gets an alias of it."""
    flat = tensor.detach().to_dense().contiguous().reshape(-1).view(torch.uint8)
    if type(flat) is torch.Tensor and flat.data_ptr():
        flat = torch._C._from_dlpack(torch._C._to_dlpack(flat))
    return flat.numpy()


def numpy_state(bit_generator: Any) -> bytes:
    """Return the state of a NumPy bit generator. The global one's `state` takes 80 times as long to read."""
    if type(bit_generator) is numpy.random.MT19937:
        return ctypes.string_at(bit_generator.ctypes.state_address, _TWISTER_BYTES)
    return repr([numpy.asarray(part).tolist() for part in bit_generator.state["state"].values()]).encode()


def _update(digest: hashlib._Hash, data: NDArray[Any], dtype: str) -> None:
    """Hash a weighted sum of each row of 4 KiB, which is six times as fast as hashing the bytes.

    The factors are odd, so a change in one word always changes the sum. Changes in only the top bits of two
    words cancel out. In 64-bit numbers those bits are the signs, so such numbers are hashed whole.
    """
    summed = 0 if dtype.endswith(("64", "128")) else data.size - data.size % _ROW_BYTES
    if summed:
        digest.update((data[:summed].view(numpy.uint64).reshape(-1, _FACTORS.size) @ _FACTORS).data)
    digest.update(data[summed:].data)


def _non_finite(data: NDArray[Any], size: int, infinity: int) -> NonFinite | None:
    """Look for NaN and infinity in the bits, because NumPy has no bfloat16.

    The maximum as signed integers covers the positive numbers, and the unsigned maximum the negative ones.
    """
    sign = 1 << (8 * size - 1)
    largest = max(int(data.view(f"i{size}").max()), int(data.view(f"u{size}").max()) - sign)
    return "NaN" if largest > infinity else "infinity" if largest == infinity else None
