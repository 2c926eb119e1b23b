"""A job that finishes its work and leaves its process group alive.

The group's threads run on while Python shuts down, and now and then one of them ends the process with
SIGABRT. The crash is rare, but its cause is there in every run. --fixed destroys the group first.
"""

import sys

import torch
import torch.distributed as dist


def main(fixed):
    dist.init_process_group("gloo")
    for _ in range(5):
        dist.all_reduce(torch.ones(1000))
    if fixed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
