"""What `torch.cuda` and `torch.accelerator` say about the GPUs. The figures never change."""

from __future__ import annotations

import collections
import os
import uuid
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, patching
from faultlab.simulated_gpus.patching import answer, constant, nothing, substitute

_NAME = "NVIDIA A100 (simulated)"
_CAPABILITY = (8, 0)
# A CUDA build of torch reports its own versions, because packages such as torchvision compare theirs with
# them. These are for a build that has none.
_CUDA, _CUDNN, _NCCL = "12.8", 91002, (2, 27, 5)
_TOTAL_BYTES = 80 << 30
_USED_BYTES = 1 << 20  # not 0, which a program might divide by
_COUNTERS = ("num_alloc_retries", "num_ooms")
_AMOUNTS = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached", "device_memory_used"),
)
_READINGS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate", "get_sync_debug_mode")
_WITHOUT_EFFECT = (
    *("init", "empty_cache", "empty_host_cache", "ipc_collect", "_sleep", "set_sync_debug_mode"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("reset_max_memory_cached", "reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"),
    *("set_per_process_memory_fraction", "_record_memory_history", "_set_allocator_settings", "check_error"),
)
_MARKERS = ("range_push", "range_pop", "range_start", "range_end", "mark")


def install() -> None:
    _hide_real_gpus()
    _install_devices()
    _install_counts()
    _install_memory()
    _install_libraries()


def _hide_real_gpus() -> None:
    """From torch's native code too. The program reads `os.environ`, which stays as it is."""
    if torch.version.cuda:
        os.putenv("CUDA_VISIBLE_DEVICES", "")
    substitute((torch._C,), _get_accelerator=constant(devices.CPU))


def _install_devices() -> None:
    cuda, accelerator = torch.cuda, torch.accelerator
    for module in (cuda, accelerator):
        answer(module, "is_available", constant(True), constant(False))
        answer(module, "device_count", devices.count, constant(0))
    answer(accelerator, "current_accelerator", constant(torch.device("cuda")), nothing)
    answer(cuda, "is_initialized", lambda: devices.selected is not None or devices.in_use != devices.HOST)
    true_module = on_behalf(torch.get_device_module)
    answer(torch, "get_device_module", lambda device=None: true_module("cuda" if device is None else device))
    substitute(
        (cuda, accelerator),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), devices.select),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), devices.current),
    )
    substitute(
        (cuda,),
        _exchange_device=devices.exchange,
        _maybe_exchange_device=devices.exchange,
        get_device_name=constant(_NAME),
        get_device_capability=constant(_CAPABILITY),
        get_device_properties=_properties,
        get_arch_list=lambda: ["sm_{}{}".format(*_CAPABILITY)],
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), constant(True)),
        **dict.fromkeys(_READINGS, constant(0)),
    )
    substitute((cuda.device,), __init__=_name_device)
    substitute((cuda.device_of,), __init__=lambda context, obj: _name_device(context, devices.place_of(obj)))
    substitute(
        (accelerator.device_index,),
        __enter__=lambda context: setattr(context, "prev_idx", devices.exchange(context.idx)),
        __exit__=lambda context, *error: _leave_device(context),
    )


def _install_counts() -> None:
    """Where torch counts the devices of a node, the answer decides which ranks form a group."""
    answer(torch.cpu, "device_count", torch.cpu.device_count, devices.count)  # FSDP1 and DeviceMesh ask it
    patching.around(dist.distributed_c10d, "new_subgroups", _new_subgroups, aliases_in="torch.distributed")
    meshes = dist.device_mesh._MeshEnv
    patching.put(meshes, "num_devices_per_host", staticmethod(lambda device_type: devices.count()))
    # Libraries call these helpers, which would ask on torch's behalf.
    answer(torch._utils, "_get_available_device_type", constant("cuda"))
    answer(torch._utils, "_get_all_device_indices", lambda: list(range(devices.count())))
    for name in ("_get_current_device_index", "get_current_device_index"):
        answer(torch._utils, name, devices.current)


