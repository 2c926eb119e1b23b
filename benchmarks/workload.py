"""The work that every contender does: five all_reduce. As a script, it forms its own group."""

import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 4
KILL = {"do": "kill", "rank": 1, "at": "all_reduce", "nth": 3}
TIMEOUT = timedelta(seconds=10)


def reduce_five_times(kills_itself: bool = False) -> None:
    """Contenders that cannot inject the fault have rank 1 do it."""
    for step in range(5):
        if kills_itself and (dist.get_rank(), step + 1) == (KILL["rank"], KILL["nth"]):
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(16))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=TIMEOUT)
    reduce_five_times("KILLS_ITSELF" in os.environ)
    dist.destroy_process_group()
