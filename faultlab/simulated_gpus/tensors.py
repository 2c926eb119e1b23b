"""Creates and loads tensors on the simulated GPUs, moves them, and answers where they are.

A move copies the tensor, as a real one does, so that `state.cpu()` does not keep changing with the model.

Each function that creates tensors is wrapped separately. A TorchFunctionMode would slow down every operation,
and would miss both other threads and the backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, generators, patching
from faultlab.simulated_gpus.devices import CPU, HOST, gpu_named, mark_of, marked, place_of
from faultlab.simulated_gpus.patching import is_program

# When torch passes `cpu`, it has usually read that from a tensor that stands for a GPU tensor. These
# functions of torch really do mean the host.
_MEAN_HOST = frozenset({"convert", "_iterate_state_dict", "flat_param_to"})
_LEGACY_PREFIX = "torch.cuda."
_LEGACY_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")

_base: Any = torch._C.TensorBase
_to, _is_cpu = on_behalf(_base.to), _base.is_cpu.__get__
_true_cpu, _true_type, _true_type_as = map(on_behalf, (_base.cpu, _base.type, _base.type_as))


def install() -> None:
    _install_moves()
    _install_factories()
    _install_loading()


# Moving tensors


def _install_moves() -> None:
    tensor: Any = torch.Tensor
    patching.substitute((tensor,), to=to, cpu=_cpu, cuda=_cuda, type=_type, type_as=_type_as)
    tensor.device = _place_property(_base.device, devices.device_of)
    tensor.is_cuda = _place_property(_base.is_cuda, lambda place: place != HOST)
    tensor.is_cpu = _place_property(_base.is_cpu, lambda place: place == HOST)
    patching.answer(tensor, "get_device", lambda self: place_of(self) if _is_cpu(self) else HOST)
    patching.substitute(
        (tensor,),
        pin_memory=lambda self, device=None: marked(_to(self, copy=True), HOST),
        is_pinned=lambda self, device=None: place_of(self) == HOST,
        record_stream=patching.nothing,
    )
    patching.around(torch.nn.Module, "to", _module_to)
    patching.around(torch.nn.Module, "cuda", _module_to)
    patching.around(torch.nn.Module, "to_empty", _to_empty)
    for kind in _LEGACY_KINDS:
        name = f"{kind}Tensor"
        namespace = {"on_host": getattr(torch, name), "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _LegacyType(name, (), namespace | {"dtype": getattr(torch, name).dtype}))
    patching.around(torch, "set_default_tensor_type", _set_default_type)


def _place_property(descriptor: Any, of_place: Callable[[int], object]) -> property:
    """Return a property that gives the program `of_place(place)`, and gives torch the real value."""
    real = descriptor.__get__

    def get(self: torch.Tensor) -> object:
        return of_place(place_of(self)) if is_program() and _is_cpu(self) else real(self)

    return property(get, doc=descriptor.__doc__)


def move(tensor: torch.Tensor, place: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Move a tensor to a place. The other arguments are those that follow the device in `Tensor.to`."""
    if place != HOST and devices.in_use == HOST and mark_of(tensor) is None:
        marked(tensor, HOST)
    source = place_of(tensor)
    moved: torch.Tensor = _to(tensor, CPU, *args, **kwargs)
    if moved is tensor:
        if source == place:
            return tensor
        moved = _to(tensor, copy=True)
    return marked(moved, place)


