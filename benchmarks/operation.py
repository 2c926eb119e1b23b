"""Microseconds for one all_reduce, in the best batch. With one rank, no network blurs it."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tensor, batches = torch.ones(16), []
for _ in range(40):
    started = time.perf_counter()
    for _ in range(250):
        dist.all_reduce(tensor)
    batches.append((time.perf_counter() - started) / 250 * 1e6)
dist.destroy_process_group()
print(min(batches))
