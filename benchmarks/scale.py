"""Ten times the usual ranks, and ten times the usual operations: does faultlab grow faster than gloo?"""

import gc
import json
import os
import socket
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from subprocess import PIPE, Popen

from benchmarks.table import Row, finish

Size = tuple[int, int, str]  # ranks, and so many of this operation
# The first is the run that `runs` times. In the second, gloo has little to do for each operation.
USUAL: list[Size] = [(4, 5, "all_reduce"), (4, 200, "broadcast")]
MOST_RANKS = 64
WORST: Size = (40, 2000, "broadcast")  # 400 times the usual run's operations, so observing is all that shows
NOISE = 1.25
ROUNDS = 7


def work(operations: int, op: str) -> float:
    """Returns this rank's private memory in MB."""
    import psutil
    import torch
    import torch.distributed as dist

    for _ in range(operations):
        dist.broadcast(torch.ones(16), 0) if op == "broadcast" else dist.all_reduce(torch.ones(16))
    dist.barrier()
    return psutil.Process().memory_full_info().uss / 2**20


def bare(ranks: int, operations: int, op: str) -> tuple[float, float]:
    import torch.distributed as dist

    started, (reading, writing) = time.perf_counter(), os.pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(ranks):
            if not os.fork():
                port, fd = listener.getsockname()[1], listener.detach() if rank == 0 else None
                store = dist.TCPStore("127.0.0.1", port, ranks, rank == 0, master_listen_fd=fd)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
                os.write(writing, b"%f " % work(operations, op))
                dist.destroy_process_group()
                os._exit(0)
    os.close(writing)
    assert not any(os.wait()[1] for _ in range(ranks))
    with open(reading) as sizes:
        return time.perf_counter() - started, sum(map(float, sizes.read().split()))


def observed(ranks: int, operations: int, op: str) -> tuple[float, float]:
    import faultlab

    with tempfile.TemporaryDirectory() as out:
        run = faultlab.run(
            lambda: work(operations, op),
            ranks=ranks,
            preload="psutil",
            comm_timeout=120,
            time_limit=600,
            out=out,
        )
    return run.seconds, sum(rank.values["result"] for rank in run.ranks)


def larger(usual: Size) -> list[Size]:
    ranks, operations, op = usual
    sizes = [(ranks, 10 * operations), (10 * ranks, operations), (10 * ranks, 10 * operations)]
    return [(*size, op) for size in [*sizes, (MOST_RANKS, operations)]]


def serve(contender: str) -> None:
    """Makes one run for each size that it is sent."""
    if contender == "bare":
        import psutil  # noqa: F401
        import torch  # noqa: F401

        gc.freeze()
    for line in sys.stdin:
        print(json.dumps({"bare": bare, "observed": observed}[contender](*json.loads(line))), flush=True)


def measure() -> dict[tuple[str, Size], list[float]]:
    """Median seconds and MB, by contender and size. All take turns, so that noise hits all."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    runs: dict[tuple[str, Size], list[list[float]]] = defaultdict(list)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                Popen(
                    [sys.executable, "-m", "benchmarks.scale", name],
                    env=env,
                    stdin=PIPE,
                    stdout=PIPE,
                    bufsize=0,
                )
            )
            for name in ("observed", "bare")
        }
        for size in [
            size for usual in USUAL for big in larger(usual) for size in (usual, usual, big)
        ] * ROUNDS:
            for name, server in servers.items():
                assert server.stdin
                assert server.stdout
                server.stdin.write(json.dumps(size).encode() + b"\n")
                runs[name, size].append(json.loads(server.stdout.readline()))
    return {key: [median(column) for column in zip(*its, strict=True)] for key, its in runs.items()}


def main() -> None:
    figures, rows = measure(), []
    for column, (what, unit) in enumerate([("time", "s"), ("the ranks' private memory", "MB")]):
        for base, size in ((usual, size) for usual in USUAL for size in larger(usual)):
            name = "{} ranks, {:,} {}".format(*size)
            (ours, usual), (gloos, gloos_usual) = (
                (figures[who, size][column], figures[who, base][column]) for who in ("observed", "bare")
            )
            measured = f"{ours:.3g} {unit}, {ours / usual:.1f} times the usual"
            own = f"gloo's own: {gloos:.3g} {unit}, {gloos / gloos_usual:.1f} times"
            met = ours / usual <= NOISE * gloos / gloos_usual
            if size[0] == MOST_RANKS or size == WORST:
                rows.append(Row(f"{name}: {what}", f"{measured}; {own}", "none"))
            else:
                rows.append(Row(f"{name}: {what}", f"{measured}; {own}", "gloo's growth, within 25%", met))
    finish(rows)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