def to(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(other := args[0], torch.Tensor):
        if is_program() and _is_cpu(other):
            return move(self, place_of(other), other.dtype, *args[1:], **kwargs)
        return _to(self, *args, **kwargs)
    is_positional = bool(args) and type(args[0]) is not torch.dtype
    device = args[0] if is_positional else kwargs.get("device")
    place = None if device is None else gpu_named(device)
    if place is None and device is not None and devices.names_host(device):
        means_host = is_program() or patching.caller().f_code.co_name in _MEAN_HOST
        place = HOST if means_host else None
    if place is None:
        converted = _to(self, *args, **kwargs)
        if converted is not self:
            marked(converted, mark_of(self))
        if device is not None:
            devices.doubt_mark(converted)
        return converted
    if is_positional:
        return move(self, place, *args[1:], **kwargs)
    del kwargs["device"]
    return move(self, place, *args, **kwargs)


def _cpu(self: torch.Tensor, /, **kwargs: Any) -> Any:
    is_faultlab = str(patching.caller().f_globals.get("__name__")).startswith("faultlab.")
    return _true_cpu(self, **kwargs) if is_faultlab else move(self, HOST, **kwargs)


def _cuda(self: torch.Tensor, /, device: object = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return move(self, devices.required_gpu(device), **kwargs)


def _type_as(self: torch.Tensor, /, other: torch.Tensor) -> Any:
    if is_program() and isinstance(other, torch.Tensor) and _is_cpu(other):
        return move(self, place_of(other), other.dtype)
    return _true_type_as(self, other)


def _type(self: torch.Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = _true_type(self)
        is_on_gpu = is_program() and _is_cpu(self) and place_of(self) != HOST
        return name.replace("torch.", _LEGACY_PREFIX, 1) if is_on_gpu else name
    if legacy := _legacy_type(dtype):
        return move(self, devices.current() if place_of(self) == HOST else place_of(self), legacy.dtype)
    converted = _true_type(self, dtype, *args, **kwargs)
    return converted if converted is self else marked(converted, mark_of(self))


def _module_to(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Move a module, and make its new GPU the one in use, because the program will compute there."""
    named = args[0] if args else kwargs.get("device")
    if isinstance(named, torch.Tensor) and _is_cpu(named):
        args = (devices.device_of(place_of(named)), named.dtype, *args[1:])
        named = args[0]
    gpu = devices.required_gpu(named) if original.__name__ == "cuda" else gpu_named(named)
    if gpu is None:
        return original(module, *args, **kwargs)
    kwargs.pop("device", None)
    moved = original(module, devices.device_of(gpu), *args[1:], **kwargs)
    devices.use(gpu)
    return moved


def _to_empty(original: Callable[..., Any], module: torch.nn.Module, /, **kwargs: Any) -> Any:
    """Zero the tensors, as in fresh GPU memory. Host memory differs between runs, and may hold NaN."""
    original(module, **kwargs)
    if gpu_named(kwargs["device"]) is not None:
        recurse = kwargs.get("recurse", True)
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            tensor.detach().zero_()
    return module


class _LegacyType(type):
    """The metaclass of `torch.cuda.FloatTensor` and its siblings."""

    on_host: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: object = None) -> Any:
        return move(marked(on_behalf(cls.on_host)(*args), HOST), devices.required_gpu(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.on_host) and place_of(value) != HOST


def _legacy_type(given: object) -> _LegacyType | None:
    if isinstance(given, str) and given.startswith(_LEGACY_PREFIX):
        given = getattr(torch.cuda, given.removeprefix(_LEGACY_PREFIX), None)
    return given if isinstance(given, _LegacyType) else None


def _set_default_type(original: Callable[[object], None], t: object) -> None:
    legacy = _legacy_type(t)
    original(legacy.on_host if legacy else t)
    torch.set_default_device("cuda" if legacy else None)


# Creating tensors

_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "new_tensor")
_ALIASING = ("as_tensor", "asarray")

_modes = torch._C._len_torch_function_stack
_DeviceContext = torch.utils._device.DeviceContext


def _install_factories() -> None:
    # torch caches this set and compares functions with it, so it must be built before they are wrapped.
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
    return callable(value) and not isinstance(value, type) and any(value is known for known in functions)


def _default_place() -> int | None:
    """Return the place of the default device, or None if it is another device, such as `meta`."""
    for mode in torch.overrides._get_current_function_mode_stack() if _modes() else ():
        if isinstance(mode, _DeviceContext):
            gpu = gpu_named(getattr(mode, "asked", None))
            if gpu is not None:
                return gpu
            return HOST if mode.device == CPU else None
    return HOST


def _factory(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it creates its tensor on the CPU, marked with the place that was asked for."""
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
    """Wrap a function whose result shares memory with its argument unless the device differs."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        device, is_tensor = kwargs.get("device"), bool(args) and isinstance(args[0], torch.Tensor)
        if device is None:
            place = None if is_tensor else _default_place()
        elif (place := gpu_named(device)) is None and devices.names_host(device) and is_program():
            place = HOST
        if place is None:
            return original(*args, **kwargs)
        result = original(*args, **kwargs | {"device": CPU})
        return move(result if is_tensor else marked(result, HOST), place)

    return convert


def _new_device(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Read a bare index as a GPU. torch would look for its accelerator, which a CPU build lacks."""
    if len(args) == 1 and not kwargs and isinstance(args[0], int):
        return original(cls, "cuda", args[0])
    return original(cls, *args, **kwargs)


def _enter_device(original: Callable[..., None], context: Any, device: Any) -> None:
    original(context, device if gpu_named(device) is None else CPU)
    context.asked = device


def _default_device(original: Callable[[], torch.device]) -> torch.device:
    return original() if (place := _default_place()) is None else devices.device_of(place)


# Loading checkpoints and batches

_BEFORE_CUDA = 1  # a priority that puts a deserializer ahead of torch's own for CUDA


def _install_loading() -> None:
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _restore_on_gpu)
    patching.around(torch.serialization, "_get_restore_location", _restorer)
    for kind in (torch.UntypedStorage, torch.storage.TypedStorage):
        patching.substitute((kind,), cuda=_storage_to_gpu, pin_memory=lambda storage, device=None: storage)
    patching.around(dataloader._BaseDataLoaderIter, "__init__", _without_pinning)
    patching.around(dataloader._BaseDataLoaderIter, "__next__", _on_host)
    patching.around(worker, "_worker_loop", _on_host)


def _restore_on_gpu(storage: Any, location: str) -> Any:
    gpu = devices.gpu_named(location)
    return None if gpu is None else devices.mark_storage(storage, gpu)


def _restorer(original: Callable[[object], Any], map_location: object) -> Any:
    restore = original(map_location)
    if isinstance(map_location, str | torch.device) and devices.names_host(map_location):
        return lambda storage, location: devices.mark_storage(on_behalf(restore)(storage, location), HOST)
    return restore


def _storage_to_gpu(storage: Any, device: object = None, non_blocking: bool = False) -> Any:
    return devices.mark_storage(storage.clone(), devices.required_gpu(device))


def _without_pinning(original: Callable[..., None], iterator: object, loader: Any) -> None:
    """Create a DataLoader's iterator without pinning, or torch would warn that there is no accelerator."""
    pins, loader.pin_memory = loader.pin_memory, False
    try:
        original(iterator, loader)
    finally:
        loader.pin_memory = pins


def _on_host(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, devices.local.loads_data = devices.local.loads_data, True
    try:
        return original(*args, **kwargs)
    finally:
        devices.local.loads_data = outer
