"""Two overlapping subgroups, each created only by its members.

torch names groups by counting calls of new_group, so the ranks disagree on which group is which.
--fixed has every rank create every group.
"""

import sys

import torch
import torch.distributed as dist


def main(fixed):
    dist.init_process_group("gloo")
    for members in ([0, 1], [1, 2]):
        is_member = dist.get_rank() in members
        if is_member or fixed:
            group = dist.new_group(members)
        if is_member:
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
