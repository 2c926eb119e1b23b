"""Works out from a fault-free run whether a job needs simulated GPUs, or a folder without old checkpoints.

Both are guesses, which another run puts to the test. A job that runs well without GPUs is audited as it is.
The run without them is left out if the job names no backend but NCCL, and is cut short if its ranks stay
apart. In both cases it is made after all, unless the job then works over simulated NCCL.

A job that finds one of the user's earlier checkpoints resumes from it, and then shows
little or nothing of its training.
"""

from __future__ import annotations

import fnmatch
import glob
import math
import os
import re
from collections.abc import Iterator
from itertools import pairwise

from faultlab.audit import shortening
from faultlab.audit.pace import is_too_long
from faultlab.audit.symptoms import is_fatal
from faultlab.audit.trials import Trials
from faultlab.c10d.errors import is_lack_of_gpu
from faultlab.checks.analysis import gpus
from faultlab.checks.printed_errors import printed_error
from faultlab.history.model import Launch
from faultlab.protocol.options import GUESSED
from faultlab.protocol.points import OPERATIONS
from faultlab.runner import machine
from faultlab.runner.result import Run
from faultlab.sandbox.paths import is_in_a_cache
from faultlab.scenario import Scenario
from faultlab.system import linux
from faultlab.training.model import Training
from faultlab.training.saves import is_numbered, pattern_of

Globs = tuple[str, ...]  # These are values for `copy_exclude`.

_MENTIONS_GPUS = re.compile(rb"cuda|nccl|accelerator", re.IGNORECASE)
_BACKENDS = re.compile(rb"\b(nccl|gloo)\b")
_USES_NCCL = "the job uses NCCL"
_MEETING_S = 5.0  # A job forms its group soon after it has parsed its options.
_SOURCE_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".sh")
_MOST_GUESSES = 6  # Each guess costs one run.


def first_run(job: Trials) -> Run:
    """Make the first fault-free run. If the job needs GPUs, have it adopt simulated ones."""
    too_slow = shortening.until_too_slow(job)
    if job.scenario.gpus:
        return job.run_without_faults(until=too_slow)
    command, scripts = _program_text(job.scenario)
    plain = simulated = None
    if _names_only_nccl(command, scripts) and not machine.may_have_gpus():
        reason = _USES_NCCL
    else:
        apart = _RanksApart(may_use_gpus=bool(_MENTIONS_GPUS.search(command + scripts)))
        plain = job.run_without_faults(until=lambda *seen: apart(*seen) or too_slow(*seen))
        reason = "without them its ranks did not form a group" if apart.has_cut_short else ""
    if reason:
        if plain:
            job.discard(plain)
        simulated = job.run_without_faults(until=too_slow, gpus="simulated")
        if _has_worked_over_nccl(simulated):
            return _adopt_gpus(job, simulated, reason)
        plain = job.run_without_faults(until=too_slow)
    assert plain
    if not (simulated or are_gpus_worth_trying(plain)):
        return plain
    simulated = simulated or job.run_without_faults(until=too_slow, gpus="simulated")
    if found := are_gpus_worth_trying(plain) and why_gpus_are_needed(plain, simulated):
        job.discard(plain)
        return _adopt_gpus(job, simulated, found)
    job.discard(simulated)
    return plain


def _adopt_gpus(job: Trials, simulated: Run, reason: str) -> Run:
    note = f"the audit turned on `gpus: simulated`, as {reason}"
    job.adopt(
        note if reason == _USES_NCCL else f"{note}; pass `--gpus simulated` to save a run", gpus="simulated"
    )
    return simulated


class _RanksApart:
    """Cuts a run without GPUs short once its ranks are at work, and none has tried to reach the others."""

    def __init__(self, *, may_use_gpus: bool) -> None:
        self.has_cut_short = False
        self._may_use_gpus, self._parsed_s = may_use_gpus, math.inf

    def __call__(self, launch: Launch, real_s: float) -> bool:
        ops = {call.op for rank in launch.ranks for call in rank.calls}
        if len(launch.ranks) < 2 or not self._may_use_gpus or launch.groups or ops & {"init", "connect"}:
            return False
        if any(option["parser"] not in GUESSED for rank in launch.ranks for option in rank.options):
            self._parsed_s = min(self._parsed_s, real_s)
        self.has_cut_short = "step" in ops or real_s > self._parsed_s + _MEETING_S
        return self.has_cut_short


def _program_text(scenario: Scenario) -> tuple[bytes, bytes]:
    """Return the words of the job's commands, and the text of the scripts and modules that they name."""
    words = [word for command in scenario.program_words() for word in command]
    paths = [word for word in words if word.endswith(_SOURCE_SUFFIXES)]
    paths += [name.replace(".", os.sep) + ".py" for flag, name in pairwise(words) if flag == "-m"]
    files = filter(os.path.isfile, (os.path.join(scenario.cwd or "", path) for path in paths))
    return os.fsencode(" ".join(words)), b"\n".join(map(linux.read, files))


def _names_only_nccl(command: bytes, scripts: bytes) -> bool:
    """Return whether a run without GPUs is unlikely to work. The command has the last word on the backend."""
    return (set(_BACKENDS.findall(command)) or set(_BACKENDS.findall(scripts))) == {b"nccl"}


