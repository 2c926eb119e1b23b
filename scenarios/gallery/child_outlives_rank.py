"""Each rank starts a helper process, as a data loader does.

`daemon=True` ends a child only when its parent shuts down in order, which SIGTERM does not let it do.
--fixed has the helper ask the kernel to kill it when its parent dies.
"""

import ctypes
import multiprocessing
import signal
import sys
import time

import torch
import torch.distributed as dist

PR_SET_PDEATHSIG = 1


def prefetch(started, fixed):
    if fixed:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    started.set()
    time.sleep(60)


def main(fixed):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    context.Process(target=prefetch, args=(started, fixed), daemon=True).start()
    started.wait()
    dist.init_process_group("gloo")
    for _ in range(5):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