def _new_subgroups(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if tap.argument(args, kwargs, 0, "group_size") is None:
        args, kwargs = tap.with_argument(args, kwargs, 0, "group_size", devices.count())
    return original(*args, **kwargs)


def _name_device(context: Any, device: Any) -> None:
    is_none = device is None or (isinstance(device, int) and device < 0)
    context.idx, context.prev_idx = devices.HOST if is_none else devices.required_gpu(device), devices.HOST


def _leave_device(context: Any) -> None:
    devices.exchange(context.prev_idx)


class DeviceProperties(SimpleNamespace, patching.StandIn):
    stands_for = getattr(torch._C, "_CudaDeviceProperties", None)


def _properties(device: object = None) -> DeviceProperties:
    gpu = devices.required_gpu(device)
    return DeviceProperties(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_TOTAL_BYTES,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=163 << 10,
        shared_memory_per_multiprocessor=164 << 10,
        L2_cache_size=40 << 20,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=_NAME,
        uuid=uuid.UUID(int=gpu),
        pci_bus_id=gpu,
        pci_device_id=0,
        pci_domain_id=0,
    )


def _install_memory() -> None:
    substitute(
        (torch.cuda, torch.cuda.memory, torch.accelerator, torch.accelerator.memory),
        **dict.fromkeys(_AMOUNTS, constant(_USED_BYTES)),
        **dict.fromkeys(_WITHOUT_EFFECT, nothing),
        **dict.fromkeys(
            ("mem_get_info", "get_memory_info"), constant((_TOTAL_BYTES - _USED_BYTES, _TOTAL_BYTES))
        ),
        **dict.fromkeys(("memory_stats", "host_memory_stats"), _memory_stats),
        **dict.fromkeys(("memory_summary", "list_gpu_processes"), constant(_NAME)),
        memory_snapshot=lambda *args, **kwargs: [],
        _snapshot=lambda *args, **kwargs: {"segments": [], "device_traces": []},
        get_allocator_backend=constant("native"),
        get_per_process_memory_fraction=constant(1.0),
    )


def _memory_stats(*args: Any, **kwargs: Any) -> dict[str, int]:
    return collections.defaultdict(lambda: _USED_BYTES, dict.fromkeys(_COUNTERS, 0))


class _Version(ModuleType):
    @property
    def cuda(self) -> str | None:
        installed: str | None = vars(self)["cuda"]
        return installed or (_CUDA if patching.is_program() else None)

    @cuda.setter
    def cuda(self, version: str | None) -> None:
        vars(self)["cuda"] = version


class Runtime(patching.StandIn):
    """`torch.cuda.cudart()`, as far as programs use it to start a profiler or to pin memory."""

    cudaError = SimpleNamespace(success=0)
    cudaProfilerStart = cudaProfilerStop = cudaHostRegister = cudaHostUnregister = staticmethod(constant(0))


def _profile_cpu(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        kwargs |= {"use_device": None, "use_cpu": True}
    original(*args, **kwargs)


def _install_libraries() -> None:
    torch.version.__class__ = _Version
    cudnn = torch.backends.cudnn.m  # type: ignore[attr-defined]
    answer(torch.backends.cuda, "is_built", constant(True))
    answer(cudnn, "is_available", constant(True))
    if not torch._C._has_cudnn:
        answer(cudnn, "version", constant(_CUDNN))
    if not hasattr(torch._C, "_nccl_version"):
        substitute((torch.cuda.nccl,), version=constant(_NCCL))
    for module in (dist, dist.distributed_c10d):
        answer(module, "is_nccl_available", constant(True), constant(False))
    is_available = on_behalf(dist.is_backend_available)
    answer(dist, "is_backend_available", lambda backend: backend.lower() == "nccl" or is_available(backend))
    substitute((torch.cuda.nvtx,), **dict.fromkeys(_MARKERS, constant(0)))
    substitute((torch.cuda.profiler,), start=nothing, stop=nothing)
    substitute((torch.cuda,), cudart=Runtime)
    substitute((torch.autograd.profiler.emit_nvtx,), __enter__=lambda context: context, __exit__=nothing)
    patching.around(torch.autograd.profiler.profile, "__init__", _profile_cpu)
    substitute((torch._C,), _cuda_clearCublasWorkspaces=nothing)
