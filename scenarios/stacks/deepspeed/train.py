"""ZeRO stage 1 on DeepSpeed's CPU accelerator. Started again, it resumes from the latest checkpoint."""

import os
from datetime import timedelta

import deepspeed
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 16,
    "zero_optimization": {"stage": 1},
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
}

deepspeed.init_distributed("gloo", timeout=timedelta(seconds=30))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
if os.path.exists("checkpoints/latest"):
    engine.load_checkpoint("checkpoints")

for step in range(engine.global_steps + 1, 7):
    data = torch.Generator().manual_seed(step * 1000 + engine.global_rank)
    engine.backward(engine(torch.randn(16, 32, generator=data)).square().mean())
    engine.step()
    if step % 2 == 0:
        engine.save_checkpoint("checkpoints")
torch.distributed.destroy_process_group()
