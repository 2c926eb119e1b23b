"""Imports all that faultlab patches, and records the names that it did not find."""

import contextlib
import importlib

import torch.distributed as dist

import faultlab
from faultlab.observe import tap
from faultlab.rank.startup import imports

dist.init_process_group("nccl")
for name in list(imports._waiting):
    with contextlib.suppress(ModuleNotFoundError):  # an optional package, such as Triton
        importlib.import_module(name)
faultlab.record("missing", sorted(tap.missing))
faultlab.record("not imported", sorted(imports._waiting))
dist.destroy_process_group()
