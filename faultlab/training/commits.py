"""Tells whether a job had committed a save before it was stopped, and what an unfinished save lacks.

Jobs commit a save in many ways: they rename a file or a folder, write a `latest` marker, or wait for a
background thread. None of these is recognized by name. Instead, a run with no fault shows which writes and
renames belong to a save, and a save is *whole* once the job has completed as many of them, at the same lines
and on the same ranks.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from pathlib import PurePath
from typing import NamedTuple

from faultlab.grouping import by_key
from faultlab.history.model import Process
from faultlab.protocol.points import path_of
from faultlab.training.files import Change, File
from faultlab.training.model import Attempt, Training
from faultlab.training.saves import is_numbered, pattern_of
from faultlab.wording import counted, listed

Moment = tuple[int, float]  # a launch's number, and a time in that launch
Role = tuple[int | None, str, str, str]  # a rank, a kind of change, the user's line and a library's line

_MOST_NAMED = 3  # More file names would bury the rest of a finding's sentence.


@dataclass(eq=False)
class BegunSave:
    """What one attempt did towards one save."""

    attempt: Attempt
    turn: int  # For a save in the background, this is only an upper bound.
    step: int
    files: list[File]
    count: int = 0  # If the job saves in the background, a fault-free run makes so many saves like this.
    # Where the save left each file that it wrote. This includes markers and other small files.
    paths: dict[File, str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)  # the writes and renames that it completed
    is_whole: bool = False

    @property
    def is_in_background(self) -> bool:
        return any(file.is_from_background for file in self.files)

    def kind_of(self, file: File) -> str:
        """Return a key that is equal for the files which different saves leave in the same place."""
        return pattern_of(self.paths[file])

    def is_like(self, other: BegunSave) -> bool:
        """Return whether the same code wrote both saves."""
        mine, theirs = ({line_of(file.changes[0]) for file in save.files} for save in (self, other))
        return self.count == other.count and not mine.isdisjoint(theirs)


_begun: weakref.WeakKeyDictionary[Training, list[BegunSave]] = weakref.WeakKeyDictionary()


def begun_saves(training: Training) -> list[BegunSave]:
    """Return the saves of all attempts, in order. The result is cached."""
    if training not in _begun:
        saves = _begun[training] = _group(training)
        changes = _changes_by_attempt(training)
        for index, save in enumerate(saves):
            later = (other for other in saves[index + 1 :] if other.attempt is save.attempt)
            begun = (other for other in later if other.is_in_background or not save.is_in_background)
            following = next(filter(save.is_like, begun), None)
            _add_changes(training, save, following, changes[save.attempt])
            save.is_whole = _is_whole(training, save, has_gone_on=following is not None)
    return _begun[training]


def saves_before(training: Training, attempt: Attempt) -> list[BegunSave]:
    earlier = training.attempts[: training.attempts.index(attempt)]
    return [save for save in begun_saves(training) if save.attempt in earlier]


def usual_saves(training: Training) -> list[BegunSave]:
    """Return the saves of an uninterrupted run or, if there is none, the job's own whole saves."""
    return [save for save in begun_saves(training.uninterrupted or training) if save.is_whole]


def usual_save(training: Training, turn: int, like: BegunSave | None = None) -> BegunSave | None:
    """Return the usual save that is nearest to a turn. With `like`, the same code must have written it."""
    saves = (save for save in usual_saves(training) if like is None or like.is_like(save))
    return min(saves, key=lambda save: abs(save.turn - turn), default=None)


def attempt_of(training: Training, change: Change) -> Attempt | None:
    """Return the attempt during which a rank, or any other process, made a change."""
    attempts = [attempt for attempt in training.attempts if attempt.launch is change.launch]
    own = [attempt for attempt in attempts if change.process in attempt.processes.values()]
    begun = [attempt for attempt in attempts if start_of(attempt) <= change.when]
    return next(iter(own or begun[-1:] or attempts), None)


def start_of(attempt: Attempt) -> Moment:
    return attempt.launch.number, attempt.started_s


def first_turn_of(attempt: Attempt) -> Moment:
    """Return when all ranks had completed a turn. By then, they have loaded what they resume from."""
    firsts = (next((step.t for step in steps if step.is_turn), inf) for steps in attempt.taken.values())
    return attempt.launch.number, max(firsts)


def turn_at(training: Training, change: Change) -> int:
    """Return how many turns were complete at a change, as for a file that was written at that moment."""
    return training.turn_of(File("", change))


def line_of(change: Change) -> tuple[str, str]:
    """Return the user's line and the library's. They omit the folder, as each run may have its own copy."""
    return str(change.call.site), str(change.call.library)


