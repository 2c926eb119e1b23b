"""`gpus: simulated`: runs a program that is written for CUDA and NCCL on the CPU, over gloo.

The program and its libraries are told that there are GPUs. torch itself is told that there are none, so it
takes its CPU paths (`patching` tells the two kinds of caller apart). Any argument that names a GPU is
rewritten on its way into torch, and the resulting tensor is marked with that GPU (`devices`, `tensors`).
Each NCCL group is a gloo group whose errors are held back (`nccl`). A call that cannot be simulated makes
the run a `skip` (`unsupported`).
"""

from __future__ import annotations

from faultlab.simulated_gpus import cuda_api, generators, kernels, tensors, training, unsupported
from faultlab.simulated_gpus.nccl import failures, futures, groups, operations
from faultlab.simulated_gpus.patching import AfterImport


def install(after_import: AfterImport) -> None:
    """Install the simulation, without importing any further part of torch.

    Call this before the taps are installed, so that they see the program's calls as it made them.
    """
    for module in (cuda_api, tensors, generators, kernels, groups, failures, futures, operations):
        module.install()
    training.install(after_import)
    unsupported.install(after_import)
