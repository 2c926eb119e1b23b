"""Gives groups an abort() that works, with a lock around the receive in progress.

Without `--fixed`, wait holds that lock while it blocks, so an abort gets its turn only when the wait is over.
A test that aborts before the wait begins passes all the same.
"""

import sys
import threading

import torch
import torch.distributed as dist

from faultlab import recovery

lock = threading.Lock()
receiving = []
stock_abort = dist.ProcessGroup.abort


def abort(group):
    stock_abort(group)
    with lock:
        for work in receiving:
            recovery.abort(work)


def receive(tensor):
    with lock:
        work = dist.irecv(tensor, src=1)
        receiving.append(work)
        if "--fixed" not in sys.argv:
            return work.wait()
    return work.wait()


dist.ProcessGroup.abort = abort
dist.init_process_group("gloo")
try:
    if dist.get_rank() == 0:
        print("received" if receive(torch.zeros(1)) else "interrupted")
    else:
        dist.send(torch.ones(1), dst=0)
finally:
    receiving.clear()
    dist.destroy_process_group()
