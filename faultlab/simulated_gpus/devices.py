"""The simulated GPUs, and which of them a tensor is on.

All tensors are really on the CPU. A storage is marked where it is made or moved, so its views share the mark.
Following every operation would be too slow, so an unmarked tensor counts as being on the GPU in use.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from faultlab.observe.hook_errors import on_behalf
from faultlab.protocol.plan import GPUS_VARIABLE

T = TypeVar("T")

HOST = -1  # a place is this, or a GPU's index
CPU = torch.device("cpu")

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_storage_of = torch._C.TensorBase.untyped_storage


class _Local(threading.local):
    loads_data = False  # what a DataLoader computes is on the host


local = _Local()
selected: int | None = None  # by `set_device`
in_use = HOST  # the GPU that has the model, once there is one
_preferred: int | None = None  # the latest that the program has selected, or moved a module to
listeners: list[Callable[[int], None]] = []  # each is called when that changes


def count() -> int:
    """As many as CUDA_VISIBLE_DEVICES names, or else one for each rank of this launcher."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if named := [name for name in map(str.strip, visible) if name and not name.startswith("-")]:
        return len(named)
    given = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", GPUS_VARIABLE))
    return next((int(text) for text in given if text.isdigit()), 1)


def current() -> int:
    return selected or 0


def exchange(gpu: int | None) -> int:
    """Selects a GPU for the time being, and returns the earlier one. A negative index changes nothing."""
    global selected
    if gpu is None or gpu < 0:
        return HOST
    earlier, selected = current(), gpu
    return earlier


def select(device: object) -> None:
    global _preferred
    if not (isinstance(device, int) and device < 0):
        exchange(_preferred := required_gpu(device))


def note_placed(place: int) -> None:
    """A stray tensor on another GPU, such as GPU 0, does not change where the program computes."""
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
    """The GPU that a device argument names; None if it names anything else."""
    if type(device) is str:
        device = _parsed(device) if device.startswith("cuda") else None
    if type(device) is torch.device:
        if device.type != "cuda":
            return None
        return current() if device.index is None else device.index
    is_index = hasattr(type(device), "__index__") and not isinstance(device, bool | torch.Tensor)
    return int(device) if is_index and device >= 0 else None  # type: ignore[call-overload,operator]


def required_gpu(device: object = None) -> int:
    """For the arguments of `torch.cuda`'s functions."""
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
    except RuntimeError:  # it is sparse, or has no storage for another reason
        return None


def place_of(tensor: Any) -> int:
    if (place := mark_of(tensor)) is not None:
        return place
    return HOST if local.loads_data else in_use


def marked(tensor: T, place: int | None) -> T:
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
