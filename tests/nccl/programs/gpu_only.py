"""gpu_only.py CASE: what only a real GPU can show."""

import sys
import time

import job
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import faultlab


def backlog():
    """The stream is busy with the program's own work long after the calls have returned."""
    ones = job.start(30)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(job.DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        dist.all_reduce(ones)
        dist.all_reduce(ones, async_op=True).wait()
        model(ones).sum().backward()
        optimizer.step()

    for _ in range(3):  # kernels are loaded, and DDP settles its buckets
        step()
    job.synchronize()
    faultlab.point("warm")
    job.compute(2)
    began = time.monotonic()
    step()
    faultlab.record("host_s", time.monotonic() - began)
    job.synchronize()
    faultlab.record("device_s", time.monotonic() - began)


def graph():
    ones = job.start(30)
    weight = torch.nn.Parameter(torch.ones(4, device=job.DEVICE))
    weight.grad, optimizer = ones, torch.optim.SGD([weight], lr=1.0)
    dist.all_reduce(ones)
    optimizer.step()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(ones)
        optimizer.step()
    captured.replay()
    faultlab.record("weight", weight[0].item())
    del captured


def mixed():
    """The ranks issue the operations of the two backends in opposite orders."""
    ones = job.start(30, "cpu:gloo,cuda:nccl")
    tensors = [ones, torch.ones(7)][:: 1 if job.RANK else -1]
    dist.all_reduce(ones)
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    saved = dcp.async_save({"ones": ones}, checkpoint_id="saved")
    for _ in range(20):
        dist.all_reduce(ones)
    saved.result()


def mesh():
    from torch.distributed.fsdp import fully_shard

    ones = job.start(30, device_id=job.DEVICE)
    model = fully_shard(torch.nn.Linear(4, 4).to(job.DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(ones).sum().backward()
        optimizer.step()
    dist.all_reduce(ones, group=dist.split_group(split_ranks=[[0, 1]]))
    job.synchronize()


globals()[sys.argv[1]]()
dist.destroy_process_group()
