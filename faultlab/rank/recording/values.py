"""Converts a program's values to plain JSON data, so that reading a run never has to unpickle anything."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

from faultlab.protocol.events import UNREADABLE

_MOST_ITEMS = 100_000  # for all arrays in one value. Beyond it, the largest are recorded as digests.
_FEW_ITEMS = 16  # An array of this size takes about as much room as its digest.
_CHUNK_ITEMS = 1 << 16  # Converting a large array in chunks takes little memory.
_LARGEST_EXACT_INTEGER = 1 << 53  # in a float64
_DEEPEST = 32  # A value may contain itself.
# A repr with one of these leaves out part of the value. The repr of a tensor rounds its numbers.
_SIGNS_OF_OMISSION = (" at 0x", "...", "tensor(", "array(")


def plain(value: Any) -> Any:
    """Convert tensors, arrays, tuples and sets to lists, and what JSON cannot hold to its repr."""
    sizes: Counter[int] = Counter()
    data = _converted(value, 0, lambda array, _: sizes.update([math.prod(array.shape)]))
    if not sizes:
        return data
    longest = _longest_listed(sizes)

    def convert(array: Any, depth: int) -> Any:
        if math.prod(array.shape) > longest:
            return _digest(array)
        return _converted(array.tolist(), depth + 1, convert)

    return _converted(value, 0, convert)


def _longest_listed(sizes: Counter[int]) -> int:
    """Return the size of the largest array to write out. The order of a value's keys must not affect it."""
    longest, total = 0, 0
    for size in sorted(sizes):
        total += size * sizes[size]
        if total <= _MOST_ITEMS:
            longest = size
    return max(longest, _FEW_ITEMS)


def _converted(value: Any, depth: int, convert_array: Callable[[Any, int], Any]) -> Any:
    try:
        return _convert(value, depth, convert_array) if depth < _DEEPEST else UNREADABLE + "..."
    except Exception:
        return UNREADABLE + type(value).__name__


def _convert(value: Any, depth: int, convert_array: Callable[[Any, int], Any]) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, bytes | bytearray) and len(value) > _MOST_ITEMS:
        return "sha256:" + hashlib.sha256(value).hexdigest()
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping | list | tuple):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _converted(item, depth + 1, convert_array) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | deque | KeysView | ValuesView | ItemsView):
        return [_converted(item, depth + 1, convert_array) for item in value]
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        # Only a DTensor's shard is recorded, since gathering the whole would take a collective.
        return convert_array(getattr(value, "_local_tensor", value), depth)
    text = repr(value)
    is_partial = hasattr(value, "state_dict") or any(sign in text for sign in _SIGNS_OF_OMISSION)
    return UNREADABLE + text if is_partial else text


def _digest(array: Any) -> str:
    """Return a digest that, like a list, ignores the dtype, strides, sign of zero and kind of NaN."""
    digest = hashlib.sha256(repr(tuple(array.shape)).encode())
    for chunk in _chunks(array):
        digest.update(_bytes_of(chunk))
    return "sha256:" + digest.hexdigest()


def _chunks(array: Any) -> Iterator[Any]:
    """Yield the items of an array or a tensor as flat NumPy arrays."""
    import numpy

    torch = sys.modules.get("torch")
    if not (torch and isinstance(array, torch.Tensor)):
        flat = (array if numpy.ma.is_masked(array) else numpy.asarray(array)).reshape(-1)
        yield from (flat[start : start + _CHUNK_ITEMS] for start in range(0, flat.size, _CHUNK_ITEMS))
        return
    for chunk in array.detach().reshape(-1).split(_CHUNK_ITEMS):
        on_cpu = chunk.cpu()
        if chunk.is_floating_point() or chunk.is_complex():  # NumPy lacks bfloat16, float8 and complex32.
            on_cpu = on_cpu.to(torch.complex128 if chunk.is_complex() else torch.float64)
        yield on_cpu.numpy(force=True)


def _bytes_of(chunk: Any) -> bytes:
    import numpy

    kind = chunk.dtype.kind if type(chunk) is numpy.ndarray else "O"
    if kind == "c":
        return b"complex" + _bytes_of(chunk.real) + _bytes_of(chunk.imag)
    if kind in "iu" and max(-int(chunk.min()), int(chunk.max())) > _LARGEST_EXACT_INTEGER:
        return b"integer" + bytes(chunk.astype(numpy.uint64).tobytes() + (chunk < 0).tobytes())
    if kind in "biuf":
        with numpy.errstate(all="ignore"):
            numbers = chunk.astype(numpy.float64) + 0.0
        numbers[numpy.isnan(numbers)] = math.nan
        return bytes(numbers.tobytes())
    text = json.dumps(plain(chunk.tolist()), sort_keys=True)
    if f'"{UNREADABLE}' in text:
        raise ValueError("an item cannot be read")
    return text.encode()
