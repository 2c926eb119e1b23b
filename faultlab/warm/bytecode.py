"""Keeps the bytecode of modules that Python would compile anew in every run.

Python cannot cache bytecode if PYTHONDONTWRITEBYTECODE is set, if the environment is read-only, or in a
private copy, which has another path each time. So the warm processes below a keeper share a cache in that
keeper's folder. An entry is named after the hash of its source, so it is never out of date. A failure to read
or write one never reaches the program.
"""

from __future__ import annotations

import _imp
import contextlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from faultlab.observe import tap

_FOLDER = "bytecode"  # in a keeper's folder
_LEAST_SOURCE_BYTES = 512  # A shorter module compiles sooner than its entry is written.
_UNFINISHED = ".part"

# These are untapped, so that the cache reaches no point.
_open, _read, _write, _close, _fstat, _replace = os.open, os.read, os.write, os.close, os.fstat, os.replace


def use_cache(keeper_folder: str) -> None:
    """Make this process and its forks look for a module in the cache before they compile it."""
    compile_source = SourceFileLoader.source_to_code

    def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **kwargs: Any) -> CodeType:
        is_plain = type(loader) is SourceFileLoader and type(data) is bytes and type(path) is str
        entry = ""
        if is_plain and not kwargs and len(data) >= _LEAST_SOURCE_BYTES:
            name = f"{importlib.util.source_hash(data).hex()}-{len(data)}-{sys.flags.optimize}"
            entry = f"{keeper_folder}/{_FOLDER}/{name}"
            if code := _load(entry):
                _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
                return code
        try:
            code = compile_source(loader, data, path, *args, **kwargs)
        except BaseException as error:
            tap.hide_frames(error)
            raise
        if entry:
            _store(entry, code)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]


def collect(keeper_folder: str, others: Iterable[str]) -> None:
    """Make a keeper's cache, and add the entries of other keepers, as a run may write only to its own."""
    own = os.path.join(keeper_folder, _FOLDER)
    os.makedirs(own, exist_ok=True)
    for other in (os.path.join(folder, _FOLDER) for folder in others):
        with contextlib.suppress(OSError):  # That keeper may have ended.
            for name in set(os.listdir(other)) - set(os.listdir(own)):
                if not name.endswith(_UNFINISHED):
                    os.link(os.path.join(other, name), os.path.join(own, name))


def _load(entry: str) -> CodeType | None:
    try:
        fd = _open(entry, os.O_RDONLY)
        try:
            code = marshal.loads(_read(fd, _fstat(fd).st_size))
        finally:
            _close(fd)
    except (OSError, EOFError, ValueError):
        return None
    return code if isinstance(code, CodeType) else None


def _store(entry: str, code: CodeType) -> None:
    """Write an entry under another name first, because the process may be killed at any time."""
    unfinished = f"{entry}.{os.getpid()}{_UNFINISHED}"
    with contextlib.suppress(OSError, ValueError):
        content = marshal.dumps(code)
        fd = _open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            is_whole = _write(fd, content) == len(content)
        finally:
            _close(fd)
        if is_whole:
            _replace(unfinished, entry)
