"""A training loop that saves its state when a peer is lost.

In a ring, a rank learns of a death only from its neighbours. While they keep the group open in order to
save, the rank opposite the dead one stays blocked. With `--fixed` they close the group first.
"""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def train():
    try:
        for _ in range(5):
            dist.all_reduce(torch.ones(1000))
    except RuntimeError:
        return False
    return True


def save_state():
    time.sleep(2)


dist.init_process_group("gloo", timeout=timedelta(seconds=60))
finished = train()
if finished or "--fixed" in sys.argv:
    dist.destroy_process_group()
if not finished:
    save_state()
    sys.exit("lost a peer")
