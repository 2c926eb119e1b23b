"""`gpus: simulated`: a program that is written for CUDA and NCCL runs on the CPU, over gloo.

The program and its libraries are told that there are GPUs. torch itself is told that there are none, so it
takes its CPU paths. Whatever names a GPU is rewritten on its way into torch.
"""

from __future__ import annotations

from faultlab.simulated_gpus import cuda_api, generators, kernels, tensors, training, unsupported
from faultlab.simulated_gpus.nccl import failures, futures, groups, operations
from faultlab.simulated_gpus.patching import AfterImport


def install(after_import: AfterImport) -> None:
    """Before the taps, which then see the program's calls as it made them. It imports no more of torch."""
    for module in (cuda_api, tensors, generators, kernels):
        module.install()
    groups.install()
    failures.install()
    futures.install()
    operations.install()
    training.install(after_import)
    unsupported.install(after_import)
