"""Tests with one planted race each, among hundreds of points and many harmless races.

Each test goes through the same phases, and has its race between two of them. One side of the race has a head
start, so a plain run passes.
"""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

HEAD_START_S = 0.1


# The phases are sound. Their unordered calls are of the kinds that real programs have.


def train(rank, folder, store, name):
    dist.all_reduce(torch.ones(4))
    with (folder / "log").open("a") as log:
        log.write(f"{rank} {name}\n")


def save(rank, folder, store, name):
    os.makedirs(folder / name, exist_ok=True)
    (folder / name / f"shard{rank}").write_text(name)
    dist.barrier()
    assert (folder / name / f"shard{1 - rank}").read_text() == name


def share_progress(rank, folder, store, name):
    store.set(f"{name} progress of {rank}", "1")
    store.check([f"{name} progress of {1 - rank}"])
    with contextlib.suppress(FileNotFoundError):
        (folder / f"heartbeat{1 - rank}").read_text()
    (folder / f"heartbeat{rank}").write_text(name)


def poll(rank, folder, store, name):
    if rank == 0:
        time.sleep(0.01)
        (folder / f"{name}.data").write_text(name)
        (folder / f"{name}.done").touch()
    while not (folder / f"{name}.done").exists():
        time.sleep(0.002)
    assert (folder / f"{name}.data").read_text() == name


def hand_over(rank, folder, store, name):
    if rank == 1:
        (folder / f"{name}.list").write_text(name)
        store.set(name, "ready")
    store.get(name)
    assert (folder / f"{name}.list").read_text() == name


def wait_if(is_second):
    if is_second:
        time.sleep(HEAD_START_S)


def read_before_write(rank, folder, store):
    wait_if(rank)
    if rank == 0:
        (folder / "index").write_text("a")
    assert (folder / "index").read_text() == "a"


def remove_before_read(rank, folder, store):
    if rank == 0:
        (folder / "seed").write_text("7")
    dist.barrier()
    wait_if(rank == 0)
    if rank == 0:
        (folder / "seed").unlink()
    else:
        assert (folder / "seed").read_text() == "7"


def check_then_mkdir(rank, folder, store):
    wait_if(rank)
    if not (folder / "plots").exists():
        (folder / "plots").mkdir()


def lost_update(rank, folder, store):
    wait_if(rank)
    count = int((folder / "count").read_text())
    (folder / "count").write_text(str(count + 1))
    dist.barrier()
    assert (folder / "count").read_text() == "2"


def list_before_write(rank, folder, store):
    wait_if(rank == 0)
    (folder / "parts" / f"part-{'ab'[rank]}").touch()
    assert rank or len(os.listdir(folder / "parts")) == 2


def look_before_rename(rank, folder, store):
    wait_if(rank == 0)
    if rank:
        (folder / "draft").touch()
        (folder / "draft").rename(folder / "final")
    assert (folder / "final").exists()


def broadcast_for_barrier(rank, folder, store):
    if rank == 1:
        (folder / "vocabulary").write_text("a")
    work = dist.broadcast(torch.ones(1), 0, async_op=True)
    wait_if(rank == 0)
    assert (folder / "vocabulary").read_text() == "a"
    work.wait()


def check_before_set(rank, folder, store):
    wait_if(rank)
    if rank == 0:
        store.set("config", "a")
    assert store.check(["config"])


def overwrite_before_get(rank, folder, store):
    if rank == 0:
        store.set("epoch", "1")
        wait_if(True)
        store.set("epoch", "2")
    else:
        assert store.get("epoch") == b"1"


def first_ticket(rank, folder, store):
    wait_if(rank)
    assert store.add("ticket", 1) == rank + 1


RACES = (
    *(read_before_write, remove_before_read, check_then_mkdir, lost_update, list_before_write),
    *(look_before_rename, broadcast_for_barrier, check_before_set, overwrite_before_get, first_ticket),
)


def phases(*args):
    """Yield between the phases. Each call has a line of its own, so that none counts as an iteration."""
    yield train(*args, "warm-up")
    yield save(*args, "initial")
    yield share_progress(*args, "early")
    yield hand_over(*args, "shards")
    yield train(*args, "first")
    yield poll(*args, "dataset")
    yield save(*args, "middle")
    yield train(*args, "second")
    yield share_progress(*args, "late")
    yield hand_over(*args, "metrics")
    yield save(*args, "last")
    yield poll(*args, "export")
    yield train(*args, "third")
    yield save(*args, "best")


def work(rank, folder, number):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for phase, _ in enumerate(phases(rank, folder, store)):
        if phase == number * 5 % 14:
            dist.barrier()
            RACES[number](rank, folder, store)
            dist.barrier()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(len(RACES)), ids=[race.__name__ for race in RACES])
def test_race(tmp_path, number):
    (tmp_path / "count").write_text("0")
    (tmp_path / "parts").mkdir()
    mp.start_processes(work, (tmp_path, number), nprocs=2, start_method="fork")
