"""Simulates `torch.cuda` and `torch.accelerator`: devices, memory, libraries, streams and events.

The figures that they report never change. Streams and events have no effect, because the CPU computes in
order. Only NCCL's operations can still be running, so `synchronize` waits for those.
"""

from __future__ import annotations

import collections
import itertools
import os
import time
import uuid
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, patching, unsupported
from faultlab.simulated_gpus.nccl import failures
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
    _install_streams()


def _hide_real_gpus() -> None:
    """Hide real GPUs from torch's native code. `os.environ`, which the program reads, stays as it is."""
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
    """Let torch count the simulated GPUs of a node where the count decides which ranks form a group."""
    answer(torch.cpu, "device_count", torch.cpu.device_count, devices.count)  # for FSDP1 and DeviceMesh
    patching.around(dist.distributed_c10d, "new_subgroups", _new_subgroups, aliases_in="torch.distributed")
    meshes = dist.device_mesh._MeshEnv
    patching.put(meshes, "num_devices_per_host", staticmethod(lambda device_type: devices.count()))
    # Libraries call these helpers of torch, which would otherwise get the answer that is meant for torch.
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
    """The class of `torch.version`, whose `cuda` depends on who asks."""

    @property
    def cuda(self) -> str | None:
        installed: str | None = vars(self)["cuda"]
        return installed or (_CUDA if patching.is_program() else None)

    @cuda.setter
    def cuda(self, version: str | None) -> None:
        vars(self)["cuda"] = version


class Runtime(patching.StandIn):
    """Replaces `torch.cuda.cudart()`, as far as programs use it to start a profiler or to pin memory."""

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


# Streams and events

_stream_ids = itertools.count(1)
_default_streams: dict[int, Stream] = {}  # by GPU
_current_streams: dict[int, Stream] = {}


def _install_streams() -> None:
    patching.around_constructor(torch.Stream, _constructor_of(Stream))
    patching.around_constructor(torch.Event, _constructor_of(Event))
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    vars(torch.cuda).update(StreamContext=StreamContext)
    substitute(
        (torch.cuda, torch.accelerator),
        current_stream=_current_stream,
        default_stream=_default_stream,
        set_stream=_set_stream,
        stream=StreamContext,
        synchronize=lambda device=None: failures.synchronize(),
        is_current_stream_capturing=constant(False),
    )


def _constructor_of(simulated: type) -> Callable[..., Any]:
    """Return a constructor for `torch.Stream` or `torch.Event` that makes a `simulated` one for a GPU."""

    def new(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, simulated):
            return original(cls, device="cpu")
        device = args[0] if args else kwargs.get("device")
        is_for_gpu = devices.gpu_named(device) is not None or (device is None and patching.is_program())
        if cls is not simulated.__base__ or not is_for_gpu:
            return original(cls, *args, **kwargs)
        made = original(simulated, device="cpu")
        made.__init__()
        return made

    return new


class Event(torch.Event, patching.StandIn):
    stands_for = torch.cuda.Event

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_s: float | None = None

    def record(self, stream: object = None) -> None:
        self._recorded_s = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def ipc_handle(self) -> NoReturn:
        unsupported.refuse("torch.cuda.Event.ipc_handle")

    def elapsed_time(self, end_event: Any) -> float:
        if self._recorded_s is None or end_event._recorded_s is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(end_event._recorded_s - self._recorded_s) * 1000


class Stream(torch.Stream, patching.StandIn):
    stands_for = torch.cuda.Stream

    def __init__(self, device: object = None, priority: int = 0, **kwargs: Any) -> None:
        self.gpu, self.priority, self.cuda_stream = devices.required_gpu(device), priority, next(_stream_ids)
        self._contexts: list[StreamContext] = []

    device = property(lambda self: devices.device_of(self.gpu))
    device_index = property(lambda self: self.gpu)
    stream_id = property(lambda self: self.cuda_stream)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return self.cuda_stream

    def __enter__(self) -> Stream:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._contexts.pop().__exit__()

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class StreamContext:
    def __init__(self, stream: object) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._outer = _current_stream(self.stream.gpu) if isinstance(self.stream, Stream) else None
        _set_stream(self.stream)

    def __exit__(self, *error: object) -> None:
        _set_stream(self._outer)


def _default_stream(device: object = None) -> Stream:
    gpu = devices.required_gpu(device)
    if gpu not in _default_streams:
        _default_streams[gpu] = Stream(gpu)
    return _default_streams[gpu]


def _current_stream(device: object = None) -> Stream:
    return _current_streams.get(devices.required_gpu(device)) or _default_stream(device)


def _set_stream(stream: object) -> None:
    if isinstance(stream, Stream):
        _current_streams[stream.gpu] = stream
