"""DDP training in which rank 1 has more batches than rank 0.

Every backward pass is a collective, and rank 0 is no longer there for the last two.
--fixed trains inside `model.join()`, where a rank that has run out keeps answering its peers.
"""

import contextlib
import sys

import torch
import torch.distributed as dist


def train(fixed):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    batches = torch.ones(3 + 2 * dist.get_rank(), 2, 4)
    with model.join() if fixed else contextlib.nullcontext():
        for batch in batches:
            model(batch).sum().backward()


def main(fixed):
    dist.init_process_group("gloo")
    train(fixed)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
