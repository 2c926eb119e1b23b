"""A few steps that sum gradients. A rank that loses the others closes the group and says so."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
gradients = torch.empty(250_000)
total = 0.0
try:
    for step in range(4):
        dist.all_reduce(gradients.fill_(step + dist.get_rank()))
        total += gradients.sum().item()
except RuntimeError as error:
    sys.exit(f"lost the others in step {step}: {error}")
finally:
    dist.destroy_process_group()
print("total", total)
