"""A loop under accelerate, with its state saved after every step. Started again, it resumes from there."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs


def train(steps, timeout_s):
    group = InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=timeout_s))
    accelerator = Accelerator(kwargs_handlers=[group])
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)

    done = max((int(path.name) for path in Path("checkpoints").glob("[0-9]*")), default=0)
    if done:
        accelerator.load_state(f"checkpoints/{done}")
        print(f"resumed after step {done}")

    for step in range(done + 1, steps + 1):
        data = torch.Generator().manual_seed(step * 1000 + accelerator.process_index)
        optimizer.zero_grad()
        accelerator.backward(model(torch.randn(16, 32, generator=data)).square().mean())
        optimizer.step()
        accelerator.save_state("checkpoints/partial")  # it writes several files, one after another
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            os.rename("checkpoints/partial", f"checkpoints/{step}")
        accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--timeout", type=float, default=30, help="of collectives, in seconds")
    args = parser.parse_args()
    train(args.steps, args.timeout)
