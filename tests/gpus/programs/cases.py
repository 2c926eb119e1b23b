"""Runs each `case_` function of a program on this rank's GPU, and records what it raised."""

import os
import traceback
import warnings

import torch
import torch.distributed as dist

import faultlab

RANK = int(os.environ["RANK"])
GPU = torch.device("cuda", RANK)


def run_all(namespace):
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=GPU)
    warnings.simplefilter("error", UserWarning)
    for name, case in list(namespace.items()):
        if name.startswith("case_"):
            try:
                case()
                faultlab.record(name, "ok")
            except Exception:
                faultlab.record(name, traceback.format_exc())
    dist.destroy_process_group()
