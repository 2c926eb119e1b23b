"""An ordinary DDP job that saves as it goes, and resumes. It has two bugs that no normal run shows."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(minutes=2))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

done = 0
if os.path.exists("state.pt"):
    state = torch.load("state.pt")
    model.load_state_dict(state["model"])
    done = state["step"]

for step in range(done + 1, 9):
    batch = torch.randn(4, 16, generator=torch.Generator().manual_seed(step * 100 + dist.get_rank()))
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if step % 2 == 0 and dist.get_rank() == 0:
        state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, "state.pt")
dist.destroy_process_group()
