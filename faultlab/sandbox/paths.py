"""Compares and names paths, in the same way for the harness, the keeper and the ranks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

BYTECODE = "__pycache__"
# A keeper's folder has such an entry for each file system. It holds the spares of `links`, or links to them.
SPARES_LINK = "spares-{}"
TEMPORARY_FOLDER = "tmp"  # A keeper's folder has a run's private temporary folder under this name.
TEMPORARY_NAME = "$TMPDIR"  # stands for a run's private temporary folder in the names of points

# Whether a job writes to these caches depends on earlier runs, and a failure there is not the job's bug.
_CACHE = re.compile(
    r"(?:^|/)(?:\.cache|__pycache__|\.triton|\.nv|\.ccache|\.pytest_cache|\.hypothesis|torch_extensions"
    r"|torch_compile_debug|torchinductor_[^/]*|torchelastic_[^/]*|pymp-[^/]*)(?:/|$)"
)


def is_in_a_cache(path: str) -> bool:
    return bool(_CACHE.search(path))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder if folder.endswith(os.sep) else folder + os.sep)


def innermost(path: str, folders: Iterable[str]) -> str | None:
    """Return the deepest of `folders` that is `path` or holds it."""
    found = None
    for folder in folders:  # The keeper asks this for every call, so most folders are ruled out cheaply.
        if path.startswith(folder) and len(folder) > len(found or "") and is_within(path, folder):
            found = folder
    return found


def outermost(paths: set[str]) -> list[str]:
    """Return, in order, the paths that do not lie within any of the others."""
    return [path for path in sorted(paths) if not innermost(path, paths - {path})]


def name_of(path: str, names: Mapping[str, str]) -> str:
    """Return a name for an absolute path that is the same in every run.

    `names` says what each of a run's private folders is called. The working folder is called "", so a file in
    it has a relative name. The copy of any other folder gets the path of the original.
    """
    if (folder := innermost(path, names)) is None:
        return path
    rest = path[len(folder) + 1 :]
    return os.path.join(names[folder], rest) if rest else names[folder] or os.curdir


def nearest_folder(path: str) -> str:
    """Return `path` if it is a folder, and otherwise the first folder above it that exists."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
