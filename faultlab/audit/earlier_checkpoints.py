"""A job that finds the user's earlier checkpoint resumes from it, and so shows little or nothing of itself.

Which files are checkpoints is a guess, so each is put to the test: without them the job must end well, take
more steps, and write them itself.
"""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator

from faultlab.checks.analysis.recovery import Job
from faultlab.checks.analysis.recovery.saves import pattern_of

Globs = tuple[str, ...]  # for `copy_exclude`

_SOURCES = (".py", ".yaml", ".yml", ".toml", ".sh")
_MOST_GUESSES = 6


def guesses(job: Job) -> list[Globs]:
    """The likeliest first. A job that has saved has shown what its checkpoints are called."""
    found = (read for read in job.folder.reads if not (read.file or read.call.failure))
    paths = [one.path for one in found if not (os.path.isabs(one.path) or one.path.endswith(_SOURCES))]
    if job.succeeded and job.saves and job.steps > 1:
        saved = {pattern_of(file.path) for save in job.saves for file in save.files}
        paths = [path for path in paths if pattern_of(path) in saved]
    return list(dict.fromkeys(_by_depth(paths[::-1])))[:_MOST_GUESSES]


def _by_depth(paths: list[str]) -> Iterator[Globs]:
    """A whole folder first, as it may hold older checkpoints that the job would fall back on."""
    for depth in (1, 2):
        globs = tuple(dict.fromkeys(_glob(path.split(os.sep)[:depth]) for path in paths))
        yield from filter(None, [tuple(one for one in globs if os.pardir not in one)])
        yield from ((one,) for one in globs if os.pardir not in one)


def _glob(parts: list[str]) -> str:
    return re.sub(r"\d+", "*", glob.escape(os.sep.join(parts)))


def is_borne_out(globs: Globs, without: Job, with_them: Job) -> bool:
    written = [file.path for file in without.folder.written]
    is_written = (
        any(fnmatch.fnmatch(path, one) or fnmatch.fnmatch(path, f"{one}/*") for path in written)
        for one in globs
    )
    return without.succeeded and without.steps > with_them.steps and all(is_written)