def trail_of(file: File) -> Iterator[tuple[Change, str | None]]:
    """Yield each change of a file with the path that the file then had, which is None after its removal."""
    path = path_of(file.write.op) or ""
    for change in file.changes:
        if change.kind == "rename":
            path = change.call.detail["to"] + path.removeprefix(path_of(change.call.op) or "")
        yield change, None if change.kind == "remove" else path


def is_complete(file: File) -> bool:
    return not (file.is_torn or file.write.failure)


def loaded_to_resume(training: Training, attempt: Attempt) -> list[File]:
    """Return the files of earlier attempts that an attempt read before its first turn, in that order."""
    loaded, until = set(training.loaded_by(attempt)), first_turn_of(attempt)
    since = start_of(attempt) if training.attempts[0].launch is attempt.launch else (attempt.launch.number, 0)
    reads = (read for read in training.folder.reads if since <= (read.launch.number, read.call.t) <= until)
    return [read.file for read in reads if read.file and read.file in loaded]


def _group(training: Training) -> list[BegunSave]:
    """Group the saved files by attempt and save.

    A background thread writes its file some turns late, and each rank at another turn. So if a job has one,
    the files that a fault-free run writes equally often belong together, the first of each with the first.
    """
    steps = {file: save.step for save in training.saves for file in save.files}
    attempts = {file: attempt_of(training, file.changes[0]) for file in steps}
    usual = (training.uninterrupted or training).saved_files
    if not any(file.is_from_background for file in (*usual, *steps)):
        return [
            BegunSave(attempt, training.turn_of(files[0]), save.step, files)
            for save in training.saves
            for attempt, files in by_key(save.files, attempts.__getitem__).items()
            if attempt
        ]
    counts = Counter(map(_series_of, usual))
    keys = {
        file: (attempts[file], counts[series], index)
        for (_, series), files in by_key(steps, lambda file: (attempts[file], _series_of(file))).items()
        for index, file in enumerate(files)
    }
    saves = []
    for (attempt, count, _), files in by_key(steps, keys.__getitem__).items():
        first = next((file for file in files if file.is_from_background), files[0])
        if attempt and any(file.is_serialized for file in files):
            saves.append(BegunSave(attempt, training.turn_of(first), steps[first], files, count))
    return saves


def _series_of(file: File) -> tuple[Role, str, str]:
    """Return a key that is equal for the files which play the same part in different saves."""
    folder, name = os.path.split(path_of(file.write.op) or "")
    return _role_of(file.changes[0]), pattern_of(folder), name if is_numbered(folder) else pattern_of(name)


class _Made(NamedTuple):
    """A write or rename of one file."""

    change: Change
    turn: int
    file: File
    path: str


def _changes_by_attempt(training: Training) -> dict[Attempt | None, list[_Made]]:
    made = (
        _Made(change, turn_at(training, change), file, path)
        for file in training.folder.written
        for change, path in trail_of(file)
        if path and (file.mode != "append" or file.is_serialized)
    )
    return by_key(made, lambda each: attempt_of(training, each.change))


def _add_changes(training: Training, save: BegunSave, following: BegunSave | None, made: list[_Made]) -> None:
    """Give a save what its attempt changed from its turn on, until the next save like it."""
    own, own_writes = set(save.files), {file.changes[0] for file in save.files}
    save.paths = {file: path_of(file.write.op) or "" for file in save.files}

    def is_in_time(each: _Made) -> bool:
        if not save.is_in_background:
            return save.turn <= each.turn < (following.turn if following else inf)
        # A job commits a background save at any time before it begins the next one.
        when, process = each.change.when, each.change.process
        has_begun = each.file in own or _begin_of(save, process) <= when
        return has_begun and (following is None or when < _begin_of(following, process))

    in_time = [each for each in made if is_in_time(each) or each.change in own_writes]
    # A small file beside the tensors of another kind of save, such as a model's configuration, is theirs.
    tensors = [each for each in in_time if each.file.is_serialized]
    foreign = {os.path.dirname(each.path) for each in tensors} - {
        folder for each in tensors if each.file in own for folder in _folders_above(each.path)
    }
    small = (each for each in in_time if each.file not in own and not each.file.is_serialized)
    others = [each for each in small if os.path.dirname(each.path) not in foreign]
    # A file that is rewritten turn after turn, such as a heartbeat, commits nothing.
    by_role = by_key(others, lambda each: _role_of(each.change)).values()
    markers = [each for alike in by_role if len({each.turn for each in alike}) == 1 for each in alike]
    for each in [each for each in in_time if each.file in own] + markers:
        if each.change.kind == "write" or each.file in save.paths:
            save.paths[each.file] = each.path
            if is_complete(each.file) and (each.file.write.closed or each.file.mode == "link"):
                save.changes.append(each.change)
    save.changes = list(dict.fromkeys(save.changes))  # One rename of a folder moves many files.


