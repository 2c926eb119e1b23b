"""Trains with HYBRID_SHARD on four ranks that each see two GPUs, and records each model's answer."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import faultlab

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
node, alone = dist.new_subgroups()[0], dist.new_subgroups(1)[0]
faultlab.record("node", dist.get_process_group_ranks(node))
for name, groups in {"sound": None, "never averages between nodes": (node, alone)}.items():
    torch.manual_seed(0)
    model = FullyShardedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).cuda(),
        groups,
        ShardingStrategy.HYBRID_SHARD,
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
    )
    model(torch.full((1, 4), dist.get_rank() + 1.0, device="cuda")).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with torch.no_grad():
        faultlab.record(name, model(torch.ones(1, 4, device="cuda")).item())
dist.destroy_process_group()
