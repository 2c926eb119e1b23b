"""Finds a whole save that a job should have resumed from and did not, and the change that destroyed it.

Only files that are for resuming count, and no name tells which those are. If the job resumed, they are the
files like those that it resumed from. If it started over, they are the files that it failed to read. If it
read nothing, any file in which it saves its weights during training may be the one. A save is then lost only
if there was a whole one of each, so that a best model or an export alone never counts against the job.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from faultlab.training.commits import (
    BegunSave,
    Moment,
    first_turn_of,
    is_complete,
    loaded_to_resume,
    saves_before,
    trail_of,
    turn_at,
    usual_saves,
)
from faultlab.training.files import Change, File
from faultlab.training.model import Attempt, Training
from faultlab.training.saves import pattern_of


class Damage(NamedTuple):
    """What became of one file of a save."""

    file: File
    path: str  # where the save had left the file
    change: Change  # the removal, rename or write that took the file from there
    successor: File | None  # what the next attempt found at the path instead

    @property
    def leaves_gap(self) -> bool:
        return self.successor is None or not is_complete(self.successor)


class LostSave(NamedTuple):
    attempt: Attempt  # the attempt that fell back
    save: BegunSave
    damage: Damage | None  # None if the save was still there, and the job ignored it


def passed_over(training: Training, attempt: Attempt, *, repeats_steps: bool) -> LostSave | None:
    """Return the newest whole save, if the attempt went back further than that.

    `repeats_steps` says that the attempt is known to have taken all steps from where it began. Otherwise it
    may have taken only its step count from the save, and then it lacks state and has lost no save.
    """
    saves, loaded = saves_before(training, attempt), set(loaded_to_resume(training, attempt))
    newest = _newest_of_each_kind(saves, _kinds_for_resuming(training, attempt, attempt.resumed_from))
    if not newest or min(save.turn for save in newest) <= attempt.resumed_from:
        return None
    lost = _most_telling(training, attempt, newest)
    read = [save for save in saves if any(file in loaded and is_complete(file) for file in save.files)]
    as_new = [save for save in read if save.turn >= lost.save.turn]
    if attempt.resumed_from and any(save.is_in_background for save in as_new):
        return None  # Such a save holds an earlier turn than the one in which it was written.
    if as_new and not (lost.damage and lost.damage.leaves_gap):
        fell_back_to = max((save.turn for save in read if save not in as_new), default=0)
        if not repeats_steps or attempt.resumed_from > fell_back_to:
            return None
    return None if _is_cleared_at_end(training, lost) else lost


def destroyed(training: Training, attempt: Attempt) -> LostSave | None:
    """Return the newest whole save, if part of it was gone or torn when an attempt failed to start."""
    saves = saves_before(training, attempt)
    newest = _newest_of_each_kind(saves, _kinds_for_resuming(training, attempt, 0))
    lost = _most_telling(training, attempt, newest) if newest else None
    if not (lost and lost.damage and lost.damage.leaves_gap) or _is_cleared_at_end(training, lost):
        return None
    if lost.damage.file in loaded_to_resume(training, attempt):  # The job found it under its new name.
        return None
    return None if _has_successor(training, lost) else lost


def main_file(training: Training, files: list[File]) -> File:
    """Return the file that best stands for a checkpoint."""
    return _with_state(training, files)[0]


def _has_successor(training: Training, lost: LostSave) -> bool:
    """Return whether a later save, although not committed, had put all files like the lost ones in place."""

    def kinds(save: BegunSave) -> Counter[str]:
        return Counter(save.kind_of(file) for file in save.paths if is_complete(file))

    saves = saves_before(training, lost.attempt)
    return any(kinds(lost.save) <= kinds(later) for later in saves[saves.index(lost.save) + 1 :])


def kinds_loaded(training: Training) -> set[str]:
    """Return the kinds of files that the last attempt read in order to resume."""
    if not training.attempts:
        return set()
    attempt = training.attempts[-1]
    loaded = set(loaded_to_resume(training, attempt))
    return {save.kind_of(f) for save in saves_before(training, attempt) for f in save.files if f in loaded}


def _kinds_for_resuming(training: Training, attempt: Attempt, resumed_from: int) -> set[str]:
    saves, loaded = saves_before(training, attempt), set(loaded_to_resume(training, attempt))
    if resumed_from:
        sources = (save for save in saves if save.turn >= resumed_from and not loaded.isdisjoint(save.files))
        source = next(sources, None)
        files = [file for file in source.files if file in loaded] if source else []
        return {source.kind_of(file) for file in _with_state(training, files)} if source else set()
    reads = (read for read in training.folder.reads if read.call.process in attempt.processes.values())
    failed = {pattern_of(r.path) for r in reads if r.call.failure or (r.file and not is_complete(r.file))}
    kinds = {save.kind_of(file) for save in saves if save.is_whole and save.turn for file in save.files}
    return failed & kinds or _kinds_saved_in_training(training, saves)


def _kinds_saved_in_training(training: Training, own: list[BegunSave]) -> set[str]:
    """Return each kind of file that may be for resuming, judged by when it is saved and by what it holds."""
    reference = training.uninterrupted or training
    usual = [save for save in usual_saves(training) if save.turn]
    periodic = [save for save in usual if save.turn < reference.turns]
    if not periodic:  # The job may still save when it is told to stop.
        reference = training
        periodic = [save for save in own if save.is_whole and save.turn and not any(map(save.is_like, usual))]
    kinds = {file: save.kind_of(file) for save in periodic for file in save.files}
    files = _with_state(reference, list(kinds))
    # A file that is saved only at the end is an export, unless it holds more than any other does.
    most = max(map(_count_entries, files), default=0)
    richer = {
        save.kind_of(file)
        for save in usual
        for file in _with_state(reference, save.files)
        if files and _count_entries(file) > most and reference.holds_weights(file)
        if not any(map(save.is_like, periodic))
    }
    return {kinds[file] for file in files} | richer


def _with_state(training: Training, files: list[File]) -> list[File]:
    """Return the files that hold weights, or else those that hold tensors, or else all."""
    serialized = [file for file in files if file.is_serialized]
    return list(filter(training.holds_weights, serialized)) or serialized or files


def _count_entries(file: File) -> int:
    return len(file.content.tensors) + len(file.content.numbers) if file.content else 0


def _newest_of_each_kind(saves: list[BegunSave], kinds: set[str]) -> list[BegunSave]:
    """Return the newest whole save of each kind, or nothing if some kind has none."""
    newest = {save.kind_of(file): save for save in saves if save.is_whole for file in save.files}
    return list(dict.fromkeys(newest[kind] for kind in sorted(kinds))) if kinds <= newest.keys() else []


def _most_telling(training: Training, attempt: Attempt, saves: list[BegunSave]) -> LostSave:
    """Choose the damage that best explains a lost save: a gap, in a file that was wanted, made last."""
    until = first_turn_of(attempt)
    wanted = {read.path for read in training.folder.reads if read.call.process in attempt.processes.values()}
    found = {
        damage: save
        for save in saves
        for file, path in save.paths.items()
        if is_complete(file) and (damage := _damage_to(training, file, path, attempt, until))
        # A complete newer file harms a save only by making it a mixture, which the job must read to notice.
        if damage.leaves_gap or (path in wanted and file.is_serialized and len(save.files) > 1)
    }
    if not found:
        return LostSave(attempt, max(saves, key=lambda save: save.turn), None)
    damage = max(found, key=lambda each: (each.leaves_gap, each.path in wanted, each.change.when))
    return LostSave(attempt, found[damage], damage)


def _damage_to(training: Training, file: File, path: str, attempt: Attempt, until: Moment) -> Damage | None:
    """Return the first change that took a file from its path, before the attempt had read it or resumed."""
    reads = (read for read in training.folder.reads if read.call.process in attempt.processes.values())
    until = min([until, *((read.launch.number, read.call.t) for read in reads if read.path == path)])
    arrived = next(change.when for change, place in trail_of(file) if place == path)
    changes = [change for change in file.changes if arrived < change.when < until][:1]
    successors: dict[Change, File | None] = {}
    for other in training.folder.written:
        trail = [(change, place) for change, place in trail_of(other) if change.when < until]
        arrival = next((change for change, place in trail if place == path and change.when > arrived), None)
        # With "replace", a library that was interrupted has touched only its temporary file.
        if arrival and other.mode != "append" and (other.mode != "replace" or is_complete(other)):
            successors[arrival] = other if trail[-1][1] == path else None
    if not (changes or successors):
        return None
    first = min([*changes, *successors], key=lambda change: change.when)
    last = max(successors, key=lambda change: change.when, default=None)
    return Damage(file, path, first, successors[last] if last else None)


def _is_cleared_at_end(training: Training, lost: LostSave) -> bool:
    """Return whether the job removed its checkpoint on purpose, as it also does after a finished run."""
    finished, damage = training.uninterrupted, lost.damage
    if not (finished and damage and damage.change.kind == "remove"):
        return False
    is_kept = any(pattern_of(path) == pattern_of(damage.path) for path in finished.folder.present)
    return not is_kept and turn_at(training, damage.change) >= finished.turns
