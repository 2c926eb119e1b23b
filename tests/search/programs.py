"""Small programs to search."""

import contextlib
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import faultlab


def reduce():
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def healthy():
    for _ in range(5):
        reduce()
    return reduce()


def bad_handler():
    for _ in range(4):
        reduce()
    try:
        dist.barrier()
    except RuntimeError:
        raise KeyError("in the handler") from None


def always_bad_handler():
    try:
        healthy()
    except RuntimeError:
        raise KeyError("in the handler") from None


def bad_clean_up():
    """It takes one error to get to `clean_up`, and a second one there."""
    try:
        faultlab.point("work")
    except RuntimeError:
        try:
            faultlab.point("clean_up")
        except RuntimeError:
            raise KeyError("in the clean-up") from None


def race(rank):
    """Rank 0 is taken to be fast. It says itself how long it took, so that load cannot lose it the race."""
    started = time.monotonic()
    faultlab.point("load")
    assert rank != 0 or time.monotonic() - started < 0.2, "too late"


def broken():
    raise ValueError("with no fault at all")


def every_other_run(rank):
    """Fails in two ways by turns, and passes in between. It counts its runs in files."""
    if rank == 0:
        folder = os.environ.get("STATE", ".")
        number = len(os.listdir(folder))
        Path(folder, str(number)).touch()
        if number % 4 == 1:
            raise KeyError(f"run {number}")
        if number % 8 == 3:
            raise ValueError(f"run {number}")


def slow_but_once(rank):
    """Healthy, but a step takes far longer in every run after the first."""
    if rank == 0:
        ran = Path(os.environ["STATE"], "ran")
        time.sleep(1.5 * ran.exists())
        ran.touch()
    reduce()
    dist.barrier()


def shorter_after_the_first_run(rank):
    if not (ran := Path(os.environ.get("STATE", "."), f"ran-{rank}")).exists():
        ran.touch()
        dist.barrier()


def saves(rank):
    for step in range(2):
        with open(f"state-{step}-{os.getpid()}.txt", "w"):
            reduce()
    return rank


def counts_ranks():
    try:
        return reduce()
    except RuntimeError:
        return 0


def shared_helper():
    reduce()
    reduce()
    try:
        reduce()
    except RuntimeError:
        raise KeyError("in the handler") from None
    for _ in range(4):
        reduce()


def roots_of_subgroups(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    dist.broadcast(torch.ones(1), src=1 if rank < 2 else 2, group=groups[rank // 2])


def swallows_errors(rank):
    """A rank that meets an error goes on, and leaves its work undone."""
    with contextlib.suppress(RuntimeError):
        faultlab.point("work")
        print("done")
    faultlab.point("unguarded")
    dist.barrier()


def polls():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)


def broken_watchdog():
    """The watchdog fires before the group's timeout."""
    watchdog = threading.Timer(4, os._exit, (1,))
    watchdog.start()
    try:
        reduce()
    finally:
        watchdog.cancel()
