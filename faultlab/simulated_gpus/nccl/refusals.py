"""Refuses the arguments that NCCL refuses, and that gloo would accept.

A tensor's place and strides are judged only if the program itself passes it. torch's own code takes its CPU
paths here, so its tensors may differ from those that it would pass on a GPU.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from faultlab.simulated_gpus import devices
from faultlab.simulated_gpus.nccl.communicators import Communicator

# By operator, the positions of the tensors that NCCL works on directly. It copies the others.
_USED_DIRECTLY = {
    "allreduce_": (0,),
    "broadcast_": (0,),
    "reduce_": (0,),
    "allgather_": (1,),
    "alltoall_base_": (0, 1),
}
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_BITWISE = {dist.ReduceOp.RedOpType.__members__[name].value: name for name in ("BAND", "BOR", "BXOR")}
_PUBLIC_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")


def first_tensor(tensors: Any) -> Any:
    while isinstance(tensors, list):
        tensors = tensors[0] if tensors else None
    return tensors


def check(communicator: Communicator, name: str, args: tuple[Any, ...], reduction: object) -> None:
    """Raise the error with which NCCL would refuse this call of the operator `name`, if there is one."""
    if name == "barrier":
        return
    tensor = first_tensor(args[0])
    if devices.is_surely_on_host(tensor) and _is_from_program():
        raise RuntimeError("No backend type associated with device type cpu")
    if communicator.gpu is not None and (gpu := devices.sure_gpu_of(tensor)) not in (None, communicator.gpu):
        raise dist.DistBackendError(
            f"Tensor found on device cuda:{gpu} but backend constrained to cuda:{communicator.gpu}"
        )
    for position in _USED_DIRECTLY.get(name, ()):
        used = first_tensor(args[position])
        is_dense = used is None or used.is_sparse or used.is_contiguous()
        if (
            not (is_dense or any(used.is_contiguous(memory_format=f) for f in _FORMATS))
            and _is_from_program()
        ):
            raise ValueError("Tensors must be contiguous")
    if reduction is not None and hash(reduction) in _BITWISE:
        raise ValueError(f"Cannot use ReduceOp.{_BITWISE[hash(reduction)]} with NCCL")


def _is_from_program() -> bool:
    """Return whether the program or a library has called the collective, with tensors of its own."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module in _PUBLIC_MODULES and "object" in frame.f_code.co_name:
            return False  # torch has pickled an object into these tensors.
        if not (module in _PUBLIC_MODULES or module.startswith("faultlab.")):
            return not module.startswith("torch.")
        frame = frame.f_back
    return False
