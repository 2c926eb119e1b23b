"""Latency and rate are within 10% of what was asked; an idle relay keeps half the throughput; 16 ranks run.

python -m benchmarks.network
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import faultlab

LATENCIES_S = (0.01, 0.1)
RATES = (1e6, 50e6)  # bytes per second
MOST_ERROR = 0.10
LEAST_SHARE = 0.5
ROUNDS = 5
MANY_RANKS = 16
# It puts the relay in place, and fires when all has been measured.
IDLE = {"do": "latency", "rank": 0, "at": "barrier", "nth": 2, "by": 0}


def ping_pong(trips: int) -> Callable[[int], float]:
    def one_way_s(rank: int) -> float:
        """An exchange takes two crossings: gloo sends a payload once the receiver says it is ready."""
        import torch
        import torch.distributed as dist

        token, spans = torch.zeros(1), []
        for _ in range(trips):
            began = time.perf_counter()
            works = [dist.irecv(torch.empty(1), 1 - rank), dist.isend(token, 1 - rank)]
            for work in works:
                work.wait()
            spans.append(time.perf_counter() - began)
        dist.barrier()
        return statistics.median(map(sum, zip(spans[1::2], spans[2::2], strict=False))) / 4

    return one_way_s


def transfer(size: int) -> Callable[[int], float]:
    def rate(rank: int) -> float:
        import torch
        import torch.distributed as dist

        payload = torch.zeros(size, dtype=torch.uint8)
        dist.barrier()
        began = time.perf_counter()
        dist.send(payload, 1) if rank == 0 else dist.recv(payload, 0)
        seconds = time.perf_counter() - began
        dist.barrier()
        return size / seconds

    return rate


def throughput() -> float:
    import torch
    import torch.distributed as dist

    tensor, spans = torch.zeros(4_000_000), []
    dist.barrier()
    for _ in range(30):
        began = time.perf_counter()
        dist.all_reduce(tensor)
        spans.append(time.perf_counter() - began)
    dist.barrier()
    dist.barrier()
    return tensor.nbytes / statistics.median(spans)


def exchange(rank: int, world_size: int) -> bool:
    import torch
    import torch.distributed as dist

    received = torch.empty(world_size)
    dist.all_to_all_single(received, torch.full((world_size,), float(rank)))
    dist.barrier()
    return received.tolist() == list(range(world_size))


def report(title: str, figure: str, target: str, met: bool) -> bool:
    print(f"{title:<34}{figure:<44}{target:<16}{'met' if met else 'MISSED'}", flush=True)
    return met


def near(title: str, measured: float, asked: float, unit: str, scale: float) -> bool:
    figure = f"{measured * scale:.2f} {unit} ({measured / asked - 1:+.1%})"
    met = abs(measured / asked - 1) <= MOST_ERROR
    return report(f"{title} of {asked * scale:g} {unit}", figure, f"within {MOST_ERROR:.0%}", met)


def measure(out: str) -> list[bool]:
    def result(function: Callable[..., float], *faults: dict[str, Any]) -> float:
        return float(faultlab.run(function, faults=list(faults), out=out).ranks[1].values["result"])

    met, direct_s = [], result(ping_pong(200))
    for by_s in LATENCIES_S:
        measured = result(ping_pong(max(9, int(0.5 / by_s))), {"do": "latency", "rank": 0, "by": by_s})
        met.append(near("added latency", measured - direct_s, by_s, "ms", 1e3))
    for rate in RATES:
        measured = result(transfer(int(rate)), {"do": "throttle", "rank": 0, "rate": rate})
        met.append(near("rate", measured, rate, "MB/s", 1e-6))

    rounds = [(result(throughput), result(throughput, IDLE)) for _ in range(ROUNDS)]
    direct, relayed = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{relayed / 1e6:.0f} of {direct / 1e6:.0f} MB/s ({relayed / direct:.0%})"
    title = "idle relay, all_reduce of 16 MB"
    met.append(report(title, figure, f"at least {LEAST_SHARE:.0%}", relayed / direct >= LEAST_SHARE))

    slow = {"do": "latency", "rank": "all", "by": "5ms"}
    run = faultlab.run(exchange, ranks=MANY_RANKS, faults=[slow], comm_timeout=30, out=out, check=False)
    links = {frozenset((link.source, link.target)) for link in run.history.launches[0].links}
    wanted = MANY_RANKS * (MANY_RANKS - 1) // 2
    ran = run.verdict == "pass" and all(rank.values["result"] for rank in run.ranks) and len(links) == wanted
    figure = f"{run.verdict} with {len(links)} links in {run.seconds:.2f} s"
    return [*met, report(f"{MANY_RANKS} ranks", figure, f"{wanted} links", ran)]


def main() -> int:
    with tempfile.TemporaryDirectory() as out:
        return 0 if all(measure(out)) else 1


if __name__ == "__main__":
    sys.exit(main())
