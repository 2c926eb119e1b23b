"""The table of points, and the rules for which calls each point covers.

Validation, the schema, the ranks and the searches all read this table, so a new point needs only an entry.
"""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_MOMENTS = {
    "instant": ("before",),
    "brief": ("before", "after"),
    "lasting": ("before", "during", "after"),
    "wait": ("before", "during", "blocked", "after"),
}


@dataclass(frozen=True)
class Point:
    """A place where a fault can fire. A name that ends in a colon takes an argument, as in `write:*.pt`."""

    name: str
    length: Literal["instant", "brief", "lasting", "wait"]
    argument: str = ""  # its placeholder in messages. A "GLOB" is relative to the working folder.
    includes: tuple[str, ...] = ()  # the points that this name stands for, if there are several
    filter: Literal["group", "key", "bytes"] | None = None  # the fault's key that can narrow this point
    torch_names: tuple[str, ...] = ()  # torch's other names for it, which validation refuses with a hint
    # The module in `rank/points` that observes it. That has a cost, so its `install` runs only if a fault
    # names the point. A point with no module is always recorded, by `c10d/taps` or by faultlab's start-up.
    module: str | None = None
    surveyed: bool = False  # A search's fault-free run installs `module` too, so searches try this point.

    @property
    def moments(self) -> tuple[str, ...]:
        """The values of `when` that mean different things at this point."""
        return _MOMENTS[self.length]


COLLECTIVES = frozenset({
    "all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather", "monitored_barrier", "reduce",
    "reduce_scatter", "scatter",
})  # fmt: skip
POINT_TO_POINT = frozenset({"send", "recv"})
OPERATIONS = COLLECTIVES | POINT_TO_POINT
CREATIONS = frozenset({"init", "new_group", "reconfigure"})  # The members of a group meet in these.
LIFE_CYCLE = CREATIONS | {"destroy"}
BUILD_GROUP = "build_group"  # The program builds a ProcessGroupGloo by hand.
FILES = "files"  # the module of all points on files

_STORE_CALLS = ("store.set", "store.get", "store.add", "store.wait", "store.delete")
_TORCH_NAMES = {
    "send": ("isend",),
    "recv": ("irecv",),
    "all_gather": ("all_gather_into_tensor", "all_gather_single"),
    "reduce_scatter": ("reduce_scatter_tensor", "reduce_scatter_single"),
    "gather": ("gather_single",),
}

_TABLE = (
    Point("start", "instant"),
    Point("exit", "instant"),
    Point("init", "wait", filter="group", torch_names=("init_process_group",)),
    Point("new_group", "wait", filter="group"),
    Point(BUILD_GROUP, "lasting"),
    Point("reconfigure", "wait", filter="group", torch_names=("_reconfigure",)),
    Point("destroy", "wait", filter="group", torch_names=("destroy_process_group",)),
    *(Point(op, "wait", filter="group", torch_names=_TORCH_NAMES.get(op, ())) for op in sorted(OPERATIONS)),
    Point("collective", "wait", includes=tuple(sorted(OPERATIONS)), filter="group"),
    *(Point(call, "wait", filter="key") for call in _STORE_CALLS),
    Point("store", "wait", includes=_STORE_CALLS, filter="key"),
    Point("step", "lasting", torch_names=("optimizer.step",)),
    Point("batch", "instant", module="training_loop", surveyed=True),
    Point("forward", "instant", module="training_loop"),
    Point("point:", "instant", "NAME"),
    Point("write:", "brief", "GLOB", filter="bytes", module=FILES, surveyed=True),
    *(Point(op, "brief", "GLOB", module=FILES) for op in ("read:", "rename:", "remove:", "mkdir:")),
    Point("file", "brief", includes=("write:", "rename:", "remove:", "mkdir:"), module=FILES),
    Point("call:", "lasting", "package.module.name", module="callables"),
)

POINTS = {point.name: point for point in _TABLE}


def point_of(op: str | None) -> Point | None:
    """Return the entry for a fault's `at` or for a recorded call, or None if the call is not a point."""
    name, colon, _ = (op or "").partition(":")
    return POINTS.get(name + colon)


def path_of(op: str | None) -> str | None:
    """Return the path or glob of a file operation, or None for any other point."""
    point = point_of(op)
    return op.removeprefix(point.name) if op and point and point.argument == "GLOB" else None


def is_on_files(at: str | None) -> bool:
    point = point_of(at)
    return point is not None and point.module == FILES


def counts_bytes(at: str | None) -> bool:
    """Return whether a fault's `bytes` counts the bytes of a file at this point."""
    point = point_of(at)
    return point is not None and point.filter == "bytes"


def covers(at: str, op: str, to: str | None = None) -> bool:
    """Return whether a fault's `at` names the call recorded as `op`. `to` is the new name in a rename."""
    point, called = point_of(at), point_of(op)
    if point and called and point.includes:
        return called.name in point.includes
    glob, path = path_of(at), path_of(op)
    if glob is not None and path is not None and point is called:
        return any(fnmatch.fnmatchcase(name, os.path.normpath(glob)) for name in (path, to) if name)
    return at == op


def key_matches(glob: str, keys: Iterable[str]) -> bool:
    """Return whether any of a store call's full keys matches the glob, in which `*` also matches `/`."""
    return any(fnmatch.fnmatchcase(key, glob) for key in keys)
