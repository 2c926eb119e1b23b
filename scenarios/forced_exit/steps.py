"""A few steps with nothing wrong in them."""

import torch
import torch.distributed as dist


def train():
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
