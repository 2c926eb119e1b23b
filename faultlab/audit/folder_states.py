"""Relaunches only once from each distinct state of the working folder."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

from faultlab.audit.probes import Probe

_CHUNK_BYTES = 1 << 20


class FolderStates:
    """Any thread may use it. `matters` says whether a relaunch could depend on a file's content."""

    def __init__(self, matters: Callable[[str], bool]) -> None:
        self._matters = matters
        self._first: dict[Hashable, Probe] = {}
        self._lock = threading.Lock()

    def first_to_leave(self, folder: Path, progress: Hashable, probe: Probe) -> Probe:
        """The probe that left this state first, with the same `progress` to lose. That may be `probe`."""
        state = tuple(sorted(self._entries(folder)))
        with self._lock:
            return self._first.setdefault((state, progress), probe)

    def _entries(self, folder: Path) -> list[tuple[str, str]]:
        entries = []
        for parent, folders, files in os.walk(folder):
            for name in (*folders, *files):
                path = Path(parent, name)
                relative = os.path.relpath(path, folder)
                if path.is_symlink():
                    entries.append((relative, os.readlink(path)))
                elif path.is_file() and self._matters(relative):
                    entries.append((relative, _digest(path)))
                else:
                    entries.append((relative, ""))
        return entries


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