def _has_worked_over_nccl(run: Run) -> bool:
    processes = [process for launch in run.history.launches for process in launch.processes]
    has_failed = is_fatal(run) and not is_too_long(run)
    return any(process.simulates_nccl for process in processes) and not (has_failed or run.verdict == "skip")


def are_gpus_worth_trying(run: Run) -> bool:
    """Return whether a run without GPUs failed for lack of them, or did less than a training job does."""
    if run.scenario.gpus or run.verdict == "error":
        return False
    if not run.history.launches:
        return run.verdict == "skip"  # The machine lacks the scenario's backend.
    launch = run.history.launches[0]
    has_met, has_operations, has_steps = _progress(launch)
    if is_too_long(run) or launch.out_of_memory:  # It has not had the time to show more than this.
        return not has_met
    if _has_failed_for_lack_of_gpus(run) or not (has_met and has_operations):
        return True
    files = {call.site.file for call in launch.calls if call.site}
    return not has_steps and any(_MENTIONS_GPUS.search(linux.read(file)) for file in files)


def why_gpus_are_needed(plain: Run, simulated: Run) -> str | None:
    """Compare a run without GPUs and one with simulated ones. Return None if the second did no better."""
    if not simulated.history.launches:
        return None
    if not plain.history.launches:
        return plain.reasons[0]
    without, with_gpus = plain.history.launches[0], simulated.history.launches[0]
    if _has_failed_for_lack_of_gpus(plain) or _gets_past_its_own_check(without, with_gpus):
        return "the job fails without them"
    if simulated.verdict != "skip" and _progress(with_gpus) <= _progress(without):
        return None
    if not is_fatal(plain):
        return "without them the job exits 0 with its work undone, or its ranks train alone"
    # Without this test, a failure that comes and goes would be taken for a lack of GPUs.
    has_used_them = simulated.verdict == "skip" or any(p.simulates_nccl for p in with_gpus.processes)
    return "the job fails without them" if has_used_them else None


def _has_failed_for_lack_of_gpus(run: Run) -> bool:
    """Count an exception that a wrapper such as hydra has printed, as well as an uncaught one."""
    processes = run.history.launches[0].processes
    printed = filter(None, map(printed_error, processes))
    return gpus.lacked_gpu(processes) or any(is_lack_of_gpu(error.message) for error in printed)


def _gets_past_its_own_check(without: Launch, with_gpus: Launch) -> bool:
    """Return whether an error of the job's own that speaks of GPUs is gone, although another may follow."""

    def errors_in(launch: Launch) -> set[str]:
        errors = (process.error or printed_error(process) for process in launch.processes)
        return {error.message for error in errors if error}

    gone = errors_in(without) - errors_in(with_gpus)
    return any(_MENTIONS_GPUS.search(os.fsencode(message)) for message in gone)


def _progress(launch: Launch) -> tuple[bool, bool, bool]:
    """Return whether the ranks met in a group, communicated, and took an optimizer step."""
    ops = {call.op for call in launch.calls}
    has_met = any(group.size > 1 for group in launch.groups)
    return has_met, not ops.isdisjoint(OPERATIONS), "step" in ops


def guess_checkpoints(training: Training) -> list[Globs]:
    """Guess which of the user's files that the job has read are checkpoints. The likeliest guess is first."""
    paths = [
        read.path
        for read in reversed(training.folder.reads)
        if not (
            read.file or read.call.failure or read.path.endswith(_SOURCE_SUFFIXES) or is_in_a_cache(read.path)
        )
    ]
    if training.succeeded and training.saves and training.steps > 1:
        # A job that has saved has shown what its checkpoints are called.
        saved = {pattern_of(file.path) for save in training.saves for file in save.files}
        paths = [path for path in paths if pattern_of(path) in saved]
    inside = _guesses_inside([path for path in paths if not os.path.isabs(path)])
    elsewhere = (globs for path in paths if os.path.isabs(path) for globs in _guesses_elsewhere(path))
    return list(dict.fromkeys([*inside, *elsewhere]))[:_MOST_GUESSES]


def is_confirmed(globs: Globs, without: Training, with_them: Training) -> bool:
    """Return whether, without these files, the job ends well, takes more steps and writes them itself."""
    written = [file.path for file in without.folder.written]
    are_written = (
        any(fnmatch.fnmatch(path, pattern) or fnmatch.fnmatch(path, f"{pattern}/*") for path in written)
        for pattern in globs
    )
    return without.succeeded and without.steps > with_them.steps and all(are_written)


def _guesses_inside(paths: list[str]) -> Iterator[Globs]:
    """Guess whole folders first, as they may hold older checkpoints on which the job would fall back."""
    for depth in (1, 2):
        patterns = dict.fromkeys(_glob(path.split(os.sep)[:depth]) for path in paths)
        globs = tuple(pattern for pattern in patterns if os.pardir not in pattern)
        if globs:
            yield globs
        yield from ((pattern,) for pattern in globs)


def _guesses_elsewhere(path: str) -> Iterator[Globs]:
    """Guess for a file outside the working folder: its whole folder, a series of folders, or of files."""
    folder, name = os.path.split(path)
    above, last = os.path.split(folder)
    yield (os.path.join(glob.escape(folder), "*"),)
    if is_numbered(folder):
        yield (os.path.join(glob.escape(above), _glob([last])),)
    yield (os.path.join(glob.escape(folder), _glob([name])),)


def _glob(parts: list[str]) -> str:
    return re.sub(r"\d+", "*", glob.escape(os.sep.join(parts)))
