"""Finds the numbers, tensors and generators that the program can reach from its stack, and names each.

Nothing of the program's is called: the search reads fields and plain containers, and never a property or
`state_dict`. It leaves out the private fields of libraries, and all of torch's own objects but those which
hold training state. It goes outwards from the variables one level at a time, so each object gets its shortest
name, and a limit on the search drops only what lies deepest.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from faultlab.grouping import by_key
from faultlab.observe import sites
from faultlab.observe.sites import Code
from faultlab.protocol.variables import GROUPS, Kind, last_part
from faultlab.training.recording import assignments

# These bound the time that a search takes.
_MOST_VALUES = 4000
_MOST_ITEMS = 256
_LONGEST_LIST = 16  # A longer list is data, or a log.
_DEEPEST = 5

_NUMBERS = (int, float, type(None), numpy.integer, numpy.floating)
_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_SCALER_FIELDS = ("_scale", "_growth_tracker")
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_INERT = (str, bytes, type, ModuleType, FunctionType, BuiltinFunctionType)
_OPTIMIZED = object()
_OWN_REFERENCES = 3  # to a frame's `f_locals`: the frame's, our variable's, and that of `getrefcount`


class Found(NamedTuple):
    name: str
    kind: Kind
    value: Any  # a number, a generator, or a list of tensors


class _Place(NamedTuple):
    name: str
    value: Any
    kind: Kind = "number"  # what it is, should it be a number
    depth: int = 0


def search(
    frame: FrameType | None, optimized: set[int], groups: Sequence[dict[str, Any]] = ()
) -> Iterator[Found]:
    """Search an optimizer's `groups`, and then from `frame` outwards. The `optimized` ids are left out."""
    waiting, seen, files = deque[_Place](), set[int](), dict[str, None]()
    waiting.extend(_Place(f"{GROUPS}{n}", group) for n, group in enumerate(groups[:_LONGEST_LIST]))
    for each in _frames(frame):
        waiting.extend(_variables_of(each, seen))
        if sites.is_users(each.f_code.co_filename):
            files[each.f_code.co_filename] = None
    found: list[Found] = []
    for _ in range(_MOST_VALUES):
        if not waiting:
            break
        place = waiting.popleft()
        # An object may be half built, or be changed by another thread, and the program's step must not fail.
        with contextlib.suppress(Exception):
            if leaf := _as_leaf(place, optimized):
                found += [leaf] if leaf.value is not _OPTIMIZED else []
            elif id(place.value) not in seen and place.depth < _DEEPEST:
                seen.add(id(place.value))
                if issubclass(type(place.value), torch.nn.Module):
                    found += _module_tensors(place.name, place.value, optimized, seen)
                if sites.is_users(file := _file_of(type(place.value))):
                    files[file] = None
                waiting.extend(_inside(place))
    kinds = {name: kind for file in files for name, kind in assignments.kinds_in(file).items()}
    for item in found:
        yield item._replace(kind=kinds.get(last_part(item.name), "number")) if item.kind == "number" else item


def _as_leaf(place: _Place, optimized: set[int]) -> Found | None:
    """Return a number, a generator or a group of tensors, or None for anything else."""
    value, kind = place.value, type(place.value)
    if issubclass(kind, _NUMBERS) or (issubclass(kind, torch.Tensor) and _is_scalar(value)):
        return Found(place.name, place.kind, _OPTIMIZED if id(value) in optimized else value)
    if issubclass(kind, _GENERATORS):
        return Found(place.name, "generator", value)
    if tensors := _tensors_in(value):
        return Found(place.name, "tensor", [t for t in tensors if id(t) not in optimized] or _OPTIMIZED)
    return None


def _frames(frame: FrameType | None) -> list[FrameType]:
    """Return the user's frames from the outermost inwards, and then those of libraries other than torch."""
    frames = []
    while frame:
        file = frame.f_code.co_filename
        if sites.kind_of(file) in (Code.USER, Code.LIBRARY) and sites.package_of(file) != "torch":
            frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    return sorted(frames, key=lambda frame: not sites.is_users(frame.f_code.co_filename))


def _variables_of(frame: FrameType, seen: set[int]) -> Iterator[_Place]:
    """Yield a frame's variables as "FUNCTION:NAME", and the globals of the user's modules."""
    code = frame.f_code
    if sites.is_users(code.co_filename) and id(frame.f_globals) not in seen:
        seen.add(id(frame.f_globals))
        module = frame.f_globals.get("__name__", "")
        prefix = "" if module in ("__main__", "__mp_main__") else f"{module}:"
        yield from (_Place(f"{prefix}{name}", value) for name, value in _items(frame.f_globals))
    # Before Python 3.13, `f_locals` fills a dict that the frame keeps, and that `locals()` returns too.
    is_kept = sys.version_info < (3, 13)
    if code.co_flags & inspect.CO_OPTIMIZED and not (is_kept and "locals" in code.co_names):
        local = frame.f_locals
        yield from [_Place(f"{code.co_name}:{name}", value) for name, value in _items(dict(local))]
        # The copy would keep alive whatever the function deletes later. It stays if the program holds it too,
        # as after `vars()`, and so does what `exec` has put into it.
        if is_kept and sys.getrefcount(local) <= _OWN_REFERENCES:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                local.pop(name, None)


