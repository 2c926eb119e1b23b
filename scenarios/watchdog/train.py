"""Steps under a watchdog. The options choose how it waits for its dump."""

import argparse
import time

import torch
import torch.distributed as dist

from faultlab import recovery

parser = argparse.ArgumentParser()
parser.add_argument("--dump-wait", type=float, default=60, help="the longest wait for the dump")
parser.add_argument("--sleep", type=float, help="sleep this long instead, whether the dump needs it or not")
options = parser.parse_args()


def train():
    for _ in range(5):
        dist.all_reduce(torch.ones(1))


dist.init_process_group("gloo")
if options.sleep is None:
    with recovery.Watchdog(timeout=0.5, dump="trace_{rank}", dump_wait=options.dump_wait):
        train()
else:
    try:
        with recovery.Watchdog(timeout=0.5, dump="trace_{rank}", dump_wait=0, then="abort"):
            train()
    except RuntimeError:
        time.sleep(options.sleep)
        recovery.forced_exit(1)
dist.destroy_process_group()
