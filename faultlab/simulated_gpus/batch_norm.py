"""CPU kernels for the five operators of SyncBatchNorm. torch's own code then makes its collectives."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from faultlab.observe import tap
from faultlab.simulated_gpus import patching

_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library


def install() -> None:
    _libraries.append(torch.library.Library("aten", "IMPL"))
    kernels: dict[str, Callable[..., object]] = {
        "batch_norm_stats": _stats,
        "batch_norm_gather_stats_with_counts": _gathered_stats,
        "batch_norm_elemt": _normalized,
        "batch_norm_backward_reduce": _gradient_sums,
        "batch_norm_backward_elemt": _input_gradient,
    }
    for name, kernel in kernels.items():
        _libraries[-1].impl(name, tap.guarded(kernel), "CPU")
    # It refuses a model on the CPU, and otherwise only writes to a log.
    ddp = torch.nn.parallel.DistributedDataParallel
    patching.substitute((ddp,), _passing_sync_batchnorm_handle=patching.nothing)


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _by_channel(values: Tensor, batch: Tensor) -> Tensor:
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
    plain = _precise(gradient).sum(_other_dims(batch))
    centred = (gradient * (batch - _by_channel(mean, batch))).sum(_other_dims(batch))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def _input_gradient(
    gradient: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    along = (batch - _by_channel(mean, batch)) * _by_channel(invstd.square() * centred / total, batch)
    result = (gradient - _by_channel(plain / total, batch) - along) * _by_channel(scale, batch)
    return result.to(batch.dtype)
