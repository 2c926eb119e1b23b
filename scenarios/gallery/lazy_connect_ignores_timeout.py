"""A subgroup that connects on first use, with TORCH_GLOO_LAZY_INIT=1.

Of two ranks, the order of their ports decides which dials and which listens. If the dialler has died, the
listener waits for about five times the group's timeout. --fixed connects when the group is created.
"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def main(fixed):
    os.environ["TORCH_GLOO_LAZY_INIT"] = "0" if fixed else "1"
    dist.init_process_group("gloo")
    dist.barrier()  # The ranks must begin the short timeout together.
    group = dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()
    dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
