"""monitored_barrier is used to find the rank that is stuck.

Only rank 0's error names that rank. The others blame rank 0, and theirs may be the error that the launcher
shows. --fixed has each rank sign in at a store that outlives rank 0, so that all can tell who is missing.
"""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def validate():
    return torch.ones(8).mean()


def main(fixed):
    store, rank, world_size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    dist.barrier()
    validate()
    if fixed:
        store.set(f"arrived/{rank}", "")
    try:
        dist.monitored_barrier(timeout=timedelta(seconds=3), wait_all_ranks=True)
    except RuntimeError as error:
        if not fixed:
            raise
        missing = [str(peer) for peer in range(world_size) if not store.check([f"arrived/{peer}"])]
        raise RuntimeError(f"Ranks {', '.join(missing)} failed to arrive") from error
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
