"""Abort in pure Python, for builds whose C++ ABI is unknown.

When a recv times out, gloo closes all of the group's connections. That fails every operation whose transfer
has not begun, and every later one that names a peer.
"""

from contextlib import suppress
from datetime import timedelta
from inspect import unwrap
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = 0x7FAB0127


def close_connections(backend: Any) -> None:
    """Goes below the dispatcher, so that no observer takes this for the program's recv."""
    with suppress(RuntimeError):
        # From any source, as a recv from a peer that is gone already would fail without timing out.
        work = backend.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG)
        unwrap(dist.Work.wait)(work, timedelta(milliseconds=1))
