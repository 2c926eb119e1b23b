"""Renaming, removing, linking and truncating files, and making folders. pathlib and shutil end in these."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.rank.points.files import functions
from faultlab.rank.points.files.arrivals import absolute, arrive, note_closed, perform
from faultlab.rank.recording.recorder import Recorder


def install() -> None:
    for name in ("rename", "replace"):
        functions.patch(os, name, _rename)
    for name, point in (
        ("remove", "remove:"),
        ("unlink", "remove:"),
        ("rmdir", "remove:"),
        ("mkdir", "mkdir:"),
    ):
        functions.patch(os, name, functools.partial(_on_one_name, point))
    for name in ("link", "symlink"):
        functions.patch(os, name, _link)
    functions.patch(os, "truncate", _truncate)


def _rename(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    old = absolute(tap.argument(args, kwargs, 0, "src"), kwargs.get("src_dir_fd"))
    new = absolute(tap.argument(args, kwargs, 1, "dst"), kwargs.get("dst_dir_fd"))
    call = arrive(recorder, "rename:", old, to=new) if new else None
    return perform(recorder, call, lambda: original(*args, **kwargs))


def _on_one_name(
    point: str, recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    path = absolute(tap.argument(args, kwargs, 0, "path"), kwargs.get("dir_fd"))
    return perform(recorder, arrive(recorder, point, path), lambda: original(*args, **kwargs))


def _link(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    path = absolute(tap.argument(args, kwargs, 1, "dst"), kwargs.get("dst_dir_fd", kwargs.get("dir_fd")))
    return perform(recorder, arrive(recorder, "write:", path, mode="link"), lambda: original(*args, **kwargs))


def _truncate(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    path = absolute(tap.argument(args, kwargs, 0, "path"))
    call = arrive(recorder, "write:", path, mode="update")
    perform(recorder, call, lambda: original(*args, **kwargs))
    note_closed(recorder, call, path)
