"""Starts its own ranks. `spawning.py METHOD PORT [buggy]`"""

import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def step():
    dist.all_reduce(torch.ones(1))


def work(rank, port, buggy):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    try:
        for _ in range(3):
            step()
    except RuntimeError:
        if buggy:
            raise NameError("name 'logger' is not defined") from None
        raise
    print(f"hello from {rank}")
    dist.barrier()


if __name__ == "__main__":
    mp.start_processes(work, (sys.argv[2], "buggy" in sys.argv), nprocs=2, start_method=sys.argv[1])
