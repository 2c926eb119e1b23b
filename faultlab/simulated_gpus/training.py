"""Adapts the parts of torch that take or demand a GPU: DDP, FSDP, meshes, optimizers and the compiler."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from faultlab.observe import tap
from faultlab.simulated_gpus import devices, generators, patching, unsupported
from faultlab.simulated_gpus.devices import CPU

_FSDP = "torch.distributed.fsdp"
_PIPELINES = "torch.distributed.pipelining.stage"
_STAGING = "torch.distributed.checkpoint.staging"
_DYNAMO = "torch._dynamo"

_has_gpu_mesh = False


def install(after_import: patching.AfterImport) -> None:
    patching.around(torch.nn.parallel.DistributedDataParallel, "__init__", _ddp)
    patching.around(torch.nn.parallel.DistributedDataParallel, "_check_comm_hook", _check_comm_hook)
    patching.around(torch.nn.parallel.distributed, "_to_kwargs", _move_inputs)
    patching.around(DeviceMesh, "__init__", _mesh)
    DeviceMesh.device_type = property(_device_type, _set_device_type)  # type: ignore[method-assign,assignment]
    optimizers = sys.modules["torch.optim.optimizer"]
    patching.around(optimizers, "_get_capturable_supported_devices", _and_cpu, aliases_in="torch.optim")
    after_import(_DYNAMO, _run_compiled_code_eagerly)
    after_import(_FSDP, _install_fsdp)
    after_import(_PIPELINES, _install_pipelines)
    after_import(generators.DTENSOR, lambda: generators.install_for_dtensors(_is_gpu_mesh))
    after_import(_STAGING, lambda: patching.around(sys.modules[_STAGING].DefaultStager, "__init__", _stager))


def _run_compiled_code_eagerly() -> None:
    """For a GPU the compiler would generate Triton. Modules are still wrapped, so keys have `_orig_mod.`."""
    sys.modules[_DYNAMO].set_stance("force_eager")


def _and_cpu(original: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> list[str]:
    return [*original(*args, **kwargs), "cpu"]


def _ddp(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("mixed_precision") is not None:  # This needs a real GPU's streams and events.
        unsupported.refuse("DistributedDataParallel's `mixed_precision`")
    gpus = tap.argument(args, kwargs, 2, "device_ids")
    for position, name in ((2, "device_ids"), (3, "output_device")):
        if tap.argument(args, kwargs, position, name) is not None:
            args, kwargs = tap.with_argument(args, kwargs, position, name, None)
    original(*args, **kwargs)
    if gpus and (gpu := devices.gpu_named(gpus[0])) is not None:
        vars(args[0]).update(device_ids=[gpu], output_device=gpu, device=devices.device_of(gpu))


def _move_inputs(original: Callable[..., Any], args: Any, kwargs: Any, device: Any, side_stream: bool) -> Any:
    return original(args, kwargs, devices.device_of(device.index), False)


def _check_comm_hook(original: Callable[..., None], ddp: object, hook: object) -> None:
    try:
        original(ddp, hook)
    except TypeError as error:
        if not str(error).startswith("BF16"):  # torch's last check only asks for a version of NCCL.
            raise


def _mesh(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if tap.argument(args, kwargs, 1, "device_type") == "cuda":
        args, kwargs = tap.with_argument(args, kwargs, 1, "device_type", "cpu")
        _note_gpu_mesh()
    original(*args, **kwargs)


def _note_gpu_mesh() -> None:
    global _has_gpu_mesh
    _has_gpu_mesh = True
    _use_own_gpu()


def _is_gpu_mesh(mesh: DeviceMesh) -> bool:
    return _has_gpu_mesh and mesh._device_type == "cpu"


def _device_type(mesh: DeviceMesh) -> str:
    return "cuda" if _is_gpu_mesh(mesh) and patching.is_program() else mesh._device_type


def _set_device_type(mesh: DeviceMesh, device_type: str) -> None:
    """Set `device_type`, which is a plain attribute in torch 2.9."""
    mesh._device_type = device_type


def _use_own_gpu() -> None:
    """Select the rank's GPU as a real mesh does, unless the program already uses a GPU."""
    if devices.in_use == devices.HOST:
        if devices.selected is None and os.environ.get("LOCAL_RANK", "").isdigit():
            devices.select(int(os.environ["LOCAL_RANK"]))
        devices.use(devices.current())


def _install_fsdp() -> None:
    fsdp1, fsdp2 = sys.modules[f"{_FSDP}._init_utils"], sys.modules[f"{_FSDP}._fully_shard._fsdp_init"]
    patching.around(fsdp2, "_move_states_to_device", _move_states, aliases_in=_FSDP)
    patching.around(fsdp2, "init_device_mesh", _default_mesh)
    patching.around(sys.modules[_FSDP].FullyShardedDataParallel, "__init__", _fsdp1)
    patching.around(fsdp1, "_move_states_to_device", _move_states)
    patching.substitute((fsdp1,), _warn_cpu_init=patching.nothing)
    patching.around(fsdp1, "_get_compute_device", patching.constant(CPU))
    patching.around(fsdp1, "_check_module_states_for_sync_module_states", patching.nothing)
    # FSDP1 expects these methods on the streams of its device.
    patching.substitute((torch.cpu.Stream,), record_event=lambda stream: torch.cpu.Event())
    torch.cpu.Stream.synchronize = patching.nothing  # type: ignore[attr-defined]


def _default_mesh(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Treat FSDP2's default mesh as one of GPUs. It is made for the accelerator, which is the CPU here."""
    _note_gpu_mesh()
    return original(*args, **kwargs)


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


def _install_pipelines() -> None:
    """In torch 2.9, stages first send an int64 to a float32 tensor, which NCCL accepts and gloo does not."""

    def as_float32(original: Callable[[object], list[Any]], stage: object) -> list[Any]:
        operations = original(stage)
        for operation in operations:
            operation.tensor = operation.tensor.float()
        return operations

    if torch.__version__ < "2.10":
        patching.around(sys.modules[_PIPELINES]._PipelineStageBase, "_get_init_p2p_neighbors_ops", as_float32)


def _stager(original: Callable[..., None], stager: object, config: Any = None) -> None:
    config = config or sys.modules[_STAGING].StagingOptions()
    original(stager, dataclasses.replace(config, use_pinned_memory=False, use_non_blocking_copy=False))
