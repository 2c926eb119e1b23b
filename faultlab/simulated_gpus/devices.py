"""Tracks the simulated GPUs, and which of them each tensor is on.

A "place" is either `HOST` or the index of a GPU. All tensors are really on the CPU. A storage is marked with
its place when it is created or moved, so its views share the mark. Following every operation would be too
slow, so an unmarked tensor counts as being on the GPU in use.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from faultlab.observe.hook_errors import on_behalf
from faultlab.protocol.nodes import NODE_GPUS_VARIABLE
from faultlab.protocol.plan import GPUS_VARIABLE

T = TypeVar("T")

HOST = -1
CPU = torch.device("cpu")

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_storage_of = torch._C.TensorBase.untyped_storage


class _Local(threading.local):
    loads_data = False  # A DataLoader is running, and what it computes is on the host.


local = _Local()
selected: int | None = None  # the GPU that `set_device` has selected
in_use = HOST  # the GPU that has the model, once there is one
_preferred: int | None = None  # the GPU that the program last selected, or moved a module to
listeners: list[Callable[[int], None]] = []  # These are called when `in_use` changes.


def count() -> int:
    """Return how many GPUs CUDA_VISIBLE_DEVICES names, or else how many ranks this launcher has."""
    if named := _visible():
        return len(named)
    given = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", NODE_GPUS_VARIABLE, GPUS_VARIABLE))
    return next((int(text) for text in given if text.isdigit()), 1)


def _visible() -> list[str]:
    names = map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [name for name in names if name and not name.startswith("-")]


def name_of(gpu: int) -> str:
    """Return the name that a GPU has on its host, whichever GPUs this process sees."""
    return next(iter(_visible()[gpu:]), str(gpu))


def current() -> int:
    return selected or 0


def exchange(gpu: int | None) -> int:
    """Select a GPU temporarily, and return the earlier one. A negative index changes nothing."""
    global selected
    if gpu is None or gpu < 0:
        return HOST
    earlier, selected = current(), gpu
    return earlier


def select(device: object) -> None:
    global _preferred
    if not (isinstance(device, int) and device < 0):
        _preferred = required_gpu(device)
        exchange(_preferred)


def note_placed(place: int) -> None:
    """Note that a tensor was put in a place, which may make that the GPU in use.

    A stray tensor on another GPU, such as GPU 0, does not change where the program computes.
    """
    if place not in (in_use, HOST) and (in_use == HOST or place == _preferred):
        use(place, prefer=False)


def use(gpu: int, *, prefer: bool = True) -> None:
    global in_use, _preferred
    if prefer:
        _preferred = gpu
    if gpu != in_use:
        in_use = gpu
        for listener in listeners:
            listener(gpu)


def gpu_named(device: object) -> int | None:
    """Return the GPU that a device argument names, or None if it names anything else."""
    if type(device) is str:
        device = _parsed(device) if device.startswith("cuda") else None
    if type(device) is torch.device:
        if device.type != "cuda":
            return None
        return current() if device.index is None else device.index
    is_index = hasattr(type(device), "__index__") and not isinstance(device, bool | torch.Tensor)
    return int(device) if is_index and device >= 0 else None  # type: ignore[call-overload,operator]


def required_gpu(device: object = None) -> int:
    """Return the GPU that an argument of a `torch.cuda` function names. None means the current GPU."""
    gpu = current() if device is None else gpu_named(device)
    if gpu is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return gpu


def names_host(device: object) -> bool:
    return device.type == "cpu" if type(device) is torch.device else device in ("cpu", "cpu:0")


@functools.cache
def _parsed(text: str) -> torch.device:
    return on_behalf(torch.device)(text)


@functools.cache
def device_of(place: int) -> torch.device:
    return CPU if place == HOST else torch.device("cuda", place)


def mark_of(tensor: Any) -> int | None:
    try:
        return _storage_of(tensor).__dict__.get("_faultlab_place") if type(tensor) in _PLAIN else None
    except RuntimeError:  # The tensor is sparse, or has no storage for another reason.
        return None


def place_of(tensor: Any) -> int:
    if (place := mark_of(tensor)) is not None:
        return place
    return HOST if local.loads_data else in_use


def doubt_mark(tensor: Any) -> None:
    """Note that torch has moved a tensor to "cpu", by which it may have meant a GPU."""
    if mark_of(tensor) == HOST:
        _storage_of(tensor)._faultlab_doubted = True  # type: ignore[attr-defined]


def is_surely_on_host(tensor: Any) -> bool:
    return mark_of(tensor) == HOST and not hasattr(_storage_of(tensor), "_faultlab_doubted")


def sure_gpu_of(tensor: Any) -> int | None:
    """Return a tensor's GPU, unless that is in doubt, as for a computed tensor while two GPUs are in use."""
    place = mark_of(tensor)
    if place is None and selected in (None, in_use):
        place = in_use
    return None if place == HOST else place


def marked(tensor: T, place: int | None) -> T:
    """Mark a tensor as being in a place, unless that is None, and return the tensor."""
    if place is None:
        return tensor
    note_placed(place)
    if type(tensor) in _PLAIN:
        try:  # noqa: SIM105 (`suppress` would double the cost)
            _storage_of(tensor)._faultlab_place = place  # type: ignore[arg-type,attr-defined]
        except RuntimeError:
            pass
    return tensor


def mark_storage(storage: T, place: int) -> T:
    note_placed(place)
    getattr(storage, "_untyped_storage", storage)._faultlab_place = place  # type: ignore[union-attr]
    return storage
