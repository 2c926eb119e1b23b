"""Wrappers (taps) that report what a program does with torch. None keeps a group or store alive."""

from __future__ import annotations

import functools

import torch.distributed as dist

from faultlab.c10d.taps import aborts, futures, groups, operators, steps, subclasses, unobserved, waits
from faultlab.c10d.taps.store import stores
from faultlab.c10d.taps.streams import issuing


@functools.cache
def install() -> None:
    """Once in a process. A warm parent does it for all the ranks that it forks."""
    for module in (stores, groups, waits, futures, operators, steps, aborts, unobserved, issuing):
        module.install()
    for base in (dist.Store, dist.Work, dist.ProcessGroup):
        subclasses.hide_taps(base)
