"""A trainer with many kinds of state. It resumes exactly, but for the parts that `FORGETS` names.

It also has variables that look like state and are none: they are overwritten, or describe one launch.
"""

import copy
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, EVERY = 8, 2
SCORES = {2: 0.9, 4: 0.3, 6: 0.5, 8: 0.7}


def save(state, path):
    torch.save(state, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


def train():
    forgets, rank = os.environ.get("FORGETS", "").partition(":")[0].split(), dist.get_rank()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 40), nn.BatchNorm1d(40), nn.Dropout(0.2), nn.Linear(40, 3))
    average, evaluated, model = copy.deepcopy(net), copy.deepcopy(net), DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    scaler = torch.amp.GradScaler("cpu")
    parts = {"net": net, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "average": average}
    peaks, warmed, tokens, best, done = torch.zeros(STEPS), 0, 0, float("inf"), 0
    latest_loss, steps_here, losses, began = float("inf"), 0, [], time.time()
    torch.manual_seed(100 + rank)
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        if "buffers" in forgets:
            saved["net"] |= dict(net.named_buffers())
        if "head" in forgets:
            del saved["net"]["3.bias"]
        for name in parts.keys() - set(forgets):
            parts[name].load_state_dict(saved[name], **{"strict": False} if name == "net" else {})
        done = saved["step"]
        peaks = peaks if "peaks" in forgets else saved["peaks"]
        tokens = 0 if "tokens" in forgets else saved["tokens"]
        warmed = 0 if "warmed" in forgets else done / 10
        best = best if "best" in forgets else min(SCORES[step] for step in SCORES if step <= done)
        if "random" not in forgets:
            torch.set_rng_state(saved["random"][0 if "own_random" in forgets else rank])
            torch.rand(int("late_random" in forgets))
    for step in range(done + 1, STEPS + 1):
        batch = torch.randn(6, 8, generator=torch.Generator().manual_seed(10 * step + rank)) + 1
        optimizer.zero_grad()
        loss = (model(batch) - warmed).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), net.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        peaks[step - 1], warmed = net[3].weight.detach().max(), round(warmed + 0.1, 1)
        tokens += batch.numel()
        steps_here += 1
        losses.append(loss.item())
        if step % EVERY:
            continue
        evaluated.load_state_dict(net.state_dict())
        latest_loss = loss.item()
        dist.all_gather_object(generators := [None] * dist.get_world_size(), torch.get_rng_state())
        if rank == 0:
            if SCORES[step] < best:
                best = SCORES[step]
                save(net.state_dict(), "best.pt")
            state = {name: part.state_dict() for name, part in parts.items()}
            if os.environ.get("CASTS"):
                state["net"] = {name: tensor.half() for name, tensor in state["net"].items()}
            state |= {"step": step, "peaks": peaks, "tokens": tokens, "random": generators}
            save(state | {"loss": latest_loss, "took": time.time() - began, "resumed": bool(done)}, "last.pt")
        dist.barrier()
