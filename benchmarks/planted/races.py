"""Races that a healthy run nearly always wins, as one side has a head start."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from planted_job import REPAIRED, train, write

HEAD_START_S = 0.1


def read_before_written(rank):
    train()
    if rank == 0:
        write("vocabulary", "a b c", atomically=True)
    else:
        time.sleep(HEAD_START_S)
    if REPAIRED:
        dist.barrier()
    return Path("vocabulary").read_text()


def result_before_wait():
    train()
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    time.sleep(HEAD_START_S)
    if REPAIRED:
        work.wait()
    result = total.item()
    work.wait()
    return result


def deleted_before_read(rank):
    if rank == 0:
        write("seed", "7", atomically=True)
    train()
    seed = Path("seed").read_text()
    if REPAIRED:
        dist.barrier()
    if rank == 0:
        time.sleep(HEAD_START_S)
        Path("seed").unlink()
    return seed
