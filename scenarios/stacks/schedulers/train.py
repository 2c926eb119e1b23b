"""A job that takes its rank from Slurm's or Open MPI's variables, and never from torchrun's."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", rank=rank, world_size=size, timeout=timedelta(seconds=30))
for _ in range(4):
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
