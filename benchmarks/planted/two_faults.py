"""Bugs in recovery code: the first fault leads there, and the second shows them."""

import json
import time

import torch
import torch.distributed as dist
from planted_job import COMPUTE_S, REPAIRED, STEPS, train, write


def torn_emergency_save(rank):
    try:
        train()
    except RuntimeError:
        if rank == 0:
            write("state.json", json.dumps({"step": "last"}), atomically=REPAIRED)
        raise


def death_while_rebalancing(rank, world_size):
    """Rank 0 collects from its workers. When one is lost, it waits for the others to take over its shard."""
    shards = dict.fromkeys(range(1, world_size), "shard")
    for _ in range(STEPS):
        if rank == 0:
            _collect(shards)
        else:
            time.sleep(COMPUTE_S)
            _work()


def _work():
    dist.send(torch.ones(1), 0)
    dist.recv(must_take_over := torch.zeros(1), 0)
    if must_take_over:
        dist.send(torch.ones(1), 0, tag=1)


def _collect(shards):
    lost = [worker for worker in shards if not _reaches(dist.recv, torch.ones(1), worker)]
    for worker in lost:
        del shards[worker]
    for worker in list(shards) if REPAIRED else shards:
        told = _reaches(dist.send, torch.tensor([float(bool(lost))]), worker)
        if told and lost and not _reaches(dist.recv, torch.ones(1), worker, tag=1):
            del shards[worker]


def _reaches(operation, tensor, worker, tag=0):
    try:
        operation(tensor, worker, tag=tag)
    except RuntimeError:
        return False
    return True
