"""`torch.save` to a path, which opens its file in C++."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from faultlab.observe import tap
from faultlab.observe.observer import Observer


def install(open_for_torch: Callable[..., Any]) -> None:
    """`open_for_torch(observer, path, native, through)` returns `native()` or `through(a_python_file)`."""

    def around(observer: Observer, original: Callable[[Any], Any], target: Any) -> Any:
        # torch itself sends a name that is not ASCII through Python's `open`.
        if not isinstance(target, str | os.PathLike) or not os.fsdecode(target).isascii():
            return original(target)

        @contextlib.contextmanager
        def through(file: Any) -> Iterator[Any]:
            with file, original(file) as writer:
                yield writer

        return open_for_torch(observer, target, lambda: original(target), through)

    tap.patch(torch.serialization, "_open_zipfile_writer", around)
    tap.patch(torch.serialization._open_zipfile_writer_buffer, "__exit__", _close)


def _close(observer: Observer, original: Callable[..., None], writer: object, *raised: Any) -> None:
    """After a write that failed, torch raises an error of its own, and does not chain it to the cause."""
    try:
        original(writer, *raised)
    except RuntimeError as error:
        error.__cause__ = raised[1]
        raise
