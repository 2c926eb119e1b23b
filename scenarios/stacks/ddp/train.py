"""DDP with a checkpoint after every step. Started again, it resumes from there."""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = "checkpoint.pt"


def save(state, in_place):
    if in_place:
        torch.save(state, CHECKPOINT)
    else:
        torch.save(state, CHECKPOINT + ".tmp")
        os.replace(CHECKPOINT + ".tmp", CHECKPOINT)


def train(args):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(32, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    done = 0
    if os.path.exists(CHECKPOINT):
        state = torch.load(CHECKPOINT)
        model.load_state_dict(state["model"])
        if not args.forget_optimizer:
            optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        print(f"resumed after step {done}")

    for step in range(done + 1, args.steps + 1):
        data = torch.Generator().manual_seed(step * 1000 + dist.get_rank())
        optimizer.zero_grad()
        model(torch.randn(16, 32, generator=data)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(state, args.in_place)
        dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--timeout", type=float, default=30, help="of collectives, in seconds")
    parser.add_argument("--forget-optimizer", action="store_true", help="a bug: resume without the momentum")
    parser.add_argument("--in-place", action="store_true", help="a bug: overwrite the only checkpoint")
    args = parser.parse_args()
    dist.init_process_group("gloo", timeout=timedelta(seconds=args.timeout))
    train(args)
    dist.destroy_process_group()
