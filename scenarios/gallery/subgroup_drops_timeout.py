"""A job sets a short timeout in init_process_group, and communicates in a subgroup.

new_group does not inherit that timeout: it has torch's 30 minutes. --fixed passes the timeout again.
"""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=4)


def main(fixed):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    group = dist.new_group([0, 1], timeout=TIMEOUT if fixed else None)
    dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
