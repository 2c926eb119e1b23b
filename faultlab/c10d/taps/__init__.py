"""Taps: wrappers that report to the observer what a program does with torch.

An operation is caught at torch's dispatcher (`operators`), and followed until the program has waited for it
(`waits`, `indirect_waits`) or a CUDA stream has got past it (`streams`). `groups`, `stores` and `steps` tap
the other calls. No tap keeps a group or a store alive.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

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

COMPILER_RULES = "torch._dynamo.trace_rules"


@functools.cache
def install(digest_of: Callable[..., str]) -> None:
    """Install the taps, once in a process. A warm parent does this for all the ranks that it forks."""
    for module in (stores, groups, waits, indirect_waits, operators, aborts, unobserved, streams):
        module.install()
    steps.install(digest_of)
    for base in (dist.Store, dist.Work, dist.ProcessGroup):
        unobserved.hide_taps(base)


def hide_from_compiler() -> None:
    """Keep `torch.compile` from tracing the taps. Call this once `COMPILER_RULES` has been imported.

    The program's own code is still compiled when a tap calls it.
    """
    sys.modules[COMPILER_RULES].add("faultlab")
