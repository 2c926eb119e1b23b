"""FSDP2 with a distributed checkpoint after every step. Started again, it resumes from the last whole one."""

import argparse
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer):
    # `.metadata` is written last, once every rank's shard is whole.
    done = max((int(path.parent.name) for path in Path("checkpoints").glob("*/.metadata")), default=0)
    if done:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=f"checkpoints/{done}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        print(f"resumed after step {done}")
    return done


def train(steps, in_background):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # A save in the background needs a group of its own, or its collectives would meet the training's.
    saving, group = None, dist.new_group(timeout=timedelta(seconds=30)) if in_background else None
    for step in range(resume(model, optimizer) + 1, steps + 1):
        data = torch.Generator().manual_seed(step * 1000 + dist.get_rank())
        model(torch.randn(16, 32, generator=data)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if saving:
            saving.result()
        state, folder = state_of(model, optimizer), f"checkpoints/{step}"
        if in_background:
            saving = dcp.async_save(state, checkpoint_id=folder, process_group=group)
        else:
            dcp.save(state, checkpoint_id=folder)
    if saving:
        saving.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--timeout", type=float, default=30, help="of collectives, in seconds")
    parser.add_argument("--async-save", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("gloo", timeout=timedelta(seconds=args.timeout))
    train(args.steps, args.async_save)
    dist.destroy_process_group()
