"""How fast an abort frees a waiter under busy all_reduce traffic: `python -m benchmarks.abort`.

In each round the ranks make a group and reduce in a loop. At a random moment one of them aborts, while the
others' connections stay open. Once it has woken, the others abort too, and all destroy the group.
"""

import argparse
import multiprocessing
import os
import queue
import random
import sys
import tempfile
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from faultlab import recovery

WAKE_TARGET_S = 0.05
DESTROY_TARGET_S = 0.5
MISS_AFTER_S = 1.0
TORCH_ABORTS = 3  # each costs MISS_AFTER_S
SIZES = (1, 1 << 10, 1 << 16, 1 << 20)
STALL_S = 60


class Round(NamedTuple):
    wake_s: float | None  # None: a miss
    destroy_s: float


class Traffic(threading.Thread):
    def __init__(self, group: dist.ProcessGroup, size: int) -> None:
        super().__init__(daemon=True)
        self.group: dist.ProcessGroup | None = group
        self.tensor = torch.zeros(size)
        self.flowing = threading.Event()
        self.ended_s = 0.0

    def run(self) -> None:
        try:
            while True:
                dist.all_reduce(self.tensor, group=self.group)
                self.flowing.set()
        except RuntimeError:
            self.ended_s = time.monotonic()
        self.group = None


def one_round(number: int, aborter: bool, via: str, barrier: Any) -> Round:
    group = dist.new_group(timeout=timedelta(seconds=STALL_S))
    traffic = Traffic(group, SIZES[number // dist.get_world_size() % len(SIZES)])
    traffic.start()
    if not traffic.flowing.wait(STALL_S):
        raise RuntimeError("a new group did not work")
    barrier.wait(STALL_S)
    wake_s = None
    if aborter:
        time.sleep(random.Random(number).uniform(0, 0.005))
        began_s = time.monotonic()
        recovery.abort(group) if via == "faultlab" else group.abort()
        traffic.join(MISS_AFTER_S)
        wake_s = None if traffic.is_alive() else traffic.ended_s - began_s
    barrier.wait(STALL_S)
    recovery.abort(group)
    traffic.join(MISS_AFTER_S)
    if traffic.is_alive():
        raise RuntimeError("a waiter stayed blocked after the second abort")
    began_s = time.monotonic()
    dist.destroy_process_group(group)
    del group
    return Round(wake_s, time.monotonic() - began_s)


def rank_main(rank: int, ranks: int, aborts: int, via: str, path: str, barrier: Any, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=ranks)
    for number in range(aborts):
        aborter = number % ranks == rank
        results.put((aborter, *one_round(number, aborter, via, barrier)))
    dist.destroy_process_group()


class Row(NamedTuple):
    aborts: int
    wakes_s: list[float]
    destroy_s: float
    crashes: int

    def wake_s(self, share: float) -> float:
        return self.wakes_s[min(int(share * len(self.wakes_s)), len(self.wakes_s) - 1)]

    def meets_targets(self) -> bool:
        whole = len(self.wakes_s) == self.aborts and not self.crashes
        return whole and self.wake_s(0.99) < WAKE_TARGET_S and self.destroy_s < DESTROY_TARGET_S


def measure(ranks: int, aborts: int, via: str) -> Row:
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(ranks), context.Queue()
    rounds: list[tuple[bool, float | None, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        shared = (ranks, aborts, via, f"{folder}/store", barrier, results)
        processes = [context.Process(target=rank_main, args=(rank, *shared)) for rank in range(ranks)]
        for process in processes:
            process.start()
        while len(rounds) < ranks * aborts and not any(process.exitcode for process in processes):
            try:
                rounds.append(results.get(timeout=2 * STALL_S))
            except queue.Empty:
                break
        for process in processes:
            process.join(5)
            process.kill()
    wakes_s = sorted(wake_s for aborter, wake_s, _ in rounds if aborter and wake_s is not None)
    destroy_s = max((destroy_s for _, _, destroy_s in rounds), default=0.0)
    return Row(aborts, wakes_s, destroy_s, sum(process.exitcode != 0 for process in processes))


def show(*cells: object) -> None:
    print(f"{cells[0]:<16}" + "".join(f"{cell:>13}" for cell in cells[1:]), flush=True)


def milliseconds(duration_s: float) -> str:
    return f"{duration_s * 1000:.1f} ms"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aborts", type=int, default=1000, help="for each number of ranks")
    aborts = parser.parse_args().aborts
    if aborts < 1:
        parser.error("--aborts must be at least 1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    show("abort", "ranks", "aborts", "misses", "crashes", "wake p50", "wake p99", "destroy max")
    show(
        "target", "", "", 0, 0, "", f"< {milliseconds(WAKE_TARGET_S)}", f"< {milliseconds(DESTROY_TARGET_S)}"
    )
    met = True
    for ranks in (2, 4):
        for via, count in (("faultlab", aborts), ("torch", TORCH_ABORTS)):
            row = measure(ranks, count, via)
            wakes = [milliseconds(row.wake_s(share)) if row.wakes_s else "never" for share in (0.5, 0.99)]
            destroy = milliseconds(row.destroy_s) if via == "faultlab" else ""
            show(via, ranks, count, count - len(row.wakes_s), row.crashes, *wakes, destroy)
            met = met and (via == "torch" or row.meets_targets())
    print("every target is met" if met else "a target is missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
