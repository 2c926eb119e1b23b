"""The functions that make tensors, and the default device.

Each is wrapped. A TorchFunctionMode would slow down every operation, and miss other threads and backward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from faultlab.simulated_gpus import devices, generators, patching, tensors
from faultlab.simulated_gpus.devices import CPU, HOST, gpu_named, mark_of, marked
from faultlab.simulated_gpus.patching import is_program

_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "new_tensor")
_ALIASING = ("as_tensor", "asarray")

_modes = torch._C._len_torch_function_stack
_DeviceContext = torch.utils._device.DeviceContext


def install() -> None:
    # torch compares with these, and keeps them from its first call on.
    constructors = torch.utils._device._device_constructors()
    for owner in (torch, torch.fft, torch.nested):
        for name in [name for name, value in vars(owner).items() if _is_among(value, constructors)]:
            patching.wrap(owner, name, _aliasing if name in _ALIASING else _factory)
    for name in (*_LIKE, "normal", "from_numpy", "clone"):
        patching.wrap(torch, name, _factory)
    for name in (*_METHODS, "clone"):
        patching.wrap(torch.Tensor, name, _factory)
    patching.around_constructor(torch.device, _new_device)
    patching.around(_DeviceContext, "__init__", _enter_device)
    patching.answer(torch, "get_default_device", functools.partial(_default_device, torch.get_default_device))


def _is_among(value: object, functions: set[Any]) -> bool:
    return callable(value) and not isinstance(value, type) and any(value is one for one in functions)


def _default_place() -> int | None:
    """None for a device that is neither the host nor a GPU, such as `meta`."""
    for mode in torch.overrides._get_current_function_mode_stack() if _modes() else ():
        if isinstance(mode, _DeviceContext):
            gpu = gpu_named(getattr(mode, "asked", None))
            return gpu if gpu is not None else HOST if mode.device == CPU else None
    return HOST


def _factory(original: Callable[..., Any]) -> Callable[..., Any]:
    is_random = generators.takes_generator(original.__name__)

    def make(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if device is not None:
            if (place := gpu_named(device)) is not None:
                kwargs["device"] = CPU
            elif devices.names_host(device) and is_program():
                place = HOST
        elif args and isinstance(args[0], torch.Tensor):
            place = mark_of(args[0])
        else:
            place = _default_place() if _modes() else HOST
        if kwargs.get("out") is not None:
            place = mark_of(kwargs["out"])
        if is_random:
            generators.choose(place, kwargs)
        return marked(original(*args, **kwargs), place)

    return make


def _aliasing(original: Callable[..., Any]) -> Callable[..., Any]:
    """The result may share its memory with the argument, unless it is on another device."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        device, is_tensor = kwargs.get("device"), bool(args) and isinstance(args[0], torch.Tensor)
        if device is None:
            place = None if is_tensor else _default_place()
        elif (place := gpu_named(device)) is None and devices.names_host(device) and is_program():
            place = HOST
        if place is None:
            return original(*args, **kwargs)
        result = original(*args, **kwargs | {"device": CPU})
        return tensors.move(result if is_tensor else marked(result, HOST), place)

    return convert


def _new_device(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """A bare index stands for the accelerator, which a build without CUDA does not have."""
    if len(args) == 1 and not kwargs and isinstance(args[0], int):
        return original(cls, "cuda", args[0])
    return original(cls, *args, **kwargs)


def _enter_device(original: Callable[..., None], context: Any, device: Any) -> None:
    original(context, device if gpu_named(device) is None else CPU)
    context.asked = device


def _default_device(original: Callable[[], torch.device]) -> torch.device:
    return original() if (place := _default_place()) is None else devices.device_of(place)