def _items(mapping: dict[Any, Any]) -> list[tuple[str | int, Any]]:
    """Return the items that may hold state. `list` copies them in one step, whatever other threads do."""
    items = list(itertools.islice(dict.items(mapping), _MOST_VALUES))
    useful = (
        (key, value)
        for key, value in items
        if type(key) in (str, int) and not str(key).startswith("__") and not issubclass(type(value), _INERT)
    )
    return list(itertools.islice(useful, _MOST_ITEMS))


def _is_scalar(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel() == 1


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Return a tensor, or the tensors in a container that holds nothing else."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return [value]
    if kind is numpy.ndarray and value.dtype.kind in "if" and value.flags.writeable and value.flags.carray:
        return [torch.from_numpy(value)] if value.dtype.isnative and value.itemsize <= 8 else []
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.values(value), _MOST_VALUES))
    else:
        items = value[:_MOST_VALUES] if kind in (list, tuple) else []
    is_uniform = all(issubclass(type(item), torch.Tensor) for item in items)
    return items if is_uniform and not all(map(_is_scalar, items)) else []


def _file_of(kind: type) -> str:
    module = sys.modules.get(kind.__module__)
    # The class of a function that was sent to a rank is the user's, although its module has no file.
    default = "<stdin>" if kind.__module__ == "__main__" else "<frozen >"
    return (vars(module).get("__file__") if module else None) or default


def _fields(value: object) -> dict[str, Any]:
    """Return what an object has in its `__dict__` and its slots."""
    fields: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        fields.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    fields[name] = slot.__get__(value)
    return fields


def _inside(place: _Place) -> Iterator[_Place]:
    """Yield the items of a container, or the fields of an object."""
    value, kind = place.value, type(place.value)
    fields, holds = _fields(value), place.kind
    items: list[tuple[str | int, Any]] = []
    if issubclass(kind, dict):
        items = _items(value)
    elif kind in (list, tuple, deque):
        items = list(enumerate(list(value))) if len(value) <= _LONGEST_LIST else []
    elif issubclass(kind, torch.amp.GradScaler):
        items, holds = [(name, fields.get(name)) for name in _SCALER_FIELDS], "scaler"
    elif issubclass(kind, LRScheduler):
        is_custom = sites.package_of(_file_of(kind)) != "torch" or "lr_lambdas" in fields
        items = [item for item in _items(fields) if item[0] != "optimizer"]
        holds = "custom schedule" if is_custom else "schedule"
    elif issubclass(kind, torch.optim.Optimizer) and "param_groups" in fields:
        items = [item for item in _own_fields(value) if item[0] not in ("state", "defaults", "param_groups")]
        holds = "number"
    elif issubclass(kind, torch.nn.Module):
        holds = "number"
        for name, module in torch.nn.Module.named_modules(value):
            own = (item for item in _own_fields(module) if item[0] not in _MODULE_FIELDS)
            items += [(f"{name}.{key}" if name else key, item) for key, item in own]
    else:
        items = _own_fields(value)
        holds = "position" if hasattr(kind, "__iter__") or hasattr(kind, "__getitem__") else "number"
    return (_Place(f"{place.name}.{key}", item, holds, place.depth + 1) for key, item in items)


def _own_fields(value: object) -> list[tuple[str | int, Any]]:
    """Return all fields of the user's object, or the public ones of a library's. torch's have none."""
    file = _file_of(type(value))
    if sites.is_users(file) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        return _items(_fields(value))
    if sites.kind_of(file) is Code.LIBRARY and sites.package_of(file) not in ("torch", "numpy"):
        return [item for item in _items(_fields(value)) if not str(item[0]).startswith("_")]
    return []


def _module_tensors(name: str, module: torch.nn.Module, optimized: set[int], seen: set[int]) -> list[Found]:
    """Return a module's buffers, and the parameters that no optimizer updates, unless they were seen."""
    parameters, buffers = [], []
    for part in torch.nn.Module.modules(module):
        if (part is module or id(part) not in seen) and not isinstance(part, DistributedDataParallel):
            seen.add(id(part))
            parameters += [p for p in part._parameters.values() if p is not None and id(p) not in optimized]
            kept = (item for item in part._buffers.items() if item[0] not in part._non_persistent_buffers_set)
            buffers += [item for item in kept if item[1] is not None]
    found = [Found(name, "tensor", parameters)] if parameters else []
    for key, named in by_key(buffers, lambda item: item[0]).items():
        found.append(Found(f"{name}.{key}", "buffer", [buffer for _, buffer in named]))
    return found
