"""Streams and events. The CPU computes in order, so only NCCL's operations can still be running."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from faultlab.simulated_gpus import devices, patching, unsupported
from faultlab.simulated_gpus.nccl import failures

_numbers = itertools.count(1)
_defaults: dict[int, Stream] = {}
_current: dict[int, Stream] = {}


def install() -> None:
    patching.around_constructor(torch.Stream, _generic(Stream))
    patching.around_constructor(torch.Event, _generic(Event))
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    vars(torch.cuda).update(StreamContext=StreamContext)
    patching.substitute(
        (torch.cuda, torch.accelerator),
        current_stream=_current_stream,
        default_stream=_default_stream,
        set_stream=_set_stream,
        stream=StreamContext,
        synchronize=lambda device=None: failures.synchronize(),
        is_current_stream_capturing=patching.constant(False),
    )


def _generic(simulated: type) -> Callable[..., Any]:
    """`torch.Stream()` and `torch.Event()` belong to the accelerator."""

    def new(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, simulated):
            return original(cls, device="cpu")
        device = args[0] if args else kwargs.get("device")
        is_of_gpu = devices.gpu_named(device) is not None or (device is None and patching.is_program())
        if cls is not simulated.__base__ or not is_of_gpu:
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
        self.gpu, self.priority, self.cuda_stream = devices.required_gpu(device), priority, next(_numbers)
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
    if (gpu := devices.required_gpu(device)) not in _defaults:
        _defaults[gpu] = Stream(gpu)
    return _defaults[gpu]


def _current_stream(device: object = None) -> Stream:
    return _current.get(devices.required_gpu(device)) or _default_stream(device)


def _set_stream(stream: object) -> None:
    if isinstance(stream, Stream):
        _current[stream.gpu] = stream
