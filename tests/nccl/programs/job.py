"""Starts a rank on NCCL: the real one, the simulated one, or the stand-in if QUEUED names its folder."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])

if folder := os.environ.get("QUEUED"):
    sys.path.append(folder)
    import queued

    def _make(store, rank, size, timeout):
        return queued.backend(dist.ProcessGroupGloo(store, rank, size, timedelta(hours=1)), timeout)

    dist.Backend.register_backend("queued", _make, devices=["cpu"])
    BACKEND, DEVICE, synchronize = "queued", torch.device("cpu"), queued.synchronize
else:
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ["NCCL_HOSTID"] = f"host{RANK}"  # NCCL lets only ranks of different hosts share a GPU
    BACKEND, DEVICE = "nccl", torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
    synchronize = torch.cuda.synchronize


def start(timeout_s, backend=BACKEND, **keys):
    """Connects, which can be slow, and only then shortens the timeout. Returns a tensor to send."""
    is_real = dist.is_nccl_available() and not folder
    dist.init_process_group(backend, timeout=timedelta(seconds=120 if is_real else timeout_s), **keys)
    ones = torch.ones(4, device=DEVICE)
    dist.broadcast(ones, 0)
    synchronize()
    if is_real:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout_s))
    return ones
