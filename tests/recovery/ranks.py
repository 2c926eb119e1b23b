"""Runs a function in plain gloo ranks, with no harness. They are forked from one parent that has torch."""

import multiprocessing
import os
import socket
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from faultlab.harness.leftovers import is_released
from faultlab.recovery import gloo

LIMIT_S = 30
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "faultlab.recovery"])


class Ended(NamedTuple):
    exit: int
    output: str


@dataclass
class Job:
    """What a rank is given."""

    rank: int
    size: int
    folder: Path
    listener: socket.socket
    barrier: Any
    first_rank_ended: Any

    @property
    def store_file(self):
        return self.folder / "store"

    def tcp_store(self, **options):
        """Hosted by rank 0, on loopback only."""
        port = self.listener.getsockname()[1]
        if self.rank == 0:
            options["master_listen_fd"] = self.listener.detach()
        self.listener.close()
        return dist.TCPStore("127.0.0.1", port, self.size, self.rank == 0, **options)

    def init(self, store="file", timeout_s=2 * LIMIT_S):
        made = self.tcp_store() if store == "tcp" else dist.FileStore(str(self.store_file), self.size)
        timeout = timedelta(seconds=timeout_s)
        dist.init_process_group("gloo", store=made, rank=self.rank, world_size=self.size, timeout=timeout)
        self.meet()

    def meet(self):
        """A barrier that does not use torch."""
        self.barrier.wait(LIMIT_S)

    def outlive_first_rank(self):
        assert self.first_rank_ended.wait(LIMIT_S)


def run(function, folder, *arguments, ranks=2, env=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = (ranks, folder, listener, _CONTEXT.Barrier(ranks), _CONTEXT.Event())
        jobs = [Job(rank, *shared) for rank in range(ranks)]
        processes = [_CONTEXT.Process(target=_main, args=(function, job, arguments, env)) for job in jobs]
        for process in processes:
            process.start()
    deadline_s = time.monotonic() + LIMIT_S
    try:
        for process in processes:
            process.join(max(0, deadline_s - time.monotonic()))
            jobs[0].first_rank_ended.set()
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [Ended(p.exitcode, (folder / f"output{rank}").read_text()) for rank, p in enumerate(processes)]


def passes(function, folder, *arguments, **options):
    """Every rank must return, which is how its assertions count."""
    ended = run(function, folder, *arguments, **options)
    assert all(rank.exit == 0 for rank in ended), "\n".join(f"exit {e.exit}:\n{e.output}" for e in ended)
    return ended


def _main(function, job, arguments, env):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **(env or {})})
    output = os.open(job.folder / f"output{job.rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(write_through=False, line_buffering=False)
    function(job, *arguments)


def in_thread(function):
    """The future holds the error's text, as the error itself would pin the group."""
    future = Future()

    def call():
        try:
            result = function()
        except RuntimeError as error:
            result = str(error)
        future.set_result(result)

    threading.Thread(target=call, daemon=True).start()
    return future


def until(condition):
    deadline_s = time.monotonic() + LIMIT_S
    while not condition():
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.002)


def until_blocked(waits=1):
    until(lambda: len(gloo.waiters()) >= waits)


def store_is_released(folder):
    """torch can leave the file when ranks release it at the same moment. Its counters then say so."""
    path, ranks = folder / "store", len(list(folder.glob("output*")))
    return not path.exists() or is_released(str(path), ranks)
