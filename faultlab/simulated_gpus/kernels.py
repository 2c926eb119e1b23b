"""Provides on the CPU what only CUDA's kernels do: mixed precision, and the operators of SyncBatchNorm.

Autocast and gradient scaling for CUDA are redirected to those for the CPU. SyncBatchNorm gets CPU kernels for
its five operators, and torch's own code then makes its collectives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faultlab.observe import tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, patching

# Autocast computes these in float32 on a GPU, but not on the CPU. Programs rely on the type of the result.
_IN_FLOAT32 = (
    *("softmax.int", "log_softmax.int", "layer_norm", "group_norm", "softplus", "cosine_similarity"),
    *("sum", "sum.dim_IntList", "cumsum", "cumprod", "logsumexp", "linalg_vector_norm", "norm.Scalar"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "rsqrt", "reciprocal"),
    *("exp", "expm1", "log", "log1p", "log2", "log10"),
)
_HALVES = (torch.float16, torch.bfloat16)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

_library = torch.library.Library("aten", "IMPL")  # A kernel lasts only as long as its library.


def install() -> None:
    patching.around(torch.amp.autocast, "__init__", _autocast)
    patching.around(torch.amp.GradScaler, "__init__", _scaler)
    torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default
    patching.around(torch, "get_autocast_dtype", _for_cpu)
    patching.around(torch, "set_autocast_dtype", _for_cpu)
    patching.around(torch, "is_autocast_enabled", lambda ask, device_type="cuda": _for_cpu(ask, device_type))
    patching.around(torch, "set_autocast_enabled", _set_autocast_enabled)
    patching.substitute((torch,), get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cpu"))
    patching.around(
        torch.amp.autocast_mode, "_cast", lambda cast, value, kind, dtype: cast(value, _as_cpu(kind), dtype)
    )
    patching.around(torch._VF, "lstm", _lstm)
    for name in _IN_FLOAT32:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCPU"):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernel = tap.guarded(functools.partial(_in_float32, on_behalf(operator)))
            _library.impl(name, kernel, "AutocastCPU")
    # The CPU has none of the fused kernels that a program may restrict attention to.
    patching.around(torch._C, "_set_sdp_use_math", lambda original, enabled: original(True))
    _install_batch_norm()


def _in_float32(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        widened = (arg.float() if getattr(arg, "dtype", None) in _HALVES else arg for arg in args)
        return operator(*widened, **kwargs)


def _lstm(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run an LSTM without oneDNN under autocast, because oneDNN has half precision only on some CPUs."""
    is_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(is_enabled and not torch.is_autocast_enabled("cpu"))
    try:
        return original(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(is_enabled)


def _as_cpu(device: object) -> object:
    return device if devices.gpu_named(device) is None else "cpu"


def _for_cpu(original: Callable[..., Any], device_type: str, *args: Any) -> Any:
    return original(_as_cpu(device_type), *args)


def _set_autocast_enabled(original: Callable[..., None], *args: Any) -> None:
    device_type, enabled = ("cuda", *args) if len(args) == 1 else args
    original(_as_cpu(device_type), enabled)


def _autocast(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    device_type, dtype = tap.argument(args, kwargs, 1, "device_type"), tap.argument(args, kwargs, 2, "dtype")
    if isinstance(device_type, str) and devices.gpu_named(device_type) is not None:
        args, kwargs = tap.with_argument(args, kwargs, 1, "device_type", "cpu")
        if dtype == torch.float32:  # CUDA accepts this dtype, but the CPU would warn.
            args, kwargs = tap.with_argument(args, kwargs, 3, "enabled", False)
    elif device_type == "cpu" and dtype is None and not torch.is_autocast_enabled("cpu"):
        args, kwargs = tap.with_argument(args, kwargs, 2, "dtype", torch.bfloat16)
    original(*args, **kwargs)


def _scaler(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    device = tap.argument(args, kwargs, 1, "device")
    args, kwargs = tap.with_argument(args, kwargs, 1, "device", _as_cpu("cuda" if device is None else device))
    original(*args, **kwargs)


def _install_batch_norm() -> None:
    kernels: dict[str, Callable[..., object]] = {
        "batch_norm_stats": _stats,
        "batch_norm_gather_stats_with_counts": _gathered_stats,
        "batch_norm_elemt": _normalized,
        "batch_norm_backward_reduce": _gradient_sums,
        "batch_norm_backward_elemt": _input_gradient,
    }
    for name, kernel in kernels.items():
        _library.impl(name, tap.guarded(kernel), "CPU")
    # This method refuses a model on the CPU, and otherwise only writes to a log.
    ddp = torch.nn.parallel.DistributedDataParallel
    patching.substitute((ddp,), _passing_sync_batchnorm_handle=patching.nothing)


def _precise(tensor: Tensor) -> Tensor:
    """Return the tensor in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _by_channel(values: Tensor, batch: Tensor) -> Tensor:
    """Reshape one value for each channel so that it broadcasts over the batch."""
    return values.reshape(-1, *[1] * (batch.dim() - 2))


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_precise(batch), _other_dims(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _gathered_stats(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _precise(counts).sum()
    shares = _precise(counts).unsqueeze(1) / total
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalized(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (batch - _by_channel(mean, batch)) * _by_channel(scale, batch)
    return (result if bias is None else result + _by_channel(bias, batch)).to(batch.dtype)


def _gradient_sums(
    gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sum_dy = _precise(gradient).sum(_other_dims(batch))
    sum_dy_xmu = (gradient * (batch - _by_channel(mean, batch))).sum(_other_dims(batch))
    dtype = mean.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def _input_gradient(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    projection = (batch - _by_channel(mean, batch)) * _by_channel(invstd.square() * sum_dy_xmu / total, batch)
    result = (gradient - _by_channel(sum_dy / total, batch) - projection) * _by_channel(scale, batch)
    return result.to(batch.dtype)
