"""The names of points, and which arrivals each name covers."""

from __future__ import annotations

import fnmatch
import os

COLLECTIVES = frozenset(
    {
        "all_gather",
        "all_reduce",
        "all_to_all",
        "barrier",
        "broadcast",
        "gather",
        "monitored_barrier",
        "reduce",
        "reduce_scatter",
        "scatter",
    }
)
POINT_TO_POINT = frozenset({"send", "recv"})
OPERATIONS = COLLECTIVES | POINT_TO_POINT
LIFE_CYCLE = frozenset({"init", "new_group", "destroy"})


def covers(point: str, op: str) -> bool:
    """Whether a fault's `at` names the call recorded as `op`."""
    if point == "collective":
        return op in OPERATIONS
    if point == "store":
        return op.startswith("store.")
    if point.startswith("write:") and op.startswith("write:"):
        return fnmatch.fnmatchcase(op[6:], os.path.normpath(point[6:]))
    return point == op


def key_matches(glob: str, keys: tuple[str, ...] | list[str]) -> bool:
    """Whether any of a store call's full keys matches. `*` crosses `/`."""
    return any(fnmatch.fnmatchcase(key, glob) for key in keys)
