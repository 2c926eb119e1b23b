"""The save that a fault interrupted, and what it lacks."""

from __future__ import annotations

import os
from typing import NamedTuple

from faultlab.training.files import File
from faultlab.training.job import Job
from faultlab.training.saves import is_numbered, pattern_of
from faultlab.wording import counted, listed

_MOST_NAMED = 3


class Unfinished(NamedTuple):
    folder: str
    files: list[File]  # those that were written
    lacking: list[str]  # names
    stale: list[str]  # the names that still have their content from an earlier save

    def text(self) -> str:
        """Such as "checkpoint-4 lacks rng_1.pt"."""
        parts = [f"lacks {_some(self.lacking)}"] if self.lacking else []
        parts += [f"has {_some(self.stale)} from an earlier save"] if self.stale else []
        return f"{self.folder or 'the checkpoint'} {listed(parts)}"


def unfinished_save(job: Job) -> Unfinished | None:
    """The last save before the last attempt, if it lacks files that a whole one has in the same folder."""
    if len(job.attempts) < 2:
        return None
    last = job.attempts[-1]
    latest = set(last.processes.values())
    own = ([file for file in save.files if file.write.process not in latest] for save in job.saves)
    earlier = [files for files in own if files]
    if not earlier:
        return None
    files, loaded = earlier[-1], job.loaded_by(last)
    folder = os.path.dirname(next((file for file in files if file in loaded), files[-1]).path)
    models = [job.reference.saved_at(job.turn_of(files[0]))] if job.reference else []
    model = next(filter(None, models + earlier[-2:-1]), [])
    whole = [file for file in model if pattern_of(os.path.dirname(file.path)) == pattern_of(folder)]
    written = {_kind(file) for file in files if file.content and not file.is_torn}
    absent = [file.name for file in whole if _kind(file) not in written]
    older = {file.name for file in loaded if file not in files and os.path.dirname(file.path) == folder}
    # A folder that is not this save's own also holds files which no resume needs, such as the best model.
    read = {pattern_of(file.name) for file in loaded}
    lacking = [
        name for name in absent if name not in older and (is_numbered(folder) or pattern_of(name) in read)
    ]
    stale = [name for name in absent if name in older]
    return Unfinished(folder, files, lacking, stale) if lacking or stale else None


def _kind(file: File) -> tuple[int | None, str]:
    return file.write.process.rank, pattern_of(file.name)


def _some(names: list[str]) -> str:
    more = [counted(len(names) - _MOST_NAMED, "more file")] if len(names) > _MOST_NAMED else []
    return listed(names[:_MOST_NAMED] + more)
