"""Ten times the usual ranks, and ten times the usual operations: does faultlab grow faster than gloo?"""

import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.table import Row, finish

USUAL = (4, 200)
LARGER = {"40 ranks": (40, 200), "2,000 operations": (4, 2000), "64 ranks": (64, 200)}
NOISE = 1.25


def work(operations: int) -> float:
    """Returns this rank's private memory in MB."""
    import psutil
    import torch
    import torch.distributed as dist

    for _ in range(operations):
        dist.broadcast(torch.ones(16), 0)
    dist.barrier()
    return psutil.Process().memory_full_info().uss / 2**20


def bare(ranks: int, operations: int) -> tuple[float, float]:
    import torch.distributed as dist

    started, (reading, writing) = time.perf_counter(), os.pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(ranks):
            if not os.fork():
                port, fd = listener.getsockname()[1], listener.detach() if rank == 0 else None
                store = dist.TCPStore("127.0.0.1", port, ranks, rank == 0, master_listen_fd=fd)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
                os.write(writing, b"%f " % work(operations))
                dist.destroy_process_group()
                os._exit(0)
    os.close(writing)
    assert not any(os.wait()[1] for _ in range(ranks))
    with open(reading) as sizes:
        return time.perf_counter() - started, sum(map(float, sizes.read().split()))


def observed(ranks: int, operations: int) -> tuple[float, float]:
    import faultlab

    with tempfile.TemporaryDirectory() as out:
        run = faultlab.run(lambda: work(operations), ranks=ranks, comm_timeout=120, time_limit=600, out=out)
    return run.seconds, sum(rank.values["result"] for rank in run.ranks)


def measure(contender: str) -> None:
    one_run = {"bare": bare, "observed": observed}[contender]
    if contender == "bare":
        import psutil  # noqa: F401
        import torch  # noqa: F401

        gc.freeze()
    one_run(*USUAL)
    runs = [[one_run(*size) for _ in range(9 if size == USUAL else 3)] for size in (USUAL, *LARGER.values())]
    print(json.dumps([[median(column) for column in zip(*its, strict=True)] for its in runs]))


def main() -> None:
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ours, gloos = (
        json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.scale", contender], env=env))
        for contender in ("observed", "bare")
    )
    rows = []
    for index, name in enumerate(LARGER, 1):
        for column, (what, unit) in enumerate([("time", "s"), ("ranks' memory", "MB")]):
            growth, gloos_growth = (its[index][column] / its[0][column] for its in (ours, gloos))
            measured = f"{ours[index][column]:.1f} {unit}, {growth:.1f} times the usual"
            target = f"gloo's own {gloos_growth:.1f} times, within 25%"
            rows.append(Row(f"{name}: {what}", measured, target, growth <= NOISE * gloos_growth))
    finish(rows)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
