"""A small trainer that resumes exactly, unless `BUG` begins with something that it gets wrong."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

STEPS, EVERY = 6, 2


def save(step, state, rank):
    if rank == 0:
        Path("staging").mkdir(exist_ok=True)
    dist.barrier()
    torch.save(torch.get_rng_state(), f"staging/rng-{rank}.pt")
    if rank == 0:
        torch.save(state, "staging/state.pt")
        Path("staging/progress.json").write_text(json.dumps({"step": step, "time": os.getpid()}))
    dist.barrier()
    if rank == 0:
        os.rename("staging", f"checkpoint-{step}")
        shutil.rmtree(f"checkpoint-{step - EVERY}", ignore_errors=True)


def train():
    bug, rank = os.environ.get("BUG", "").partition(":")[0], dist.get_rank()
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
    if os.environ.get("UNSEEDED"):
        torch.seed()
    else:
        torch.manual_seed(rank)
    layers = torch.nn.Linear(8, 40), torch.nn.Dropout(), torch.nn.Linear(40, 3)
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    parts = {"weights": model, "optimizer": optimizer, "scheduler": scheduler}
    data, done = torch.randn(STEPS, 8), 0
    folder = max(Path().glob("checkpoint-*"), default=None) if bug != "starts over" else None
    if folder:
        state = torch.load(folder / "state.pt")
        for name in (name for name in parts if name != bug):
            parts[name].load_state_dict(state[name])
        done = json.loads((folder / "progress.json").read_text())["step"] + (bug == "skips a step")
    batches = iter(DataLoader(data if bug == "data" else data[done:]))
    if folder and bug != "random":
        torch.set_rng_state(torch.load(folder / f"rng-{rank}.pt"))
    for step, batch in zip(range(done + 1, STEPS + 1), batches, strict=False):
        optimizer.zero_grad()
        (model.module if bug == "bypass" else model)(batch).square().mean().backward()
        optimizer.step()
        scheduler.step()
        with open(f"train-{rank}.log", "a") as log:
            print(step, file=log)
        dist.all_reduce(must_stop := torch.tensor(len(notices)))
        if step % EVERY == 0 or must_stop:
            if bug == "starts over" and rank == 0:
                shutil.rmtree(f"checkpoint-{step}", ignore_errors=True)
            save(step, {name: part.state_dict() for name, part in parts.items()}, rank)
        if must_stop:
            return


if __name__ == "__main__":
    os.environ["BUG"] = "" if "--resume" in sys.argv else "starts over"
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
