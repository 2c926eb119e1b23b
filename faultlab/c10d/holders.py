"""Finds what still holds a process group or a store, and describes it with the program's own names.

The search runs forwards, breadth first, from the places that have names: local variables, globals and the
exceptions that are being handled. Searching backwards with `gc.get_referrers` would miss frozen objects,
running frames, and the tuples and dicts that the collector no longer tracks.
"""

import gc
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from faultlab.observe import sites

_MAX_HOLDERS = 8  # A longer list would not be read.
_MAX_OBJECTS = 200_000  # This bounds the time that the search adds to an exit.
_MAX_ITEMS = 1_000  # A larger container is likely a data set, which is not worth walking.
_PROGRAM_DEPTH = 8
_LIBRARY_DEPTH = 1  # Libraries have too many globals to search them deeply.
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})

# Classes are given by name, so that the search imports nothing. Subclasses count too.
_KINDS = {
    "torch.distributed.distributed_c10d.ProcessGroup": "a process group",
    "torch._C._distributed_c10d.Backend": "a group's backend",
    "torch.distributed.distributed_c10d.Work": "a Work",
    "torch.distributed.distributed_c10d.Store": "a store",
    "torch.nn.parallel.distributed.DistributedDataParallel": "a DDP module",
    "torch.distributed.device_mesh.DeviceMesh": "a DeviceMesh",
    "torch.distributed.fsdp.FSDPModule": "an FSDP module",
}


class _Place(NamedTuple):
    value: Any
    path: str  # An expression such as `trainer.model`.
    where: str  # The end of a sentence, with {} in place of the path.
    depth: int  # How many more steps the search may take from here.
    caught: str = ""  # The exception that the path has passed through, if any.
    drop: Callable[[], object] | None = None  # Calling this empties the place.


def holders() -> list[str]:
    """Describe what holds a group or a store now. Some holders are missed, such as those in C++."""
    if count := len(c10d._world.pg_map):
        groups = "the default group" if count == 1 else f"the default group and {count - 1} more"
        return [f"torch's registry (destroy_process_group() has not removed {groups})"]
    kinds = _KindOfType()
    # A module's functions share one default, and an exception's frames one group, so duplicates are dropped.
    found = dict.fromkeys(
        f"{place.caught or kinds[type(place.value)]} ({place.where.replace('{}', place.path)})"
        for place in _search(_roots(), kinds)
    )
    if found:
        return list(found)[:_MAX_HOLDERS]
    unnamed = {kinds[cls] for cls in set(map(type, gc.get_objects()))}
    return sorted(f"{kind} (in a cache or a cycle)" for kind in unnamed if kind)


def release() -> None:
    """Drop the references to groups and stores in globals, attributes, containers and default arguments.

    This breaks the program, so it is only for a process that is about to exit.
    """
    for place in _search(_roots(), _KindOfType()):
        if place.drop is not None:
            place.drop()


class _KindOfType(dict[type, str]):
    def __missing__(self, cls: type) -> str:
        names = (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
        self[cls] = kind = next((_KINDS[name] for name in names if name in _KINDS), "")
        return kind


def _roots() -> Iterator[_Place]:
    """Yield the places to search from. The program's come first, so that its names are preferred."""
    for frame in sys._current_frames().values():
        for outer in _stack(frame):
            if outer.f_code.co_flags & inspect.CO_OPTIMIZED and not _is_ours(outer.f_globals):
                where = f"variable `{{}}` of {outer.f_code.co_name}(), {_line(outer)}"
                yield from (_Place(v, name, where, _PROGRAM_DEPTH) for name, v in _locals(outer).items())
    modules = {id(m): vars(m) for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)}
    for namespace in sorted(modules.values(), key=_is_library):
        if not _is_ours(namespace):
            name = namespace.get("__name__")
            depth = _LIBRARY_DEPTH if _is_library(namespace) and name != "sys" else _PROGRAM_DEPTH
            where = f"global `{{}}` of {name}"
            for key, value in list(namespace.items()):
                yield _Place(value, key, where, depth, drop=partial(namespace.__setitem__, key, None))
    for handled in sys._current_exceptions().values():
        error = handled[1] if isinstance(handled, tuple) else handled
        yield _Place(error, "", "still being handled", _PROGRAM_DEPTH)


def _is_library(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    return namespace.get("__name__") != "__main__" and (not isinstance(file, str) or not sites.is_users(file))


def _is_ours(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("faultlab.")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


def _locals(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # This is the namespace of a module or a class.
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict:
        snapshot.clear()  # Before Python 3.13 the frame keeps this copy, which would outlive a `del`.
    return variables


def _search(roots: Iterable[_Place], kinds: _KindOfType) -> Iterator[_Place]:
    queue = deque(root for root in roots if type(root.value) not in _ATOMS)
    seen: dict[int, object] = {}  # Holding each object keeps its id from being reused.
    while queue and len(seen) < _MAX_OBJECTS:
        place = queue.popleft()
        if kinds[type(place.value)]:
            yield place
        elif place.depth and id(place.value) not in seen:
            seen[id(place.value)] = place.value
            queue.extend(_children(place))


def _children(place: _Place) -> Iterator[_Place]:
    value, cls = place.value, type(place.value)
    if cls is FunctionType:
        for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
            if type(default) is dist.ProcessGroup:
                where = f"in {value.__module__}, bound when that function was defined"
                yield _Place(default, "", where, 0, "a default argument", partial(_drop_defaults, value))
    elif issubclass(cls, BaseException):
        caught = place.caught or f"a caught {cls.__name__}, through its traceback"
        for held in (*_traceback_values(value.__traceback__), value.__cause__, value.__context__):
            yield place._replace(
                value=held, depth=place.depth - 1, caught=caught, drop=partial(value.with_traceback, None)
            )
    elif not issubclass(cls, ModuleType):
        for step, held, drop in _parts(value, with_attributes=place.depth > _LIBRARY_DEPTH):
            path = place.path if place.caught else place.path + step
            yield _Place(held, path, place.where, place.depth - 1, place.caught, drop or place.drop)


def _drop_defaults(function: FunctionType) -> None:
    def kept(default: object) -> object:
        return None if type(default) is dist.ProcessGroup else default

    function.__defaults__ = tuple(map(kept, function.__defaults__ or ()))
    function.__kwdefaults__ = {name: kept(value) for name, value in (function.__kwdefaults__ or {}).items()}


def _traceback_values(traceback: TracebackType | None) -> Iterator[object]:
    while traceback is not None:
        yield from _locals(traceback.tb_frame).values()
        traceback = traceback.tb_next


def _parts(value: Any, *, with_attributes: bool) -> Iterator[tuple[str, object, Callable[[], object] | None]]:
    """Yield each part of `value`, with its path and a way to drop it. None of the program's code runs."""
    cls = type(value)
    if cls in (list, tuple, set, frozenset, deque):
        for index, held in enumerate(list(islice(value, _MAX_ITEMS))):
            if type(held) not in _ATOMS:
                yield f"[{index}]", held, getattr(value, "clear", None)
        return
    is_dict = issubclass(cls, dict)
    if not (is_dict or with_attributes):
        return
    entries = value if is_dict else _attributes(value)
    for key, held in list(islice(dict.items(entries), _MAX_ITEMS)):
        if type(held) not in _ATOMS:
            subscript = f"[{key!r}]" if type(key) in _ATOMS else "[...]"
            yield subscript if is_dict else f".{key}", held, partial(dict.__setitem__, entries, key, None)


def _attributes(value: object) -> dict[str, object]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}
