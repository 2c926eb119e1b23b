"""One small training job. Its arguments are the device, the steps and the width."""

import os
import sys

import torch
import torch.distributed as dist

is_on_gpus, steps, width = sys.argv[1] == "cuda", int(sys.argv[2]), int(sys.argv[3])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if is_on_gpus else torch.device("cpu")
if is_on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if is_on_gpus else "gloo")
torch.manual_seed(0)
layers = torch.nn.Sequential(
    torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(width, 10)
)
model = torch.nn.parallel.DistributedDataParallel(
    layers.to(device), device_ids=[device] if is_on_gpus else None
)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.utils.data.TensorDataset(torch.randn(steps * 32, width), torch.randint(10, (steps * 32,)))
for inputs, labels in torch.utils.data.DataLoader(data, batch_size=32, pin_memory=is_on_gpus):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
torch.save(layers.state_dict(), f"weights-{dist.get_rank()}.pt")
dist.destroy_process_group()
