"""Tests with a race, which nearly always pass, and correct ones that look like them."""

import multiprocessing
import os
import time
import uuid
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import launch


def publish(rank, folder, name):
    if rank == 0:
        (folder / name).write_text("done")
    time.sleep(1)
    assert (folder / name).read_text() == "done"


@pytest.mark.parametrize("name", ["it's [1]::é"])
def test_read_too_early(tmp_path, name):
    launch(publish, tmp_path, name)


def publish_several(rank, folder):
    if rank == 0:
        (folder / "optional").touch()
        time.sleep(2 * ("IS_UNLUCKY" in os.environ))
        (folder / "last").touch()
    else:
        time.sleep(1)
        print((folder / "optional").exists())
        (folder / "last").read_text()
    dist.barrier()


def test_one_of_many_files(tmp_path):
    launch(publish_several, tmp_path)


def report(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    (folder / f"{uuid.uuid4()}.txt").touch()
    dist.destroy_process_group()


def test_pytest_does_not_join(tmp_path):
    ranks = [multiprocessing.get_context("fork").Process(target=report, args=(n, tmp_path)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    time.sleep(3)
    assert len(list(tmp_path.glob("*.txt"))) == 2


def skip_a_barrier(rank, folder):
    if rank == 1:
        time.sleep(1)
        (folder / "cache").touch()
        dist.barrier()
    elif not (folder / "cache").exists():
        dist.barrier()
    else:
        dist.recv(torch.ones(1), 1)


def test_deadlock(tmp_path):
    launch(skip_a_barrier, tmp_path, timeout_s=1800)


def meet_often(rank, folder):
    for _ in range(2):
        dist.barrier()
    dist.monitored_barrier(timeout=timedelta(seconds=2))


def test_short_timeouts(tmp_path):
    launch(meet_often, tmp_path, timeout_s=3)
