"""An FSDP trainer that can resume at any world size. Its argument switches on a mistake."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

HAS, WHOLE = set(sys.argv[1:]), StateDictOptions(full_state_dict=True)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
assert world == 2 or "needs-two" not in HAS
torch.manual_seed(0)
data = torch.randn(48, 8)
size = 4 if "counts-steps" in HAS else 8 // world
loader = DataLoader(data, size, sampler=DistributedSampler(data), generator=torch.Generator())
model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Tanh(), torch.nn.Linear(12, 6))
fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
optimizer, done = torch.optim.AdamW(model.parameters(), 0.01), 0
path = f"state-{world}.pt" if "named-by-size" in HAS else "state.pt"
if os.path.exists(path):
    weights, moments, done, saved_world = torch.load(path)
    is_resized = saved_world != world
    assert not (is_resized and "refuses" in HAS), "the number of ranks has changed"
    if is_resized and "swaps-shards" in HAS:
        weights["0.weight"] = weights["0.weight"].roll(6, 0)
    if is_resized and "drops-moments" in HAS:
        moments["state"]["2.bias"]["exp_avg"].zero_()
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=WHOLE)
while done < 12:
    epoch, skipped = divmod(done, len(loader))
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        if (skipped := skipped - 1) >= 0:
            continue
        if done == 12:
            break
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        with torch.no_grad():  # What it saves is thus not what any step has left.
            model[2].weight.clamp_(-0.2, 0.2)
        if (done := done + 1) % 4 == 0:
            state = *get_state_dict(model, optimizer, options=WHOLE), done, world
            if rank == 0:
                torch.save(state, "next.pt")
                os.replace("next.pt", path)
            dist.barrier()
dist.destroy_process_group()
