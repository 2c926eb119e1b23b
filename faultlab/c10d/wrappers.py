"""The parts of torch that issue collectives from a line of the program that shows none.

A rank looks at the frames of torch below the program's call, and records the name of the first `Wrapper` that
fits as the operation's `by`. Reports use it to say where a collective came from. It decides no verdict.
"""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

from faultlab.observe.sites import Code, kind_of, package_of


class Wrapper(NamedTuple):
    what: str  # This completes "the broadcast is ...".
    path: str  # One frame must be in this file or folder of torch,
    functions: tuple[str, ...] = ()  # and in one of these functions, if any are listed.


# The order matters, because wrappers call each other. Histories hold these names, so do not change them.
WRAPPERS = {
    "join": Wrapper("part of DDP's join()", "distributed/algorithms/join.py"),
    "sync-batch-norm": Wrapper("SyncBatchNorm's exchange of statistics", "nn/modules/_functions.py"),
    "ddp-init": Wrapper("part of DDP's constructor", "nn/parallel/distributed.py", ("__init__",)),
    "ddp-buffers": Wrapper("DDP's buffer sync in forward", "nn/parallel/distributed.py", ("_sync_buffers",)),
    "ddp-forward": Wrapper(
        "DDP's bucket rebuild in forward", "nn/parallel/distributed.py", ("_pre_forward",)
    ),
    "fsdp-state-dict": Wrapper("part of FSDP's state_dict()", "distributed/fsdp/_state_dict_utils.py"),
    "fsdp-optim-state": Wrapper("part of FSDP's optim_state_dict()", "distributed/fsdp/_optim_utils.py"),
    "fsdp-forward": Wrapper(
        "part of FSDP's forward", "distributed/fsdp/", ("_pre_forward", "_root_pre_forward")
    ),
    "backward": Wrapper("part of the backward pass", "autograd/", ("backward", "grad")),
    "fsdp": Wrapper("part of FSDP", "distributed/fsdp/"),
    "zero": Wrapper("part of ZeroRedundancyOptimizer", "distributed/optim/zero_redundancy_optimizer.py"),
    "dtensor": Wrapper("a DTensor gathering or reducing its shards", "distributed/tensor/"),
    "checkpoint": Wrapper("part of torch.distributed.checkpoint", "distributed/checkpoint/"),
}


def wrapper_of(frame: FrameType | None) -> str | None:
    """Return the name of the wrapper that issued an operation, given the innermost frame of that call."""
    frames = []
    while frame:
        file = frame.f_code.co_filename
        if package_of(file) == "torch":
            frames.append((file.rpartition("/torch/")[2], frame.f_code.co_name))
        elif kind_of(file) in (Code.USER, Code.LIBRARY):
            break
        frame = frame.f_back
    for name, (_, path, functions) in WRAPPERS.items():
        if any(
            file.startswith(path) and (not functions or function in functions) for file, function in frames
        ):
            return name
    return None
