"""Two ranks exchange results in a subgroup. `new_group` does not inherit the default group's timeout."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=2)

dist.init_process_group("gloo")
stage = dist.new_group([0, 1], timeout=TIMEOUT if "--fixed" in sys.argv else None)
for _ in range(3):
    dist.all_reduce(torch.ones(4), group=stage)
dist.destroy_process_group()
