"""Microseconds of this thread's CPU for one all_reduce. With one rank, no network blurs it."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tensor, batches = torch.ones(16), []
for _ in range(20):
    started = time.thread_time()
    for _ in range(1000):
        dist.all_reduce(tensor)
    batches.append((time.thread_time() - started) * 1000)
dist.destroy_process_group()
print(sorted(batches)[len(batches) // 2])
