"""Every launch meets at the same rendezvous file.

A crash leaves the file behind, with the addresses of the dead ranks in it. The next launch reads those and
dials nobody, or waits for a call that never comes. --fixed names the file after the job.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def main(fixed):
    file = Path(f"rendezvous-{os.environ['JOB_ID']}" if fixed else "rendezvous")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{file.absolute()}", rank=rank, world_size=world_size)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
