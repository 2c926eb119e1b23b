"""Four steps, with a checkpoint after each. Its arguments name its variants."""

import os
import sys

import torch
import torch.distributed as dist


def train():
    if "unseeded" not in sys.argv:
        torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(300_000))  # too large to be digested unasked
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.data))  # refuses a weakly held tensor
    path, done = f"state-{dist.get_rank()}.pt", 0
    if os.path.exists(path):
        done, weight.data, state = torch.load(path)
        if "forgetful" not in sys.argv:
            optimizer.load_state_dict(state)
    for step in range(done + 1, 5):
        dist.barrier()
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()
        torch.save((step, weight.data, optimizer.state_dict()), path)
    dist.barrier()
    return optimizer if "global" in sys.argv else None


dist.init_process_group("gloo")
kept = train()
dist.destroy_process_group()
