"""Tells whether a job had finished a save before it was stopped."""

from __future__ import annotations

import os
from typing import NamedTuple

from faultlab.training.files import File
from faultlab.training.model import Training
from faultlab.training.saves import is_numbered, pattern_of, role_of
from faultlab.wording import counted, listed

_MOST_NAMED = 3  # More file names would bury the rest of a finding's sentence.


class UnfinishedSave(NamedTuple):
    folder: str
    files: list[File]  # the files that were written
    lacking: list[str]  # the names of the files that were not
    stale: list[str]  # the names of the files that still have their content from an earlier save

    def text(self) -> str:
        """Describe what is wrong, as in "checkpoint-4 lacks rng_1.pt"."""
        parts = [f"lacks {_list_files(self.lacking)}"] if self.lacking else []
        if self.stale:
            parts.append(f"has {_list_files(self.stale)} from an earlier save")
        return f"{self.folder or 'the checkpoint'} {listed(parts)}"


def unfinished_save(training: Training) -> UnfinishedSave | None:
    """Return the last save before the last attempt, if it lacks files that a complete save has.

    The complete save is that of an uninterrupted run in the same turn, or else the job's previous save.
    """
    if len(training.attempts) < 2:
        return None
    last = training.attempts[-1]
    last_ranks = set(last.processes.values())
    saves = [[file for file in save.files if file.writer not in last_ranks] for save in training.saves]
    saves = [files for files in saves if files]
    if not saves:
        return None
    files, loaded = saves[-1], training.loaded_by(last)
    folder = os.path.dirname(next((file for file in files if file in loaded), files[-1]).path)
    complete = training.uninterrupted.saved_at(training.turn_of(files[0])) if training.uninterrupted else []
    if not complete and len(saves) > 1:
        complete = saves[-2]
    written = {role_of(file) for file in files if file.content and not file.is_torn}
    absent = [
        file.name
        for file in complete
        if pattern_of(os.path.dirname(file.path)) == pattern_of(folder) and role_of(file) not in written
    ]
    older = {file.name for file in loaded if file not in files and os.path.dirname(file.path) == folder}
    stale = [name for name in absent if name in older]
    lacking = [name for name in absent if name not in older]
    # A shared folder also holds files that no resume needs, such as the best model.
    if not is_numbered(folder):
        needed = {pattern_of(file.name) for file in loaded}
        lacking = [name for name in lacking if pattern_of(name) in needed]
    return UnfinishedSave(folder, files, lacking, stale) if lacking or stale else None


def _list_files(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return listed([*names[:_MOST_NAMED], counted(more, "more file")] if more > 0 else names)
