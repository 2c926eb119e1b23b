"""Prints whether a store's file is there after destroy, and after the one thing that was kept is dropped."""

import json
import os

import torch
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
KEEPERS = {
    "nothing": lambda store: None,
    "store": lambda store: store,
    "prefix": lambda store: dist.PrefixStore("mine", store),
    "group": lambda store: dist.group.WORLD,
    "backend": lambda store: dist.group.WORLD._get_backend(torch.device("cpu")),
    "subgroup": lambda store: dist.new_group([0]),
    "work": lambda store: dist.all_reduce(torch.ones(1), async_op=True),
}

seen = {}
for name, keep in KEEPERS.items():
    store = dist.FileStore(name, 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    kept = keep(store)
    dist.barrier()
    del store
    dist.destroy_process_group()
    seen[name] = [os.path.exists(name)]
    del kept
    seen[name].append(os.path.exists(name))
print(json.dumps(seen))
