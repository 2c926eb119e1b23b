"""Wrappers (taps) that report what a program does with torch. None keeps a group or store alive.

Keeps `torch.compile` from tracing the taps, as it would any Python that a compiled function calls.
"""

from __future__ import annotations

import functools
import sys

import torch.distributed as dist

from faultlab.c10d.taps import (
    aborts,
    groups,
    indirect_waits,
    operators,
    steps,
    stores,
    streams,
    unobserved,
    waits,
)


@functools.cache
def install() -> None:
    """Once in a process. A warm parent does it for all the ranks that it forks."""
    for module in (stores, groups, waits, indirect_waits, operators, steps, aborts, unobserved, streams):
        module.install()
    for base in (dist.Store, dist.Work, dist.ProcessGroup):
        unobserved.hide_taps(base)


COMPILER_RULES = "torch._dynamo.trace_rules"


def hide_from_compiler() -> None:
    """Call it once `COMPILER_RULES` has been imported."""
    sys.modules[COMPILER_RULES].add("faultlab")
