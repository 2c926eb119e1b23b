"""A job that resumes from one checkpoint file, and overwrites it after each step.

torch.save truncates the file first, so a kill in mid-save ruins the only checkpoint.
--fixed writes another file and renames it.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path("state.pt")


def save(state, fixed):
    if fixed:
        draft = CHECKPOINT.with_suffix(".tmp")
        torch.save(state, draft)
        draft.replace(CHECKPOINT)
    else:
        torch.save(state, CHECKPOINT)


def main(fixed):
    dist.init_process_group("gloo")
    done = torch.load(CHECKPOINT)["steps"] if CHECKPOINT.exists() else 0
    print("steps done:", done)
    for step in range(done, 3):
        weights = torch.ones(1000)
        dist.all_reduce(weights)
        if dist.get_rank() == 0:
            save({"steps": step + 1, "weights": weights}, fixed)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
