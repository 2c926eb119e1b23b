"""DDP on GPUs, with dropout and a checkpoint after each step. Its arguments name what it does right."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(gpu, world_size=None):
    torch.cuda.set_device(gpu)
    if world_size:
        store = os.path.abspath(f"store-{os.getppid()}")  # An earlier launch may have left its own behind.
        dist.init_process_group("nccl", f"file://{store}", rank=gpu, world_size=world_size)
    else:
        dist.init_process_group("nccl")
    torch.manual_seed(gpu)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).to(gpu)
    model = torch.nn.parallel.DistributedDataParallel(layers, device_ids=[gpu])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    path, done = f"state-{gpu}.pt", 0
    if os.path.exists(path):
        state = torch.load(path, map_location=f"cuda:{gpu}")
        layers.load_state_dict(state["weights"])
        done = state["step"]
        if "gpu_state" in sys.argv:
            torch.cuda.set_rng_state(state["gpu"].cpu())
        if "host_state" in sys.argv:
            torch.set_rng_state(state["host"].cpu())
    for step in range(done + 1, 4):
        optimizer.zero_grad()
        model(torch.ones(4, 8, device=gpu)).sum().backward()
        optimizer.step()
        states = {"gpu": torch.cuda.get_rng_state(), "host": torch.get_rng_state()}
        torch.save({"weights": layers.state_dict(), "step": step, **states}, path)
        dist.barrier(device_ids=[gpu])
    dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]))
    else:
        mp.spawn(train, args=(torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
