"""Leaves by force, with an operation queued on each of two groups."""

import job
import torch.distributed as dist

import faultlab

ones = job.start(30)
groups = [dist.group.WORLD, dist.new_group()]
for group in groups:
    dist.all_reduce(ones, group=group)
job.synchronize()
faultlab.point("connected")
for group in groups:
    dist.all_reduce(ones, group=group)
faultlab.recovery.forced_exit(3)
