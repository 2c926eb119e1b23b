"""A program's values as plain JSON data, so that reading a run unpickles nothing."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections import deque
from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

from faultlab.protocol.events import UNREADABLE

_MOST_ITEMS = 100_000  # of one array; a larger one is compared by its digest
_DEEPEST = 32
_SIGNS_OF_OMISSION = (" at 0x", "...", "tensor(", "array(")  # in a repr; that of a tensor rounds its numbers


def plain(value: Any, depth: int = 0) -> Any:
    """Tensors, arrays, tuples and sets become lists, and what JSON cannot hold becomes its repr."""
    try:
        return _plain(value, depth) if depth < _DEEPEST else UNREADABLE + "..."
    except Exception:
        return UNREADABLE + type(value).__name__


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | deque | KeysView | ValuesView | ItemsView):
        return [plain(item, depth + 1) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        value = getattr(value, "_local_tensor", value)  # a DTensor's whole would take a collective
        if math.prod(value.shape) <= _MOST_ITEMS:
            return plain(value.tolist(), depth + 1)
        return "sha256:" + hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    text = repr(value)
    is_partial = hasattr(value, "state_dict") or any(sign in text for sign in _SIGNS_OF_OMISSION)
    return UNREADABLE + text if is_partial else text
