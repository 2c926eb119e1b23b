"""Tells whether two runs have left the same files, so that one relaunch can stand for both."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Hashable

from faultlab.runner.specs import JobFile, JobFiles
from faultlab.search.experiments import Experiment
from faultlab.system.linux import data_ranges

_CHUNK_BYTES = 1 << 20


class FolderStates:
    """The states that experiments have left. Any thread may use it.

    `matters` says whether a relaunch could depend on a file's content.
    """

    def __init__(self, matters: Callable[[str], bool]) -> None:
        self._matters = matters
        self._first: dict[Hashable, Experiment] = {}
        self._lock = threading.Lock()

    def first_to_leave(self, files: JobFiles, progress: Hashable, experiment: Experiment) -> Experiment:
        """Return the first experiment that left these files with the same `progress`. It may be this one."""
        contents = sorted((file.name, self._content(file)) for file in files)
        state = hashlib.sha256(repr(contents).encode()).digest()
        with self._lock:
            return self._first.setdefault((state, progress), experiment)

    def _content(self, file: JobFile) -> str:
        if os.path.islink(file.path):
            return os.path.realpath(file.path) if file.is_original else os.readlink(file.path)
        if not os.path.exists(file.path):
            return "removed"
        if file.is_original:
            status = os.stat(file.path)
            return f"the user's, {status.st_size} bytes from {status.st_mtime_ns}"
        return _digest(file.path) if os.path.isfile(file.path) and self._matters(file.name) else ""


def _digest(path: str) -> str:
    """Hash a file without its holes, as a memory-mapped file may have gigabytes of them."""
    digest = hashlib.sha256(b"%d" % os.path.getsize(path))
    with open(path, "rb") as file:
        for start, end in data_ranges(file.fileno()):
            digest.update(b" %d " % start)
            for offset in range(start, end, _CHUNK_BYTES):
                digest.update(os.pread(file.fileno(), min(_CHUNK_BYTES, end - offset), offset))
    return digest.hexdigest()
