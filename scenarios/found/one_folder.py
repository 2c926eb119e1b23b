"""Saves a distributed checkpoint to one folder at each step. Started again, it says which step it loaded."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
state = {"weights": distribute_tensor(torch.zeros(8), mesh, [Shard(0)])}
if Path("checkpoint/.metadata").exists():
    dcp.load(state, checkpoint_id="checkpoint")
    print(f"loaded step {state['weights'].to_local()[0]:.0f}")
else:
    for step in (1, 2):
        state["weights"].to_local().fill_(step)
        dcp.save(state, checkpoint_id="checkpoint")
dist.destroy_process_group()
