"""The files of the working folder that a launch has changed, by their times."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Container, Iterator

from faultlab.history.folders import DEFAULT_OUT
from faultlab.sandbox.paths import BYTECODE

_MOST_ENTRIES = 50_000  # the folder may hold a data set, so the upper levels come first
_PASSED_OVER = frozenset({BYTECODE, DEFAULT_OUT, ".git", "site-packages"})


def changed_files(folder: str, since: float, left_out: Container[str]) -> list[str]:
    """Return absolute paths. `left_out` holds those of files and folders that are not looked at."""
    changed = []
    for entry in itertools.islice(_entries(folder, left_out), _MOST_ENTRIES):
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False) and entry.stat().st_mtime >= since:
                changed.append(entry.path)
    return changed


def _entries(top: str, left_out: Container[str]) -> Iterator[os.DirEntry[str]]:
    folders = deque([top])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.name not in _PASSED_OVER and entry.path not in left_out:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry
