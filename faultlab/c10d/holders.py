"""Says what still holds a process group or a store, in the program's own names.

The search runs forwards from named places. Searching backwards with `gc.get_referrers` would miss frozen
objects, running frames, and the tuples and dicts that the collector no longer tracks.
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

_MAX_HOLDERS = 8
_MAX_OBJECTS = 200_000
_MAX_ITEMS = 1_000  # of one container: a data set is not worth walking
_PROGRAM_DEPTH = 8
_LIBRARY_DEPTH = 1
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})

# By name, so that nothing is imported for the search. Subclasses count.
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
    path: str  # an expression, such as `trainer.model`
    where: str  # a sentence's end, with {} for the path
    depth: int  # how much further to look
    caught: str = ""  # the exception that the path has passed through
    drop: Callable[[], object] | None = None  # empties this place


def holders() -> list[str]:
    """What holds a group or store now, in words. It may miss holders, such as those in C++."""
    if registered := _registered():
        return registered
    kinds = _KindOfType()
    # A module's functions share one default, and an exception's frames one group: say each once.
    found = dict.fromkeys(
        f"{place.caught or kinds[type(place.value)]} ({place.where.replace('{}', place.path)})"
        for place in _search(_roots(), kinds)
    )
    return list(found)[:_MAX_HOLDERS] or sorted(
        {f"{kind} (in a cache or a cycle)" for kind in _unnamed(kinds)}
    )


def release() -> None:
    """Drops the references to groups and stores in globals, attributes, containers and default arguments.

    This breaks the program, so it is only for a process that is about to exit.
    """
    for place in _search(_roots(), _KindOfType()):
        if place.drop is not None:
            place.drop()


def _registered() -> list[str]:
    count = len(c10d._world.pg_map)
    if not count:
        return []
    groups = "the default group" if count == 1 else f"the default group and {count - 1} more"
    return [f"torch's registry (destroy_process_group() has not removed {groups})"]


class _KindOfType(dict[type, str]):
    def __missing__(self, cls: type) -> str:
        names = (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
        self[cls] = kind = next((_KINDS[name] for name in names if name in _KINDS), "")
        return kind


def _unnamed(kinds: _KindOfType) -> Iterator[str]:
    return filter(None, (kinds[cls] for cls in set(map(type, gc.get_objects()))))


def _roots() -> Iterator[_Place]:
    """The program's own places first, so that they get to name what a library holds too."""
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
        return {}  # a module's or a class's namespace
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict:
        snapshot.clear()  # before Python 3.13 the frame keeps this copy, which would outlive a `del`
    return variables


def _search(roots: Iterable[_Place], kinds: _KindOfType) -> Iterator[_Place]:
    queue = deque(root for root in roots if type(root.value) not in _ATOMS)
    seen: dict[int, object] = {}  # holds each object, so that no id is used twice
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
    """What `value` holds and how to drop each part, read without running any of the program's code."""
    cls = type(value)
    if cls in (list, tuple, set, frozenset, deque):
        for index, held in enumerate(list(islice(value, _MAX_ITEMS))):
            if type(held) not in _ATOMS:
                yield f"[{index}]", held, getattr(value, "clear", None)
        return
    is_dict = issubclass(cls, dict)
    entries = value if is_dict else _attributes(value) if with_attributes else {}
    for key, held in list(islice(dict.items(entries), _MAX_ITEMS)):
        if type(held) not in _ATOMS:
            step = f".{key}" if not is_dict else f"[{key!r}]" if type(key) in _ATOMS else "[...]"
            yield step, held, partial(dict.__setitem__, entries, key, None)


def _attributes(value: object) -> dict[str, object]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}
