"""Bugs that show only if a rank dies at one point in many."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from planted_job import REPAIRED, STEPS, step, train, write

from faultlab import recovery


def typo_in_handler():
    train()
    metrics = {"loss": 0.5}
    try:
        dist.barrier()
    except RuntimeError:
        print("evaluation failed at loss", metrics["loss" if REPAIRED else "los"])
        raise


def last_iteration():
    batches = list(range(STEPS))
    for index in batches:
        try:
            step()
        except RuntimeError:
            print("resume with", batches[index + 1 : index + 2] if REPAIRED else batches[index + 1])
            raise


def exit_without_cleanup():
    train(STEPS // 2)
    try:
        dist.all_gather([torch.ones(1) for _ in range(dist.get_world_size())], torch.ones(1))
    except RuntimeError:
        (recovery.forced_exit if REPAIRED else os._exit)(1)
    train(STEPS // 2)


def swallowed_error():
    train()
    total = torch.ones(1)
    try:
        dist.all_reduce(total)
    except RuntimeError:
        if REPAIRED:
            raise
        return 1
    return total.item()


def torn_checkpoint(rank):
    train(STEPS // 2)
    if rank == 0:
        write("state.json", json.dumps({"step": STEPS // 2}), atomically=REPAIRED)
    train(STEPS // 2)


def pointer_before_data(rank):
    train(STEPS // 2)
    files = {"latest": "shard.json", "shard.json": json.dumps({"step": STEPS // 2})}
    for name in sorted(files, reverse=REPAIRED) if rank == 0 else ():
        write(name, files[name], atomically=True)
    train(STEPS // 2)


def stale_lock(rank):
    train(STEPS // 2)
    if rank == 0:
        Path("lock").touch()
        write("state.json", json.dumps({"step": STEPS // 2}), atomically=True)
        Path("lock").unlink()
    train(STEPS // 2)


def resume():
    """The next launch, for the bugs that leave bad files behind."""
    if Path("lock").exists() and not REPAIRED:
        raise SystemExit("another job is saving a checkpoint")
    name = Path("latest").read_text() if Path("latest").exists() else "state.json"
    if name != "state.json" or Path(name).exists():
        json.loads(Path(name).read_text())
