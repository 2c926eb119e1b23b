"""An error handler that has never run, and has a mistake in it."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(3):
    try:
        dist.all_reduce(torch.ones(4))
    except RuntimeError as error:
        reason = str(error) if "--fixed" in sys.argv else error.message
        sys.exit(f"step {step} failed: {reason}")
dist.destroy_process_group()
