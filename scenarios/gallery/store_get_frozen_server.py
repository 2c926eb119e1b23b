"""A rank reads a key from the store, and counts on the store's timeout.

When that runs out, the client asks the server to cancel the wait, and waits for the answer without a limit.
A frozen server never gives one. --fixed bounds the read from another thread.
"""

import os
import sys
import threading
from datetime import timedelta

import torch.distributed as dist

TIMEOUT_S = 2


def main(fixed):
    store, rank, world_size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    dist.barrier()
    store.set_timeout(timedelta(seconds=TIMEOUT_S))
    if rank == 0:
        store.set("learning_rate", "0.1")
    else:
        deadline = threading.Timer(TIMEOUT_S + 0.5, os._exit, [70])
        if fixed:
            deadline.start()
        store.get("learning_rate")
        deadline.cancel()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
