"""Tests whose ranks are of other kinds, or that depend on their ports or hash seeds."""

import multiprocessing
import os
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from ranks import launch

FIXED_PORT = int(os.environ.get("FIXED_PORT", "0"))


def meet(rank, method):
    dist.init_process_group("gloo", method, timedelta(seconds=60), world_size=2, rank=rank)
    dist.barrier()
    dist.destroy_process_group()


def test_pytest_is_a_rank(tmp_path):
    child = multiprocessing.get_context("spawn").Process(target=meet, args=(1, f"file://{tmp_path}/store"))
    child.start()
    meet(0, f"file://{tmp_path}/store")
    child.join()


def exchange(rank, folder):
    store = dist.FileStore(f"{folder}/store", 2)
    store.set(f"from {rank}", "here")
    store.get(f"from {1 - rank}")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_only_a_store(tmp_path, method):
    mp.start_processes(exchange, (tmp_path,), nprocs=2, start_method=method)


def test_skips_on_success(tmp_path):
    launch(lambda *_: dist.barrier(), tmp_path)
    pytest.skip("this is how the harness reports a clean run")


def test_workers_are_ranks(worker_id):
    meet(int(worker_id[2:]), f"file://{os.getcwd()}/store")


def make_folder(rank, folder):
    time.sleep(0.3 * rank)
    if not (folder / "out").exists():
        (folder / "out").mkdir()
    dist.barrier()


def test_check_then_act(tmp_path):
    launch(make_folder, tmp_path)


def sum_metrics(rank, folder):
    metrics = {"loss": torch.tensor(1.0), "accuracy": torch.tensor(10.0)}
    for name in set(metrics):
        dist.all_reduce(metrics[name])
    dist.barrier()
    assert metrics["loss"] == 2


def test_order_of_a_set(tmp_path):
    launch(sum_metrics, tmp_path, method="spawn")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def meet_at(port):
    mp.start_processes(meet, (f"tcp://127.0.0.1:{port}",), nprocs=2, start_method="fork")


def test_free_port():
    meet_at(free_port())


def test_fixed_port():
    meet_at(FIXED_PORT)


def test_tries_another_port():
    try:
        meet_at(free_port())
    except mp.ProcessRaisedException:
        meet_at(free_port())


def test_keeps_its_port():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        meet_at(holder.getsockname()[1])


def test_never_ends():
    while True:
        pass


def _numbered(word):
    return lambda tmp_path: launch(lambda *_: None, tmp_path) or print(word)


for _index, _word in enumerate({"first", "second", "third"}):
    globals()[f"test_varies_{_index}_{_word}"] = _numbered(_word)
