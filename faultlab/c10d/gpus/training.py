"""The parts of torch that are handed a GPU, or demand one: DDP, FSDP, meshes, optimizers and the compiler."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from faultlab.c10d.gpus import devices, patching
from faultlab.c10d.gpus.devices import CPU
from faultlab.observe import tap

_FSDP = "torch.distributed.fsdp"
_DYNAMO = "torch._dynamo"

_has_gpu_mesh = False


def install(after_import: patching.AfterImport) -> None:
    patching.around(torch.nn.parallel.DistributedDataParallel, "__init__", _ddp)
    patching.around(DeviceMesh, "__init__", _mesh)
    if isinstance(getattr(DeviceMesh, "device_type", None), property):  # from torch 2.10 on
        DeviceMesh.device_type = property(_device_type)  # type: ignore[method-assign,assignment]
    optimizers = sys.modules["torch.optim.optimizer"]
    patching.around(optimizers, "_get_capturable_supported_devices", _and_cpu, aliases_in="torch.optim")
    # What it would generate for a GPU is Triton. Modules are still wrapped, so their keys have `_orig_mod.`.
    after_import(_DYNAMO, lambda: sys.modules[_DYNAMO].set_stance("force_eager") and None)
    after_import(_FSDP, _install_fsdp)


def _and_cpu(original: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> list[str]:
    return [*original(*args, **kwargs), "cpu"]


def _ddp(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    for position, name in ((2, "device_ids"), (3, "output_device")):
        if tap.argument(args, kwargs, position, name) is not None:
            args, kwargs = tap.with_argument(args, kwargs, position, name, None)
    original(*args, **kwargs)


def _mesh(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global _has_gpu_mesh
    if tap.argument(args, kwargs, 1, "device_type") == "cuda":
        args, kwargs = tap.with_argument(args, kwargs, 1, "device_type", "cpu")
        _has_gpu_mesh = True
        _use_own_gpu()
    original(*args, **kwargs)


def _device_type(mesh: DeviceMesh) -> str:
    is_of_gpus = _has_gpu_mesh and mesh._device_type == "cpu" and patching.is_program()
    return "cuda" if is_of_gpus else mesh._device_type


def _use_own_gpu() -> None:
    """A mesh selects the rank's GPU, unless the program has used one."""
    if devices.in_use == devices.HOST:
        if devices.selected is None and os.environ.get("LOCAL_RANK", "").isdigit():
            devices.select(int(os.environ["LOCAL_RANK"]))
        devices.use(devices.current())


def _install_fsdp() -> None:
    first, second = sys.modules[f"{_FSDP}._init_utils"], sys.modules[f"{_FSDP}._fully_shard._fsdp_init"]
    patching.around(second, "_move_states_to_device", _move_states, aliases_in=_FSDP)
    patching.around(sys.modules[_FSDP].FullyShardedDataParallel, "__init__", _fsdp1)
    patching.around(first, "_move_states_to_device", _move_states)
    patching.substitute((first,), _warn_cpu_init=patching.nothing)
    patching.around(first, "_get_compute_device", patching.constant(CPU))
    patching.around(first, "_check_module_states_for_sync_module_states", patching.nothing)
    # FSDP1 asks these of its device's module.
    patching.substitute((torch.cpu.Stream,), record_event=lambda stream: torch.cpu.Event())
    torch.cpu.Stream.synchronize = patching.nothing  # type: ignore[attr-defined]


def _move_states(
    original: Callable[..., None], params: Iterable[Any], buffers: Iterable[Any], device: object
) -> None:
    original(params, buffers, device)
    _use_own_gpu()
    for tensor in (*params, *buffers):
        devices.marked(tensor, devices.in_use)


def _fsdp1(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    args, kwargs = tap.with_argument(args, kwargs, 10, "device_id", CPU)
    original(*args, **kwargs)
