"""Autocast and gradient scaling: CUDA's are the CPU's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from faultlab.c10d.gpus import devices, patching
from faultlab.observe import tap


def install() -> None:
    patching.around(torch.amp.autocast, "__init__", _autocast)
    patching.around(torch.amp.GradScaler, "__init__", _scaler)
    torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default
    patching.around(torch, "get_autocast_dtype", _of_cpu)
    patching.around(torch, "set_autocast_dtype", _of_cpu)
    patching.around(torch, "is_autocast_enabled", lambda ask, device_type="cuda": _of_cpu(ask, device_type))
    patching.around(torch, "set_autocast_enabled", lambda ask, *args: _of_cpu(ask, *("cuda", *args)[-2:]))
    patching.substitute((torch,), get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"))
    # The CPU has none of the fused kernels that a program may restrict attention to.
    patching.around(torch._C, "_set_sdp_use_math", lambda original, enabled: original(True))


def _as_cpu(device: object) -> object:
    return device if devices.gpu_named(device) is None else "cpu"


def _of_cpu(original: Callable[..., Any], device_type: str, *args: Any) -> Any:
    return original(_as_cpu(device_type), *args)


def _autocast(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    device_type, dtype = tap.argument(args, kwargs, 1, "device_type"), tap.argument(args, kwargs, 2, "dtype")
    if isinstance(device_type, str) and devices.gpu_named(device_type) is not None:
        args, kwargs = tap.with_argument(args, kwargs, 1, "device_type", "cpu")
        if dtype == torch.float32:  # CUDA accepts it, and the CPU would warn
            args, kwargs = tap.with_argument(args, kwargs, 3, "enabled", False)
    elif device_type == "cpu" and dtype is None and not torch.is_autocast_enabled("cpu"):
        args, kwargs = tap.with_argument(args, kwargs, 2, "dtype", torch.bfloat16)
    original(*args, **kwargs)


def _scaler(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    device = tap.argument(args, kwargs, 1, "device")
    args, kwargs = tap.with_argument(args, kwargs, 1, "device", _as_cpu("cuda" if device is None else device))
    original(*args, **kwargs)
