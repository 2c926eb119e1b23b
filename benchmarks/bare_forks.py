"""The floor: ranks forked from a parent that has torch imported, with nothing watching them.

`python -m benchmarks.bare_forks RUNS` prints the seconds of each run as a JSON list.
"""

import gc
import json
import os
import socket
import sys
import time

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch.distributed as dist

from benchmarks.workload import RANKS, TIMEOUT, reduce_five_times


def be_rank(rank: int, listener: socket.socket) -> None:
    port, fd = listener.getsockname()[1], listener.detach() if rank == 0 else None
    listener.close()
    store = dist.TCPStore("127.0.0.1", port, RANKS, rank == 0, TIMEOUT, master_listen_fd=fd)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=TIMEOUT)
    reduce_five_times(kills_itself=True)


def one_run() -> float:
    started, pids = time.perf_counter(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(RANKS):
            if not (pid := os.fork()):
                try:
                    be_rank(rank, listener)
                finally:
                    os._exit(1)
            pids.append(pid)
    for pid in pids:
        os.waitpid(pid, 0)
    return time.perf_counter() - started


if __name__ == "__main__":
    gc.freeze()
    print(json.dumps([one_run() for _ in range(int(sys.argv[1]))]))
