"""A watchdog thread aborts the group when a step takes too long.

On gloo, the group's own abort() returns and wakes nobody, so the rank stays in its collective.
--fixed calls faultlab.recovery.abort instead.
"""

import sys
import threading

import torch
import torch.distributed as dist

from faultlab import recovery


def give_up(fixed):
    if fixed:
        recovery.abort()
    else:
        dist.group.WORLD.abort()


def main(fixed):
    dist.init_process_group("gloo")
    watchdog = threading.Timer(1, give_up, [fixed])
    if dist.get_rank() == 0:
        watchdog.start()
    dist.all_reduce(torch.ones(1))
    watchdog.cancel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
