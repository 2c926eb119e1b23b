"""Starts a rank on NCCL: the real one, the simulated one, or the stand-in if QUEUED names its folder."""

import ctypes
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])

if folder := os.environ.get("QUEUED"):
    sys.path.append(folder)
    import queued

    BACKEND, DEVICE, synchronize = "queued", torch.device("cpu"), queued.synchronize
    compute = queued.compute
    if os.environ.get("QUEUED_EVENTS"):  # faultlab is to follow it as it does a GPU
        from faultlab.c10d.taps import cuda_events

        cuda_events._driver = lambda: ctypes.CDLL(queued.__file__)
        cuda_events.serves, cuda_events.current_stream = lambda _: True, lambda _: (0, 0)
else:
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ["NCCL_HOSTID"] = f"host{RANK}"  # NCCL lets only ranks of different hosts share a GPU
    BACKEND, DEVICE = "nccl", torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
    synchronize = torch.cuda.synchronize

    def compute(seconds):
        torch.cuda._sleep(int(seconds * 2e9))  # in cycles


def start(timeout_s, backend=BACKEND, **keys):
    """Connects, which can be slow, and only then shortens the timeout. Returns a tensor to send."""
    timeout = timedelta(seconds=timeout_s)

    def make(store, rank, size, _):
        gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(hours=1))
        return queued.backend(gloo, timeout, os.environ.get("QUEUED_NAME", "nccl"))

    if folder:
        dist.Backend.register_backend("queued", make, devices=["cpu"])
    dist.init_process_group(backend, timeout=max(timeout, timedelta(minutes=2)), **keys)
    ones = torch.ones(4, device=DEVICE)
    dist.broadcast(ones, 0)
    synchronize()
    if not folder:
        dist.distributed_c10d._set_pg_timeout(timeout)
    return ones
