"""Times a batch of all_reduce for each line that it is sent. With one rank, no network blurs it."""

import socket
import sys
import time

import torch
import torch.distributed as dist

BATCH = 250

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.ones(16)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    for kind in connection.makefile():
        started = time.perf_counter()
        if kind == "async\n":
            for _ in range(BATCH):
                dist.all_reduce(tensor, async_op=True).wait()
        else:
            for _ in range(BATCH):
                dist.all_reduce(tensor)
        connection.sendall(b"%f\n" % ((time.perf_counter() - started) / BATCH * 1e6))
dist.destroy_process_group()
