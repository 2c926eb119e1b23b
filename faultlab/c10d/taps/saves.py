"""`torch.save` to a path, which opens its file in C++."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from faultlab.observe import hook_errors, tap
from faultlab.observe.observer import Observer


def install(save: Callable[..., Any]) -> None:
    """`save(observer, path, writer_of)` gives a context manager, as does `writer_of(path_or_file)`."""

    def around(observer: Observer, original: Callable[[Any], Any], target: Any) -> Any:
        # torch itself sends a name that is not ASCII through Python's `open`.
        if not isinstance(target, str | os.PathLike) or not os.fsdecode(target).isascii():
            return original(target)
        return save(observer, target, original)

    tap.patch(torch.serialization, "_open_zipfile_writer", around)
    tap.patch(torch.serialization._open_zipfile_writer_buffer, "__exit__", _close)


def _close(observer: Observer, original: Callable[..., None], writer: object, *raised: Any) -> None:
    """After a write that failed, torch raises an error of its own, and does not chain it to the cause."""
    try:
        original(writer, *raised)
    except RuntimeError as error:
        error.__cause__ = raised[1]
        if raised[1] and (origin := hook_errors.origin_of(raised[1])):
            hook_errors.note_origin(error, origin)  # the cause is lost on the way to other ranks
        raise
