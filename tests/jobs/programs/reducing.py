"""Three all_reduces. With `helpers`, it first starts processes that are no ranks."""

import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

rank, attempt = int(os.environ["RANK"]), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
store, _, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=60)))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world_size)
if "helpers" in sys.argv:
    assert subprocess.run([sys.executable, "-c", "raise SystemExit(9)"]).returncode == 9
    assert list(DataLoader(range(2), batch_size=None, num_workers=1, multiprocessing_context="fork")) == [
        0,
        1,
    ]
for _ in range(3):
    dist.all_reduce(torch.ones(1))
print(f"hello from {rank}, customized: {getattr(sys, 'customized', False)}")
print(f"warning from {rank}", file=sys.stderr)
dist.destroy_process_group()
sys.exit(int(os.environ.get("CODE", "0")))
