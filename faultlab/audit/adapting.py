"""Whether a job needs simulated GPUs. One that runs well without them is audited as it is.

A job that finds the user's earlier checkpoint resumes from it, and so shows little or nothing of itself.

Which files are checkpoints is a guess, so each is put to the test: without them the job must end well, take
more steps, and write them itself.
"""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator

from faultlab.audit.questions import clean
from faultlab.checks.analysis import gpus
from faultlab.history.model import Launch
from faultlab.protocol.points import OPERATIONS
from faultlab.runner.result import Run
from faultlab.sandbox.paths import is_in_a_cache
from faultlab.system import linux
from faultlab.training.model import Training
from faultlab.training.saves import is_numbered, pattern_of

_NAMES_GPUS = re.compile(rb"cuda|nccl|accelerator", re.IGNORECASE)


def are_worth_trying(run: Run) -> bool:
    """After a fault-free run that had none: whether it failed, or did less than a training job does."""
    if run.scenario.gpus or run.verdict == "error":
        return False
    if not run.history.launches:  # the machine lacks its backend
        return run.verdict == "skip"
    launch = run.history.launches[0]
    has_met, has_operations, has_steps = _progress(launch)
    if gpus.lacked_gpu(launch.processes) or not (has_met and has_operations):
        return True
    files = {call.site.file for call in launch.calls if call.site}
    return not has_steps and any(_NAMES_GPUS.search(linux.read(file)) for file in files)


def why_needed(plain: Run, simulated: Run) -> str | None:
    """A note for the report. None if the job did no better with them."""
    if not simulated.history.launches:
        return None
    if not plain.history.launches:
        return _note(plain.reasons[0])
    without, launch = plain.history.launches[0], simulated.history.launches[0]
    if gpus.lacked_gpu(without.processes):
        return _note("the job fails without them")
    if simulated.verdict != "skip" and _progress(launch) <= _progress(without):
        return None
    if not any(finding.check in clean.FATAL for finding in plain.findings):
        return _note("without them the job exits 0 with its work undone, or its ranks train alone")
    # Or else a failure that comes and goes would be taken for a lack of GPUs.
    has_used_them = simulated.verdict == "skip" or any(p.simulates_nccl for p in launch.processes)
    return _note("the job fails without them") if has_used_them else None


def _note(reason: str) -> str:
    return f"the audit turned on `gpus: simulated`, as {reason}; pass `--gpus simulated` to save a run"


def _progress(launch: Launch) -> tuple[bool, bool, bool]:
    """Whether the ranks met in a group, communicated, and took an optimizer step."""
    ops = {call.op for call in launch.calls}
    has_met = any(group.size > 1 for group in launch.groups)
    return has_met, not ops.isdisjoint(OPERATIONS), "step" in ops


Globs = tuple[str, ...]  # for `copy_exclude`

_SOURCES = (".py", ".yaml", ".yml", ".toml", ".sh")
_MOST_GUESSES = 6


def guesses(job: Training) -> list[Globs]:
    """The likeliest first. A job that has saved has shown what its checkpoints are called."""
    found = (read for read in job.folder.reads if not (read.file or read.call.failure))
    paths = [one.path for one in found if not (one.path.endswith(_SOURCES) or is_in_a_cache(one.path))][::-1]
    if job.succeeded and job.saves and job.steps > 1:
        saved = {pattern_of(file.path) for save in job.saves for file in save.files}
        paths = [path for path in paths if pattern_of(path) in saved]
    inside = _by_depth([path for path in paths if not os.path.isabs(path)])
    elsewhere = (globs for path in paths if os.path.isabs(path) for globs in _around(path))
    return list(dict.fromkeys([*inside, *elsewhere]))[:_MOST_GUESSES]


def _around(path: str) -> Iterator[Globs]:
    """Guess for a file elsewhere: all in its folder, a series of such folders, or one of such files."""
    folder, name = os.path.split(path)
    above, last = os.path.split(folder)
    yield (os.path.join(glob.escape(folder), "*"),)
    if is_numbered(folder):
        yield (os.path.join(glob.escape(above), _glob([last])),)
    yield (os.path.join(glob.escape(folder), _glob([name])),)


def _by_depth(paths: list[str]) -> Iterator[Globs]:
    """A whole folder first, as it may hold older checkpoints that the job would fall back on."""
    for depth in (1, 2):
        globs = tuple(dict.fromkeys(_glob(path.split(os.sep)[:depth]) for path in paths))
        yield from filter(None, [tuple(one for one in globs if os.pardir not in one)])
        yield from ((one,) for one in globs if os.pardir not in one)


def _glob(parts: list[str]) -> str:
    return re.sub(r"\d+", "*", glob.escape(os.sep.join(parts)))


def is_borne_out(globs: Globs, without: Training, with_them: Training) -> bool:
    written = [file.path for file in without.folder.written]
    is_written = (
        any(fnmatch.fnmatch(path, one) or fnmatch.fnmatch(path, f"{one}/*") for path in written)
        for one in globs
    )
    return without.succeeded and without.steps > with_them.steps and all(is_written)
