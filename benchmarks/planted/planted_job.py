"""What the planted programs share. With REPAIRED=1, each is its own repaired twin."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

REPAIRED = os.environ.get("REPAIRED") == "1"
STEPS = 60
COMPUTE_S = 0.002


def step() -> None:
    time.sleep(COMPUTE_S)
    dist.all_reduce(torch.ones(4))


def train(steps: int = STEPS) -> None:
    for _ in range(steps):
        step()


def write(name: str, text: str, *, atomically: bool) -> None:
    with open(f"{name}.partial" if atomically else name, "w") as file:
        file.write(text)
    if atomically:
        Path(f"{name}.partial").replace(name)
