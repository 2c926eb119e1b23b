"""Workers under torchrun.

Each runs in a session of its own, so they train on when their agent is killed, and nothing is left to stop
them. --fixed has each worker ask the kernel to kill it when its parent dies.
"""

import ctypes
import signal
import sys
import time

import torch
import torch.distributed as dist

PR_SET_PDEATHSIG = 1


def main(fixed):
    if fixed:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    dist.init_process_group("gloo")
    for _ in range(300):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
