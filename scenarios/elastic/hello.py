"""Joins the job, and says which place the agents gave it."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=float(os.environ.get("TIMEOUT_S", "30"))))
for _ in range(3):
    dist.all_reduce(torch.ones(1))
print(f"worker {os.environ['LOCAL_RANK']} of agent {os.environ['GROUP_RANK']}, among {dist.get_world_size()}")
dist.destroy_process_group()
