"""Only rank 0 calls a save function that ends in a barrier.

Its barrier meets the next all_reduce of the other ranks, and neither completes.
--fixed calls the function on every rank.
"""

import sys

import torch
import torch.distributed as dist


def save(state):
    if dist.get_rank() == 0:
        torch.save(state, "best.pt")
    dist.barrier()


def main(fixed):
    dist.init_process_group("gloo")
    state = torch.ones(4)
    for step in range(3):
        dist.all_reduce(state)
        if step == 1 and (fixed or dist.get_rank() == 0):
            save(state)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
