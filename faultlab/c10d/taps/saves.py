"""Taps `torch.save` to a path, which opens its file in C++ where no other tap sees it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from faultlab.observe import hook_errors, tap
from faultlab.observe.observer import Observer


def install(save: Callable[..., Any]) -> None:
    """Route saves through `save(observer, path, writer_of)`, which returns a context manager.

    `writer_of(path_or_file)` returns torch's own context manager for a path or an open file.
    """

    def around(observer: Observer, original: Callable[[Any], Any], target: Any) -> Any:
        # torch itself sends a name that is not ASCII through Python's `open`.
        if not isinstance(target, str | os.PathLike) or not os.fsdecode(target).isascii():
            return original(target)
        return save(observer, target, original)

    tap.patch(torch.serialization, "_open_zipfile_writer", around)
    tap.patch(torch.serialization._open_zipfile_writer_buffer, "__exit__", _close)


def _close(observer: Observer, original: Callable[..., None], writer: object, *raised: Any) -> None:
    """After a failed write, torch raises an error of its own. Chain that error to its cause."""
    try:
        original(writer, *raised)
    except RuntimeError as error:
        error.__cause__ = raised[1]
        if raised[1] and (origin := hook_errors.origin_of(raised[1])):
            hook_errors.note_origin(error, origin)  # The cause is lost on the way to other ranks.
        raise
