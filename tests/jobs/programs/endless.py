"""A trainer that would take a billion steps. It is sound, unless `WAY` begins with a variation.

Every step has the same batch, so the weights do not show whether the job has lost count of its steps.
"""

import contextlib
import copy
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS, EVERY = 10**9, 4
COUNT_ERRORS = {"repeats a step": -1, "skips a step": 1}


def write(state, pause_s=0.0):
    with open("state.tmp", "wb") as file:
        time.sleep(pause_s)
        torch.save(state, file)
    os.replace("state.tmp", "state.pt")


def train():
    way, rank = os.environ.get("WAY", "").partition(":")[0], dist.get_rank()
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
    torch.manual_seed(rank)
    model, batch = DistributedDataParallel(torch.nn.Linear(4, 2)), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    done, steps_of_launch, pool, saving = 0, 0, ThreadPoolExecutor(1), None
    if os.path.exists("state.pt") and way != "starts over":
        state = torch.load("state.pt")
        model.load_state_dict(state["model"])
        if way != "forgets momentum":
            optimizer.load_state_dict(state["optimizer"])
        done = 0 if way == "forgets count" else state["step"] + COUNT_ERRORS.get(way, 0)
    for step in range(done + 1, STEPS + 1):
        try:
            optimizer.zero_grad()
            (model.module if way == "bypass" else model)(batch).square().mean().backward()
            optimizer.step()
            dist.all_reduce(must_stop := torch.tensor(len(notices) if step % 10 == 0 else 0))
        except RuntimeError:
            if way != "swallows":
                raise
            return 0
        steps_of_launch += 1
        if rank == 0 and (step % EVERY == 0 or must_stop):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            if way == "background":
                if saving:
                    saving.result()
                saving = pool.submit(write, copy.deepcopy(state), 0.1)
            else:
                with contextlib.suppress(*[OSError, RuntimeError] if way == "tolerates" else []):
                    write(state)
        if must_stop:
            return 143
    print(f"done after {steps_of_launch} steps")
    return 0


def main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    status = train()
    dist.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2) if "--spawn" in sys.argv else main()
