"""Deletes the folders of runs that nobody will look at."""

from __future__ import annotations

import shutil
from pathlib import Path

from faultlab.runner.case import Case
from faultlab.runner.result import Run


class Pruner:
    """A case copies its baselines from its latest run, so that folder goes only once there is a later one."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._waiting: set[Path] = set()

    def discard(self, run: Run) -> None:
        with self._case._baseline_lock:
            self._waiting.update([run.dir] if run.dir else [])
            self._delete(self._waiting - {path.parent for path in self._case._baselines})

    def finish(self) -> None:
        """Once no run of the case is going on."""
        self._delete(set(self._waiting))

    def _delete(self, folders: set[Path]) -> None:
        self._waiting -= folders
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
