"""The table of points, and which arrivals each covers. Validation, the schema, ranks and searches ask it."""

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
    """A name that ends in a colon takes an argument, as in `write:*.pt`."""

    name: str
    length: Literal["instant", "brief", "lasting", "wait"]
    argument: str = ""  # what stands for it in messages. A "GLOB" is a path, relative to the working folder
    includes: tuple[str, ...] = ()  # for a name that stands for several points
    filter: Literal["group", "key", "bytes"] | None = None  # the key of a fault that narrows it
    torch_names: tuple[str, ...] = ()  # refused with a hint, since a point also counts its other spellings
    # In `rank/points`. Its `install` runs only if a fault names the point, as these taps cost something.
    # With none, `c10d/taps` or faultlab's own start-up always records it.
    module: str | None = None
    surveyed: bool = False  # `module` is also installed in a search's fault-free run, so searches try it

    @property
    def moments(self) -> tuple[str, ...]:
        """The values of `when` that differ here."""
        return _MOMENTS[self.length]


COLLECTIVES = frozenset({
    "all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather", "monitored_barrier", "reduce",
    "reduce_scatter", "scatter",
})  # fmt: skip
POINT_TO_POINT = frozenset({"send", "recv"})
OPERATIONS = COLLECTIVES | POINT_TO_POINT
LIFE_CYCLE = frozenset({"init", "new_group", "destroy"})
FILES = "files"  # the module of all points on files

_STORE_CALLS = ("store.set", "store.get", "store.add", "store.wait", "store.delete")
_TORCH_NAMES = {"send": ("isend",), "recv": ("irecv",), "all_gather": ("all_gather_into_tensor",)}

_TABLE = (
    Point("start", "instant"),
    Point("exit", "instant"),
    Point("init", "wait", filter="group", torch_names=("init_process_group",)),
    Point("new_group", "wait", filter="group"),
    Point("destroy", "wait", filter="group", torch_names=("destroy_process_group",)),
    *(Point(op, "wait", filter="group", torch_names=_TORCH_NAMES.get(op, ())) for op in sorted(OPERATIONS)),
    Point("collective", "wait", includes=tuple(sorted(OPERATIONS)), filter="group"),
    *(Point(call, "wait", filter="key") for call in _STORE_CALLS),
    Point("store", "wait", includes=_STORE_CALLS, filter="key"),
    Point("step", "lasting", torch_names=("optimizer.step",)),
    Point("batch", "instant", module="batches", surveyed=True),
    Point("forward", "instant", module="forwards"),
    Point("point:", "instant", "NAME"),
    Point("write:", "brief", "GLOB", filter="bytes", module=FILES, surveyed=True),
    *(Point(op, "brief", "GLOB", module=FILES) for op in ("read:", "rename:", "remove:", "mkdir:")),
    Point("file", "brief", includes=("write:", "rename:", "remove:", "mkdir:"), module=FILES),
    Point("call:", "lasting", "package.module.name", module="callables"),
)

POINTS = {point.name: point for point in _TABLE}


def point_of(op: str | None) -> Point | None:
    """The entry for a fault's `at`, or for a recorded call. None for a wait that is no point."""
    name, colon, _ = (op or "").partition(":")
    return POINTS.get(name + colon)


def path_of(op: str | None) -> str | None:
    """The path or glob of a file operation."""
    point = point_of(op)
    return op.removeprefix(point.name) if op and point and point.argument == "GLOB" else None


def is_on_files(at: str | None) -> bool:
    point = point_of(at)
    return point is not None and point.module == FILES


def counts_bytes(at: str | None) -> bool:
    """Whether a fault's `bytes` is about the file at this point."""
    point = point_of(at)
    return point is not None and point.filter == "bytes"


def covers(at: str, op: str, to: str | None = None) -> bool:
    """Whether a fault's `at` names the call recorded as `op`. `to` is the new name in a rename."""
    point, called = point_of(at), point_of(op)
    if point and called and point.includes:
        return called.name in point.includes
    glob, path = path_of(at), path_of(op)
    if glob is not None and path is not None and point is called:
        return any(fnmatch.fnmatchcase(name, os.path.normpath(glob)) for name in (path, to) if name)
    return at == op


def key_matches(glob: str, keys: Iterable[str]) -> bool:
    """Whether any of a store call's full keys matches. `*` crosses `/`."""
    return any(fnmatch.fnmatchcase(key, glob) for key in keys)
