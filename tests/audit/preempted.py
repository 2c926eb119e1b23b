"""A job whose argument chooses what its SIGTERM handler does. Its weights change before its counter does."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

HANDLER = sys.argv[1]
told = []


def save():
    if dist.get_rank() == 0:
        torch.save(state, "state.tmp")
        os.replace("state.tmp", "state.pt")


def on_sigterm(*_):
    told.append(True)
    if HANDLER == "barrier":
        dist.barrier()  # barrier
    if HANDLER in ("barrier", "saves"):
        save()  # saves
        os._exit(143)
    if HANDLER == "raises":
        sys.exit(143)  # raises


signal.signal(signal.SIGTERM, on_sigterm)
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
state = torch.load("state.pt") if os.path.exists("state.pt") else {"step": 0, "weights": torch.ones(2)}
try:
    while state["step"] < 6 and not told:
        state["weights"] += 1
        dist.all_reduce(state["weights"])
        state["step"] += 1
        if state["step"] % 2 == 0:
            save()
finally:
    if HANDLER in ("raises", "flag") and told:
        dist.barrier()
        save()
dist.destroy_process_group()
sys.exit(143 if told else 0)
