"""steps.py WAY TIMEOUT: three steps, each of which communicates in one way and then needs the result."""

import ctypes
import sys
import threading
import time

import job
import torch
import torch.distributed as dist

import faultlab

way, longest_s = sys.argv[1], 0
if way == "ddp":
    import torch._dynamo  # DDP would, and the ranks may take unequally long for it
ones, peer = job.start(float(sys.argv[2])), 1 - job.RANK
if way == "ddp":
    torch.manual_seed(0)  # The replicas are not broadcast.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(job.DEVICE), init_sync=False)

for step in range(3):
    if way == "backlog" and step == 2:
        job.compute(1.5)
    if way == "async":
        dist.all_reduce(ones, async_op=True).wait()
    elif way == "future":
        dist.all_reduce(ones, async_op=True).get_future().wait()
    elif way == "functional":
        functional = torch.ops._c10d_functional  # the Python wrappers take seconds to import dynamo
        functional.wait_tensor(functional.all_reduce(ones, "sum", dist.group.WORLD.group_name))
    elif way == "ddp":
        model(ones).sum().backward()
    elif way == "barrier":
        dist.barrier()
    elif way == "timed_barrier":
        began = time.monotonic()
        dist.barrier()
        longest_s = max(longest_s, time.monotonic() - began)
        faultlab.record("longest_s", longest_s)
    elif way == "batch":
        both = [dist.P2POp(dist.isend, ones, peer), dist.P2POp(dist.irecv, ones.clone(), peer)]
        for work in dist.batch_isend_irecv(both):
            work.wait()
    elif way == "synchronize_first":
        work = dist.all_reduce(ones, async_op=True)
        job.synchronize()
        work.wait()
    else:
        dist.all_reduce(ones)
    if way == "gil" and step:
        ctypes.PyDLL(None).usleep(1_200_000)
    if way == "guarded":
        guard = threading.Timer(1, dist.distributed_c10d._abort_process_group)
        guard.start()
    if way != "ahead":
        job.synchronize()
    if way == "guarded":
        guard.cancel()
        guard.join()
        if not dist.is_initialized():
            sys.exit(3)

job.synchronize()
dist.destroy_process_group()
