"""Identifies the samples of a batch by their content, with one hash for each row of its tensors."""

from __future__ import annotations

import functools
import hashlib
import itertools
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch

from faultlab.c10d.taps import readback
from faultlab.protocol.events import MOST_ROWS

# With `MOST_ROWS`, these bound the cost of a batch, whatever its size.
_ELEMENTS_OF_ROW = 128
_MOST_TENSORS = 6
_MOST_ITEMS = 16  # of one container
_MAX_DEPTH = 4

_FACTORS = numpy.frombuffer(hashlib.shake_128(b"rows").digest(8 * _ELEMENTS_OF_ROW), numpy.uint64)


class Reading:
    """Where a tensor lies in memory, and the hashes of its rows. This does not keep the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage: weakref.ref[Any] | None = None
        self.hashes: Callable[[], list[int]] = list  # Call this only within `readback.then`.
        try:
            plain = getattr(tensor, "_local_tensor", tensor).detach()
            self._storage, self._offset = weakref.ref(plain.untyped_storage()), plain.storage_offset()
            first = plain[:MOST_ROWS] if plain.dim() else plain.reshape(1)
            flat = first.reshape(len(first), -1)
            spaced = flat[:, :: (flat.shape[1] // _ELEMENTS_OF_ROW) | 1][:, :_ELEMENTS_OF_ROW]
        except Exception:  # It is empty, sparse or nested, or is a subclass, which may raise anything.
            return
        self.hashes = functools.cache(readback.read([spaced], _hash_rows, list[int]()))

    def begins_at(self, other: Reading) -> bool:
        """Return whether both tensors begin at one place in one storage, as `x[:, :-1]` and `x` do."""
        return self._storage is not None and self._storage is other._storage and self._offset == other._offset

    def has_rows_of(self, other: Reading) -> bool:
        return bool(self.hashes()) and self.hashes() == other.hashes()


def _hash_rows(host: torch.Tensor) -> list[int]:
    """Hash the values, so that moving a tensor or widening its dtype changes nothing."""
    values = host.to(torch.float32, copy=True)  # `numpy` would forbid resizing the program's own tensor.
    bits = values.contiguous().numpy().view(numpy.uint32).astype(numpy.uint64)
    hashes: list[int] = (bits @ _FACTORS[: bits.shape[1]]).tolist()
    return hashes


def identities(tensors: Sequence[Reading]) -> list[int]:
    """Return a number for each sample, from the tensors that have as many rows as the first."""
    columns = [hashes for tensor in tensors if (hashes := tensor.hashes())]
    alike = [column for column in columns if len(column) == len(columns[0])]
    return [hash(row) % 2**48 for row in zip(*alike, strict=True)]


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the first tensors in a batch, or in a module's arguments or output."""
    return list(itertools.islice(_walk(value, _MAX_DEPTH), _MOST_TENSORS))


def _walk(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        for item in itertools.islice(_items(value), _MOST_ITEMS):
            yield from _walk(item, depth - 1)


def _items(value: Any) -> Iterator[object]:
    if isinstance(value, list | tuple):
        return iter(value)
    if isinstance(value, UserDict):
        value = value.data
    elif hasattr(type(value), "__dataclass_fields__") and not isinstance(value, dict):
        value = getattr(value, "__dict__", None)
    return iter(list(dict.values(value)) if isinstance(value, dict) else ())
