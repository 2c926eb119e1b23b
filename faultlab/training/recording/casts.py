"""Finds the line of the user's code that cast a saved tensor to fewer bits, as in `v.half().cpu()`.

When the user's code makes such a cast, the first few elements of the result are noted with the line. A tensor
in a file is recognized by those elements, so it may be moved, copied or converted to NumPy on its way there.

Some casts are not noted, because they are not what a save does to the state: those in a module's `forward`
or an optimizer's `step`, those from before the first step, and those that lose nothing. Autocast never comes
here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from faultlab.c10d.taps import readback, steps
from faultlab.observe import hook_errors, sites, tap
from faultlab.protocol.events import Site
from faultlab.training.recording import digests

_METHODS = ("half", "bfloat16", "float", "to", "type", "type_as")
_NOTED_ELEMENTS = 16
_MOST_NOTED = 4096  # Older casts are forgotten. One tensor of a file is enough to find the line.
_MODULE_FILE = torch.nn.Module._apply.__code__.co_filename  # `Module.half` casts each parameter there.
_CALL_MODULE = torch.nn.Module._call_impl.__code__
_OPTIMIZER_FILE = inspect.getfile(torch.optim.Optimizer)  # Each step goes through a wrapper there.

_Key = tuple[str, int, bytes]  # a tensor's dtype, its number of elements, and the first of those

_is_watched = sites.Cache(lambda file: file == _MODULE_FILE or sites.is_users(file))
_noted: dict[_Key, Site] = {}


@functools.cache
def install() -> None:
    for name in _METHODS:
        setattr(torch.Tensor, name, _Watched(getattr(torch.Tensor, name)))
    steps.on_entry.append(lambda observer, optimizer: _forget_setup())


@functools.cache
def _forget_setup() -> None:
    _noted.clear()


def catch_up() -> None:
    """Note the casts that a GPU has finished. Call this before `site_of`."""
    readback.then(lambda: None)


def site_of(dtype: str, count: int, first_bytes: Any) -> Site | None:
    """Return the latest line that cast to a tensor with `count` elements, which begins with these bytes."""
    if not _noted or not isinstance(kind := getattr(torch, dtype, None), torch.dtype):
        return None
    return _noted.get((dtype, count, bytes(first_bytes[: _NOTED_ELEMENTS * kind.itemsize])))


class _Watched:
    """A method of `Tensor` that is tapped only when the user's code looks it up on a tensor.

    Everyone else gets the method itself. That matters, because `__torch_function__`, lazy modules and
    `torch.compile` all recognize a method by comparing it with the one that they stored earlier.
    """

    def __init__(self, method: Any) -> None:
        self._method, self._bind = method, method.__get__

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self._method
        bound, frame = self._bind(tensor, owner), sys._getframe().f_back
        if frame and _is_watched[frame.f_code.co_filename]:
            return functools.partial(_call, bound, tensor)
        return bound

    def __eq__(self, other: object) -> bool:
        """Compare as the method does, or `torch.compile` would think that each subclass overrides it."""
        return other is self or other is self._method

    def __hash__(self) -> int:
        return hash(self._method)


def _call(method: Callable[..., Any], source: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = method(*args, **kwargs)
    except BaseException as error:
        hook_errors.note_wrong_call(error)
        tap.hide_frames(error)
        raise
    if result is not source and tap.observer and isinstance(result, torch.Tensor):
        try:
            with torch._C.DisableTorchFunction():
                _note(source, result, sys._getframe().f_back)
        except Exception as error:  # A tensor subclass may raise anything, and the cast must not.
            if hook_errors.is_from_handler(error):
                raise
    return result


def _note(source: torch.Tensor, result: torch.Tensor, frame: FrameType | None) -> None:
    narrow, wide = result.dtype, source.dtype
    if not (narrow.itemsize < wide.itemsize and narrow.is_floating_point and wide.is_floating_point):
        return
    if not (site := _site_outside_training(frame)) or _is_tracing():
        return
    source, result = (getattr(tensor, "_local_tensor", tensor) for tensor in (source, result))
    count = result.numel()

    def key_if_lossy(before: torch.Tensor, after: torch.Tensor) -> _Key | None:
        is_lossy = not after.to(wide).equal(before)
        return (digests.dtype_of(after), count, digests.bytes_of(after).tobytes()) if is_lossy else None

    read_key = readback.read([_first_elements(source), _first_elements(result)], key_if_lossy, None)

    def remember() -> None:
        if key := read_key():
            _noted.pop(key, None)
            _noted[key] = site
        if len(_noted) > _MOST_NOTED:
            with contextlib.suppress(RuntimeError):  # Another thread has made a cast meanwhile.
                _noted.pop(next(iter(_noted)), None)

    readback.then(remember)


def _site_outside_training(frame: FrameType | None) -> Site | None:
    """Return the user's line that asked for a cast, unless that was within `forward` or `step`."""
    while frame and (
        frame.f_code.co_filename == _MODULE_FILE
        or sites.kind_of(frame.f_code.co_filename) is sites.Code.OBSERVING
    ):
        frame = frame.f_back
    if not (frame and sites.is_users(frame.f_code.co_filename)):
        return None
    outer: FrameType | None = frame
    while outer and not _computes(outer.f_code):
        outer = outer.f_back
    return None if outer else sites.site_of(frame)


def _computes(code: CodeType) -> bool:
    return code is _CALL_MODULE or (code.co_name == "wrapper" and code.co_filename == _OPTIMIZER_FILE)


def _is_tracing() -> bool:
    """Return whether something records the operations, to which reading a tensor would add."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


def _first_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Return the first elements in logical order, without copying the others."""
    tensor = tensor.detach()
    while tensor.dim() > 1 and math.prod(tensor.shape[1:]) >= _NOTED_ELEMENTS:
        tensor = tensor[0]
    return (tensor[:_NOTED_ELEMENTS] if tensor.dim() else tensor).reshape(-1)[:_NOTED_ELEMENTS]
