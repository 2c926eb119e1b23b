"""Saves when it loses a peer. Under NCCL that takes a wait with a timeout."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import faultlab

how, gpu = sys.argv[1], int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl", timeout=timedelta(seconds=float(sys.argv[2])) if sys.argv[2:] else None)
ones = torch.ones(4, device="cuda")
if how == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda(), device_ids=[gpu])


def poll():
    work = dist.all_reduce(ones, async_op=True)
    while not work.is_completed():
        time.sleep(0.05)


def reduce_scatter():
    return dist.reduce_scatter_tensor(ones[:2].clone(), ones, async_op=True)


STEPS = {
    "blocking": lambda: dist.all_reduce(ones),
    "wait": lambda: dist.all_reduce(ones, async_op=True).wait(),
    "ddp": lambda: model(ones).sum().backward(),
    "future": lambda: dist.all_reduce(ones, async_op=True).get_future().wait(),
    "deferred": lambda: reduce_scatter().get_future().wait()[0].sum(),
    "then": lambda: reduce_scatter().get_future().then(lambda done: done.value()[0].sum()).wait(),
    "functional": lambda: functional.all_reduce(ones, "sum", dist.group.WORLD).sum().item(),
    "synchronize": lambda: (dist.all_reduce(ones, async_op=True), torch.cuda.synchronize()),
    "poll": poll,
    "never": lambda: dist.all_reduce(ones, async_op=True),
    "timeout": lambda: dist.all_reduce(ones, async_op=True).wait(timedelta(seconds=5)),
    "send": lambda: (dist.recv if gpu else dist.send)(ones, 1 - gpu),
}
try:
    for _ in range(4):
        faultlab.point("iteration")
        STEPS[how]()
except RuntimeError:
    Path("emergency.pt").touch()
    raise
dist.destroy_process_group()
