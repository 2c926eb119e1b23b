"""Moving tensors between the host and the GPUs, and asking where they are.

A move copies, as a real one does: `state.cpu()` must not go on changing with the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, patching
from faultlab.simulated_gpus.devices import CPU, HOST, gpu_named, mark_of, marked, place_of
from faultlab.simulated_gpus.patching import is_program

# torch mostly gets `cpu` from a tensor that stands for a GPU's. These functions of its own mean the host.
_MEAN_HOST = frozenset({"convert", "_iterate_state_dict", "flat_param_to"})
_LEGACY_PREFIX = "torch.cuda."
_LEGACY_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")

_base: Any = torch._C.TensorBase
_to, _is_cpu = on_behalf(_base.to), _base.is_cpu.__get__
_true_cpu, _true_type, _true_type_as = map(on_behalf, (_base.cpu, _base.type, _base.type_as))


def install() -> None:
    tensor: Any = torch.Tensor
    patching.substitute((tensor,), to=to, cpu=_cpu, cuda=_cuda, type=_type, type_as=_type_as)
    tensor.device = _asked(_base.device, devices.device_of)
    tensor.is_cuda = _asked(_base.is_cuda, lambda place: place != HOST)
    tensor.is_cpu = _asked(_base.is_cpu, lambda place: place == HOST)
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


def _asked(descriptor: Any, of_place: Callable[[int], object]) -> property:
    true = descriptor.__get__

    def get(self: torch.Tensor) -> object:
        return of_place(place_of(self)) if is_program() and _is_cpu(self) else true(self)

    return property(get, doc=descriptor.__doc__)


def move(tensor: torch.Tensor, place: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The further arguments are those of `to` that follow the device."""
    if place != HOST and devices.in_use == HOST and mark_of(tensor) is None:
        marked(tensor, HOST)
    was = place_of(tensor)
    moved: torch.Tensor = _to(tensor, CPU, *args, **kwargs)
    if moved is tensor:
        if was == place:
            return tensor
        moved = _to(tensor, copy=True)
    return marked(moved, place)


def to(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(other := args[0], torch.Tensor):
        if is_program() and _is_cpu(other):
            return move(self, place_of(other), other.dtype, *args[1:], **kwargs)
        return _to(self, *args, **kwargs)
    is_first = bool(args) and type(args[0]) is not torch.dtype
    device = args[0] if is_first else kwargs.get("device")
    place = None if device is None else gpu_named(device)
    if place is None and device is not None and devices.names_host(device):
        means_host = is_program() or patching.caller().f_code.co_name in _MEAN_HOST
        place = HOST if means_host else None
    if place is None:
        converted = _to(self, *args, **kwargs)
        return converted if converted is self else marked(converted, mark_of(self))
    if not is_first:
        del kwargs["device"]
    return move(self, place, *args[is_first:], **kwargs)


def _cpu(self: torch.Tensor, /, **kwargs: Any) -> Any:
    is_own = str(patching.caller().f_globals.get("__name__")).startswith("faultlab.")
    return _true_cpu(self, **kwargs) if is_own else move(self, HOST, **kwargs)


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
    """Where the model goes, the program computes."""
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
    """A GPU's fresh memory holds zeros. The host's differs from run to run, and may hold NaN."""
    original(module, **kwargs)
    if gpu_named(kwargs["device"]) is not None:
        recurse = kwargs.get("recurse", True)
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            tensor.detach().zero_()
    return module


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and the like."""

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
