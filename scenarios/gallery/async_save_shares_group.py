"""Training goes on while a checkpoint is saved in the background.

The saving thread issues collectives too. On a shared group, each rank interleaves the two threads in its own
way, so one rank's save meets another's training step. --fixed gives the save a group of its own.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


def main(fixed):
    dist.init_process_group("gloo")
    save_group = dist.new_group() if fixed else None
    saving = dcp.async_save({"weights": torch.ones(100)}, checkpoint_id="ckpt", process_group=save_group)
    for _ in range(5):
        dist.all_reduce(torch.ones(64))
    saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
