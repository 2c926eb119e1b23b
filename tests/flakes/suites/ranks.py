"""What the suites in this folder share. They know nothing of faultlab, and run from a copy."""

from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing as mp


def _in_a_group(rank, body, folder, timeout_s, args):
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    body(rank, folder, *args)
    dist.destroy_process_group()


def launch(body, folder, *args, timeout_s=60, method="fork"):
    """Calls `body(rank, folder, *args)` in two ranks."""
    mp.start_processes(_in_a_group, (body, folder, timeout_s, args), nprocs=2, start_method=method)
