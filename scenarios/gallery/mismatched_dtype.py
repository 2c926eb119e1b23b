"""The ranks add up a count, which is an integer on rank 0 and a float elsewhere.

Both types are four bytes wide, so gloo notices nothing: the sum is wrong and the job exits 0.
--fixed converts the count first.
"""

import sys

import torch
import torch.distributed as dist


def main(fixed):
    dist.init_process_group("gloo")
    count = torch.tensor([3], dtype=torch.int32 if dist.get_rank() == 0 else torch.float32)
    if fixed:
        count = count.float()
    dist.all_reduce(count)
    print("total:", count.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
