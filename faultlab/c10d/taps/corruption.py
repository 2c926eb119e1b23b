"""Carries out `do: corrupt`, and taps the two points that hand data to the program: `batch` and `forward`.

A fault changes one element: the first element of the first tensor that can hold the fault's value.
"""

from __future__ import annotations

import copy
import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from faultlab.observe import tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.protocol.plan import FaultPlan

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # The key is the size in bytes.
_MAX_DEPTH = 8  # A batch's containers can be circular.

Path = tuple[Any, ...]

_is_inside_module = ContextVar("inside a module", default=False)


def tap_batches() -> None:
    tap.patch(_BaseDataLoaderIter, "__next__", _next_batch)


def tap_forwards() -> None:
    tap.patch(torch.nn.Module, "_call_impl", _call_module)


def _next_batch(observer: Observer, original: Callable[[object], Any], iterator: object) -> Any:
    """Arrive at `batch` after the fetch, so that the end of an epoch does not count as an arrival."""
    return _hand_over(observer, "batch", "batch", original(iterator))


def _call_module(observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Arrive at `forward` when an outermost module returns during training."""
    is_recomputing = torch._C._current_graph_task_id() != -1  # Activation checkpointing does this.
    if _is_inside_module.get() or is_recomputing or not torch.is_grad_enabled():
        return original(*args, **kwargs)
    token = _is_inside_module.set(True)
    try:
        output = original(*args, **kwargs)
    finally:
        _is_inside_module.reset(token)
    return _hand_over(observer, "forward", "output", output)


def in_place(observer: Observer, fault: FaultPlan, what: str, tensors: Iterable[torch.Tensor]) -> None:
    """Corrupt one of `tensors`. `what` names them, as in "the input of all_reduce"."""
    candidates = list(tensors)
    chosen = next((tensor for tensor in candidates if _can_hold(fault, tensor)), None)
    if chosen is None:
        _note_none_fits(observer, fault, what, candidates)
    else:
        _damage(observer, fault, what, chosen)


def _hand_over(observer: Observer, point: str, name: str, data: Any) -> Any:
    """Arrive at a point where the program is given `data`, and return what the program is to get."""
    if call := observer.arrive(point, lambda: {"only_integers": True} if _has_only_integers(data) else {}):
        for fault in call.corruptions:
            data = _corrupted_copy(observer, fault, name, data)
        if call.faults:
            observer.done(call)
    return data


def _has_only_integers(data: Any, depth: int = 0) -> bool:
    """Return True if no NaN fits into the data. Only plain containers are read, so no user's code runs."""
    if isinstance(data, torch.Tensor):
        return type(data) is torch.Tensor and not (data.is_floating_point() or data.is_complex())
    if issubclass(type(data), UserDict):
        data = vars(data).get("data")
    items = data.values() if type(data) is dict else data if type(data) in (list, tuple) else None
    return items is not None and depth < _MAX_DEPTH and all(_has_only_integers(i, depth + 1) for i in items)


def _corrupted_copy(observer: Observer, fault: FaultPlan, name: str, data: Any) -> Any:
    """Return a corrupted copy of `data`. A batch can share its tensors and containers with the data set."""
    leaves = list(_leaves(data, ()))
    chosen = next(((path, tensor) for path, tensor in leaves if _can_hold(fault, tensor)), None)
    if chosen is None:
        _note_none_fits(observer, fault, f"the {name}", [tensor for _, tensor in leaves])
        return data
    path, tensor = chosen
    try:
        damaged = tensor.clone()
        changed = _replaced(data, path, damaged)
    except Exception as error:  # The program's own containers may raise anything.
        _note_failure(observer, fault, f"the {name}", f"it could not be copied: {error}")
        return data
    _damage(observer, fault, name + "".join(f"[{key!r}]" for key in path), damaged)
    return changed


def _damage(observer: Observer, fault: FaultPlan, what: str, tensor: torch.Tensor) -> None:
    try:
        with torch.inference_mode(tensor.is_inference()):
            values = _values(tensor)
            element = values[(0,) * values.dim()]
            before = element.item()
            _change(element, fault.options["value"])
            after = element.item()
    except Exception as error:  # A tensor subclass may raise anything, and the program must not see it.
        _note_failure(observer, fault, what, str(error))
        return
    text = f"{what}, {_dtype(tensor)}{list(tensor.shape)}: {before:.6g} became {after:.6g}"
    observer.emit(events.Corrupted, index=fault.index, what=text)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's own elements as real numbers. Autograd does not notice a change to them."""
    local = getattr(tensor, "_local_tensor", tensor).data
    values = local._values() if local.is_sparse else local
    return torch.view_as_real(values) if values.is_complex() else values


def _can_hold(fault: FaultPlan, tensor: torch.Tensor) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return local.numel() > 0 and (is_float or fault.options["value"] == "bitflip")


def _change(element: torch.Tensor, value: str) -> None:
    if value != "bitflip":
        element.fill_(float(value))
        return
    bits = element.view(_INTEGERS[element.element_size()])
    if not element.is_floating_point():
        bits ^= 1
        return
    # Flip the highest bit below the sign that leaves a finite number. `nan` and `inf` cover the others.
    for bit in range(8 * element.element_size() - 2, -1, -1):
        bits ^= 1 << bit
        if element.double().isfinite():
            return
        bits ^= 1 << bit
    bits ^= 1


def _note_none_fits(observer: Observer, fault: FaultPlan, what: str, tensors: list[torch.Tensor]) -> None:
    dtypes = sorted({_dtype(t) for t in tensors if getattr(t, "_local_tensor", t).numel()})
    if dtypes:
        why = f"{' and '.join(dtypes)} cannot hold {fault.options['value']}; use `value: bitflip`"
    else:
        why = "there is no element there on this rank; choose another rank, point or `when`"
    reason = f"`do: {fault.do}` could not change {what}: {why}"
    observer.emit(events.NothingToCorrupt, index=fault.index, reason=reason)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _note_failure(observer: Observer, fault: FaultPlan, what: str, why: str) -> None:
    observer.emit(events.Blind, reason=f"`do: {fault.do}` could not change {what}: {why}")


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    if isinstance(container, list | tuple):
        return enumerate(container)
    slots = itertools.chain(*(vars(kind).get("__slots__", ()) for kind in type(container).__mro__))
    names = () if callable(container) else (*getattr(container, "__dict__", ()), *slots)
    return [(name, getattr(container, name, None)) for name in names]


def _is_array(value: object) -> bool:
    """Return whether `value` is a NumPy array of numbers, as a `collate_fn` may return."""
    return type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufc"


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif _is_array(value):
        yield path, torch.as_tensor(value.copy())
    elif len(path) < _MAX_DEPTH:
        for key, item in _items(value):
            yield from _leaves(item, (*path, key))


def _replaced(value: Any, path: Path, leaf: torch.Tensor) -> Any:
    """Return `value` with `leaf` at `path`. Only the containers along the path are copied."""
    if not path:
        return leaf.numpy() if _is_array(value) else leaf
    key = path[0]
    item = _replaced(dict(_items(value))[key], path[1:], leaf)
    if isinstance(value, tuple):
        make: Callable[[Iterable[Any]], Any] = getattr(value, "_make", type(value))
        return make((*value[:key], item, *value[key + 1 :]))
    if isinstance(value, Mapping) and not isinstance(value, dict | UserDict):
        # A copy would share its inner dict with the original.
        return type(value)({**value, key: item})  # type: ignore[call-arg]
    changed = copy.copy(value)
    if isinstance(changed, dict | UserDict | list):
        changed[key] = item
    else:
        object.__setattr__(changed, key, item)  # This also works for a frozen dataclass.
    return changed
