"""failing.py CASE: one way in which NCCL fails. Each rank records how far it got, and after how long."""

import contextlib
import os
import sys
import time
from datetime import timedelta

import job
import torch
import torch.distributed as dist

import faultlab

TIMEOUT_S, PEER = 4, 1 - job.RANK


def reached(name):
    faultlab.record(name, time.monotonic() - began)


@contextlib.contextmanager
def catching():
    try:
        yield
    except dist.DistBackendError:
        reached("caught")
        raise


def blocking_call():
    with catching():
        dist.all_reduce(ones)
        job.synchronize()
        reached("freed")
        time.sleep(float(os.environ.get("THEN_SLEEP", "0")))
        dist.all_reduce(ones)


def explicit_wait():
    with catching():
        dist.all_reduce(ones, async_op=True).wait()


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(job.DEVICE))
    with catching():
        model(ones).sum().backward()
        job.synchronize()


def late_wait():
    work = dist.all_reduce(ones, async_op=True)
    time.sleep(2)
    with contextlib.suppress(dist.DistBackendError), catching():
        work.wait(timedelta(seconds=1.5))
    time.sleep(20)
    reached("saved")


def late_peer():
    time.sleep(30 * job.RANK)
    dist.all_reduce(ones)
    job.synchronize()
    reached("completed")


def receive_first():
    for work in [dist.irecv(ones.clone(), PEER), dist.isend(ones, PEER)]:
        work.wait()
    job.synchronize()


def receive_in_batch():
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, ones.clone(), PEER), dist.P2POp(dist.isend, ones, PEER)]
    ):
        work.wait()
    job.synchronize()


def receive_first_on_one_rank():
    issues = [lambda: dist.irecv(ones.clone(), PEER), lambda: dist.isend(ones, PEER)]
    for work in [issue() for issue in issues[:: 1 if job.RANK else -1]]:
        work.wait()
    job.synchronize()


def arguments():
    images = torch.ones(2, 3, 4, 4, device=job.DEVICE).to(memory_format=torch.channels_last)
    whole = ones.int()
    for name, call in {
        "host": lambda: dist.all_reduce(torch.ones(1)),
        "bitwise": lambda: dist.all_reduce(whole, dist.ReduceOp.BOR),
        "strided": lambda: dist.all_reduce(ones.repeat(4, 1)[:, 0]),
        "maximum": lambda: dist.all_reduce(whole, dist.ReduceOp.MAX),
        "channels last": lambda: dist.all_reduce(images),
        "object": lambda: dist.all_gather_object([None, None], job.RANK),
    }.items():
        try:
            call()
            faultlab.record(name, "accepted")
        except (RuntimeError, ValueError):
            faultlab.record(name, "refused")


def destroy_after_error():
    try:
        dist.all_reduce(ones)
        job.synchronize()
    finally:
        dist.destroy_process_group()
        reached("destroyed")


def exit_after_error():
    try:
        dist.all_reduce(ones)
        job.synchronize()
    except RuntimeError:
        faultlab.recovery.forced_exit(1)


if sys.argv[1] == "same_gpu":
    os.environ.pop("NCCL_HOSTID", None)
    job.DEVICE = torch.device("cuda", 0)
    torch.cuda.set_device(job.DEVICE)
if sys.argv[1] == "ddp":
    import torch._dynamo  # DDP would, and the ranks may take unequally long for it
ones = job.start(TIMEOUT_S)
began = time.monotonic()
globals().get(sys.argv[1], print)()
if dist.is_initialized():
    dist.destroy_process_group()
