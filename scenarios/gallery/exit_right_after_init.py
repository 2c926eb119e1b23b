"""A job in which rank 0 has nothing to do after init.

init_process_group is no barrier: a rank that has dialled its peer goes on at once. Rank 0 then leaves and
takes the store with it, before that peer has read it. --fixed puts a barrier before the end.
"""

import sys

import torch.distributed as dist


def main(fixed):
    dist.init_process_group("gloo")
    if fixed:
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
