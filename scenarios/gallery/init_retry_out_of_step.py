"""init_process_group is tried again after a network error.

torch names groups by counting them, failed ones too. The rank that retries looks for its peers under the name
"1", while they wait under "0". --fixed resets the counter, for which torch has no public API.
"""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=4)


def main(fixed):
    try:
        dist.init_process_group("gloo", timeout=TIMEOUT)
    except dist.DistNetworkError:
        if fixed:
            dist.distributed_c10d._world.group_count = 0
        dist.init_process_group("gloo", timeout=TIMEOUT)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
