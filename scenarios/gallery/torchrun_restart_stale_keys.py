"""A job that torchrun restarts after a worker has died.

The agent's store outlives the workers, so a new worker can read the address that a dead one left there.
--fixed puts each attempt's keys under a prefix. The restart count will do for that on one node only.
"""

import os
import sys

import torch
import torch.distributed as dist


def main(fixed):
    if fixed:
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    else:
        dist.init_process_group("gloo")
    for _ in range(5):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
