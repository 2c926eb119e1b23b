"""Ranks agree that they cannot go on, and exit by force, as a test does that must be skipped.

`os._exit` runs no destructors. Unless the process group is deleted first, the FileStore is never released
and its file stays, to confuse whoever uses that path next.
"""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
gpus = torch.tensor([0])
dist.all_reduce(gpus)
if gpus.item() == 0:
    print("no rank has a GPU: giving up")
    if "--fixed" in sys.argv:
        dist.destroy_process_group()
    os._exit(75)
