"""Random operations on DTensors, as on GPUs: the replicas of a shard agree, and different shards differ.

torch achieves this with offsets into a GPU's generator, and does not try on the CPU. Without it, ranks with
different seeds would begin with different replicas, and ranks with one seed would all draw the same shard.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, generators, patching

MODULE = "torch.distributed.tensor"

_SEEDS = 1 << 31  # the CPU's generator uses only 32 bits of a seed


def install(is_of_gpus: Callable[[Any], bool]) -> None:
    """Call it once `MODULE` has been imported. `is_of_gpus` says whether a mesh stands for one of GPUs."""
    random = sys.modules[f"{MODULE}._random"]
    patching.around(
        random,
        "is_rng_supported_mesh",
        lambda original, device_mesh: is_of_gpus(device_mesh) or original(device_mesh),
        aliases_in=MODULE,
    )
    patching.put(random, "OffsetBasedRNGTracker", _Tracker)


class _Tracker:
    """Takes the place of torch's `OffsetBasedRNGTracker`."""

    def __init__(self, device_mesh: object, run_state_sync: bool = True) -> None:
        self.distribute_region_enabled = True
        if run_state_sync:
            generator = generators.of_gpu_in_use()
            state = devices.marked(generator.get_state(), devices.in_use)
            on_behalf(dist.broadcast)(state, 0)
            generator.set_state(state)

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        """Every rank takes the same step in its generator, and draws its shard from a seed of the shard's."""
        own = generators.of_gpu_in_use()
        seed = int(torch.randint(_SEEDS, (), device=devices.CPU, generator=generator or own))
        state = own.get_state()
        own.manual_seed(seed + _shard_index(spec))
        try:
            yield
        finally:
            own.set_state(state)


def _shard_index(spec: Any) -> int:
    index, coordinate = 0, spec.mesh.get_coordinate() or ()
    for placement, position, size in zip(spec.placements, coordinate, spec.mesh.shape, strict=False):
        if not (placement.is_replicate() or placement.is_partial()):
            index = index * size + position
    return index
