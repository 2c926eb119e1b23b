"""Trains with DDP, and resumes. Its one bug is that it overwrites its only checkpoint in place."""

import os

import job
import torch
import torch._dynamo  # DDP would, and the ranks may take unequally long for it
import torch.distributed as dist

ones = job.start(3)
torch.manual_seed(0)
model = torch.nn.Linear(4, 4).to(job.DEVICE)
done = 0
if os.path.exists("state.pt"):
    weights, done = torch.load("state.pt", map_location=job.DEVICE)
    model.load_state_dict(weights)
wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(done, 3):
    optimizer.zero_grad()
    wrapped(ones * (step + job.RANK)).square().sum().backward()
    optimizer.step()
    job.synchronize()
    if job.RANK == 0:
        torch.save((model.state_dict(), step + 1), "state.pt")
dist.barrier()
del wrapped
dist.destroy_process_group()
