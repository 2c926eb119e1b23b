"""Two pipeline stages, each split over two ranks by tensor parallelism, with distributed checkpoints."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def train(steps):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "tp"))
    index = mesh["pp"].get_local_rank()
    torch.manual_seed(index)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def state():
        return {
            f"stage{index}": dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        }

    done = max((int(path.parent.name) for path in Path("checkpoints").glob("*/.metadata")), default=0)
    if done:
        dcp.load(loaded := state(), checkpoint_id=f"checkpoints/{done}")
        own = loaded[f"stage{index}"]
        set_state_dict(model, optimizer, model_state_dict=own["model"], optim_state_dict=own["optimizer"])

    for step in range(done + 1, steps + 1):
        batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(step))
        if index == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch)
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            dcp.save(state(), checkpoint_id=f"checkpoints/{step}")


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(steps=6)
    dist.destroy_process_group()