def _folders_above(path: str) -> list[str]:
    return ["", *map(str, PurePath(path).parents)]


def _begin_of(save: BegunSave, process: Process) -> Moment:
    """Return when a process began its part of a background save, or else when any process did."""
    files = [file for file in save.files if file.is_from_background]
    return next((file for file in files if file.writer is process), files[0]).changes[0].when


def _role_of(change: Change) -> Role:
    return change.process.rank, change.kind, *line_of(change)


def _is_whole(training: Training, save: BegunSave, *, has_gone_on: bool) -> bool:
    if not all(map(is_complete, save.files)):
        return False
    if (has_gone_on and not save.is_in_background) or (len(training.attempts) == 1 and training.succeeded):
        return True
    usual = usual_save(training, save.turn, save) if training.uninterrupted else None
    if usual:
        return Counter(map(_role_of, usual.changes)) <= Counter(map(_role_of, save.changes))
    # No fault-free run makes such a save, as when SIGTERM brings it about. All ranks must outlive it.
    ranks = save.attempt.processes.values()
    began_s = min(file.write.t for file in save.files)
    is_undisturbed = all(firing.t < began_s for firing in save.attempt.launch.firings)
    return is_undisturbed and all(rank.exit and not (rank.exit.signal or rank.error) for rank in ranks)


class UnfinishedSave(NamedTuple):
    save: BegunSave
    folder: str
    lacking: list[str]  # the paths of the files that were not written
    stale: list[str]  # the paths of the files that still have their content from an earlier save
    is_loaded: bool  # The last attempt read part of the save, and did not then fall back on another.
    is_missed: bool  # The last attempt looked for what the save lacks, or read a file like it.

    def text(self) -> str:
        """Describe what is wrong, as in "checkpoint-4 lacks rng_1.pt"."""
        parts = [f"lacks {_list_files(self.lacking)}"] if self.lacking else []
        if self.stale:
            parts.append(f"has {_list_files(self.stale)} from an earlier save")
        return f"{self.folder or 'the checkpoint'} {listed(parts)}"


def unfinished_save(training: Training) -> UnfinishedSave | None:
    """Return the last save before the last attempt, if it lacks files that a whole save has."""
    saves = saves_before(training, training.attempts[-1]) if training.attempts else []
    usual = usual_save(training, saves[-1].turn, saves[-1]) if saves else None
    if not usual or saves[-1].is_whole:
        return None
    save, loaded = saves[-1], loaded_to_resume(training, training.attempts[-1])
    first = next((file for file in save.files if file in loaded), save.files[-1])
    folder = os.path.dirname(save.paths[first])
    written = Counter(_place_of(save, file) for file in save.files if is_complete(file))
    # The folder may still have a temporary name, so it is recognized by what the same line writes.
    folders = {pattern_of(folder)} | {
        os.path.dirname(usual.kind_of(file))
        for file in usual.files
        if line_of(file.changes[0]) == line_of(first.changes[0])
    }
    absent = []
    for file in usual.files:
        written[_place_of(usual, file)] -= 1
        if written[_place_of(usual, file)] < 0 and os.path.dirname(usual.kind_of(file)) in folders:
            absent.append(os.path.join(folder, os.path.basename(usual.paths[file])))
    older = {path for other in saves[:-1] for file, path in other.paths.items() if file in loaded}
    stale = [path for path in absent if path in older]
    lacking = [path for path in absent if path not in older]
    wanted = {_name_pattern(read.path) for read in training.reads if read.file in loaded or read.call.failure}
    missed = [path for path in lacking if _name_pattern(path) in wanted]
    # A shared folder also holds files that no resume needs, such as the best model.
    if not is_numbered(folder):
        lacking = missed
    if not (lacking or stale):
        return None
    return UnfinishedSave(save, folder, lacking, stale, _is_loaded(training, save), bool(missed or stale))


def _is_loaded(training: Training, save: BegunSave) -> bool:
    """Return whether a complete file of the save is the last of its name that some rank read."""
    loaded = set(loaded_to_resume(training, training.attempts[-1]))
    reads = (read for read in training.reads if read.file in loaded)
    last = {(read.call.process, _name_pattern(read.path)): read.file for read in reads}
    return any(file in last.values() and is_complete(file) for file in save.files)


def _place_of(save: BegunSave, file: File) -> tuple[int | None, str]:
    return file.writer.rank, _name_pattern(save.paths[file])


def _name_pattern(path: str) -> str:
    return pattern_of(os.path.basename(path))


def _list_files(paths: list[str]) -> str:
    names, more = list(map(os.path.basename, paths)), len(paths) - _MOST_NAMED
    return listed([*names[:_MOST_NAMED], counted(more, "more file")] if more > 0 else names)
