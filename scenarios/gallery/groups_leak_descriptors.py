"""A new group for every epoch.

torch keeps each group in a registry, so dropping the variable frees nothing, and the sockets add up until the
process runs out of descriptors. --fixed destroys each group after its epoch.
"""

import os
import sys

import torch.distributed as dist


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def epoch(fixed):
    group = dist.new_group()
    dist.barrier(group)
    if fixed:
        dist.destroy_process_group(group)


def main(fixed):
    dist.init_process_group("gloo")
    before = open_descriptors()
    for _ in range(10):
        epoch(fixed)
    print("descriptors gained:", open_descriptors() - before)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
