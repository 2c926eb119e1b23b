"""One all_reduce, with no error handling."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
try:
    dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
