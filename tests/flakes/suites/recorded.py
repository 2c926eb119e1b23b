"""A user's tests, for `--fault-record`. Forks keep most of them quick."""

import ctypes
import faulthandler
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed import init_process_group

FORK = multiprocessing.get_context("fork")


def join(rank, folder, seconds=600):
    timeout = timedelta(seconds=seconds)
    init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)


def fork(function, *args, **options):
    return mp.start_processes(function, args, nprocs=2, start_method="fork", **options)


def sums(rank, folder):
    join(rank, folder)
    ones = torch.ones(1)
    dist.all_reduce(ones)
    dist.destroy_process_group()
    return ones.item()


def reads_too_early(rank, folder):
    join(rank, folder)
    dist.distributed_c10d._get_default_store().set(f"ready-{rank}", "yes")
    if rank == 0:
        Path(folder, "other.json").write_text("{}")
    dist.barrier()
    if rank == 1:
        print("the token is", os.environ.get("LATE_TOKEN"))
        Path(folder, "metadata.json").read_text()
    dist.destroy_process_group()


def test_passes(tmp_path):
    fork(sums, tmp_path)


def fills_its_spool(rank, folder):
    join(rank, folder)
    for _ in range(1000):
        time.sleep(0)
    dist.destroy_process_group()


def test_makes_many_calls(tmp_path):
    fork(fills_its_spool, tmp_path)


def test_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("LATE_TOKEN", "s3cret-of-the-test")
    fork(reads_too_early, tmp_path)


def test_spawned_fails(tmp_path):
    mp.spawn(reads_too_early, (tmp_path,), nprocs=2)


def test_torchrun_fails(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += [
        f"--rdzv-endpoint={tmp_path}/rendezvous",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
    ]
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # That would listen on every interface.
    env["PYTHONPATH"] = os.path.dirname(__file__)  # Many suites replace it, and so drop faultlab's folder.
    subprocess.run([sys.executable, *launcher, __file__, tmp_path], env=env, check=True)


def test_fails_after_its_ranks(tmp_path):
    fork(sums, tmp_path)
    pytest.fail("the sum is not what this test wanted")


@pytest.mark.xfail(strict=True)
def test_is_expected_to_fail(tmp_path):
    fork(reads_too_early, tmp_path)


def test_uses_lab(lab):
    lab.run(command=[[sys.executable, "-c", "raise SystemExit('the own failure of the lab')"]])


def polls(rank, folder, reached):
    join(rank, folder)
    reached.put(rank)
    while not os.path.exists(folder / "never"):
        time.sleep(0.001)


def test_leaves_ranks_behind(tmp_path):
    reached = FORK.SimpleQueue()
    fork(polls, tmp_path, reached, join=False, daemon=True)
    assert {reached.get(), reached.get()} == {0, 1}


def clears_its_variables(rank, folder):
    os.environ.clear()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sums(rank, folder)


def test_clears_its_variables(tmp_path):
    fork(clears_its_variables, tmp_path)


def test_plain_fails():
    assert sum([1, 1]) == 3


def joins_and_connects(rank, folder, port):
    join(rank, folder)
    store = dist.TCPStore("localhost", port)
    assert (store.host, store.timeout) == ("localhost", timedelta(seconds=300))
    dist.destroy_process_group()


def test_nothing_is_changed(tmp_path):
    assert not hasattr(open, "__wrapped__")
    assert not any("faultlab" in " ".join(child.cmdline()[:5]) for child in psutil.Process().children())
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    fork(joins_and_connects, tmp_path, server.port)
    assert dist.init_process_group is init_process_group
    assert not hasattr(dist.TCPStore.__init__, "__wrapped__")
    code = "import sys; assert 'faultlab.observe.tap' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def pool():
    with FORK.Pool(2) as pool:
        yield pool


def test_pool_passes(pool, tmp_path):
    assert pool.starmap(sums, [(0, tmp_path), (1, tmp_path)]) == [2, 2]


def test_pool_fails(pool, tmp_path):
    assert pool.starmap(sums, [(0, tmp_path), (1, tmp_path)]) == [3, 3]


def test_ends_the_recording(tmp_path):
    """Its ranks are running while the recording process is killed."""

    def rank_that_kills(rank):
        join(rank, tmp_path)
        if rank == 0:
            os.kill(sys.modules["faultlab.observe.tap"].observer.settings.harness, signal.SIGKILL)
        dist.barrier()
        dist.destroy_process_group()

    fork(rank_that_kills)


def test_its_ranks_cannot_be_observed(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    fork(sums, tmp_path)


# Hangs


def stuck_in_python():
    threading.Event().wait()


def stuck_with_the_gil():
    ctypes.PyDLL(None).pause()


def after_samples_in(function, then):
    """Call `then` once this rank's stacks have been sampled three times in a function."""
    dump, main, samples = faulthandler.dump_traceback, threading.get_ident(), itertools.count(1)

    def dump_and_count(fd):
        dump(fd)
        names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._current_frames()[main])]
        if function in names and next(samples) == 3:
            then()

    faulthandler.dump_traceback = dump_and_count


def hangs(rank, folder, stuck, reached):
    join(rank, folder)
    dist.barrier()
    if rank == 1 and stuck is stuck_with_the_gil:
        reached.put(rank)
    after_samples_in(stuck.__name__ if rank else "all_reduce", lambda: reached.put(rank))
    if rank == 0:
        dist.all_reduce(torch.ones(1))
    stuck()


def start_hang(folder, stuck=stuck_in_python):
    """Return the ranks once they have hung for a while."""
    reached = FORK.SimpleQueue()
    ranks = fork(hangs, folder, stuck, reached, join=False)
    assert {reached.get(), reached.get()} == {0, 1}
    return ranks


def test_has_a_timeout(tmp_path):
    ranks = start_hang(tmp_path)
    for process in ranks.processes:
        process.terminate()
    for process in ranks.processes:
        process.join()
    pytest.fail("timed out")


@pytest.mark.parametrize("stuck", [stuck_in_python, stuck_with_the_gil])
def test_leaves_its_ranks_hanging(tmp_path, stuck, request):
    """It fails as under pytest-timeout's `signal` method."""
    ranks = start_hang(tmp_path, stuck)

    def end_ranks():
        assert all(process.is_alive() for process in ranks.processes)
        for process in ranks.processes:
            process.kill()

    request.addfinalizer(end_ranks)
    pytest.fail("Timeout")


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL", "exit"])
def test_is_ended(tmp_path, how):
    """Ctrl-C and CI signal the whole process group. pytest-timeout's `thread` method calls `os._exit`."""
    ranks = start_hang(tmp_path)
    if how == "exit":
        os._exit(1)
    os.killpg(0, signal.Signals[how])
    ranks.join()


def test_ends_pytest_with_no_ranks():
    os._exit(1)


if __name__ == "__main__":
    reads_too_early(int(os.environ["RANK"]), sys.argv[1])
