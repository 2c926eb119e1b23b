"""Names the line to change in a job's way of saving, and the remedy.

The caller has found a checkpoint that is torn, unfinished or gone. The history shows how the job saves, so
the remedy is one that the job does not apply yet. The line and the kind of a flaw do not depend on where in
the save the fault struck, so that all runs which show one bug name it alike.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from faultlab.history.model import Call
from faultlab.protocol.points import path_of
from faultlab.training import commits
from faultlab.training.commits import BegunSave, is_complete, line_of, usual_save, usual_saves
from faultlab.training.files import Change, File
from faultlab.training.lost_saves import Damage
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of
from faultlab.wording import at

WRITE_THEN_RENAME = "Write under another name, and move the file into place with os.replace."
WAIT_FIRST = (
    "Let all ranks finish with a file or folder, as with a barrier, before one renames or removes it."
)
_CLOSE_FIRST = "Rename the file only once it is closed, and only if writing it raised no error."
_MARK_LAST = "Write {marker} last, once all ranks have finished their files, as after a barrier."
_SKIP_TEMPORARY = (
    "The job resumed from {path}, which was still waiting for its rename. Choose a temporary name that the "
    "search for checkpoints does not match."
)
_NEW_FOLDER = (
    "Write each checkpoint into a new folder, and switch to that with one rename once all ranks are done."
)
_RENAMED_SINGLY = (
    "The files are moved into place one by one, so a failure in between leaves only some of them. Put them "
    "in one file, or in a new folder that is renamed once all ranks are done."
)
_MARK_COMPLETE = (
    "Write a checkpoint under another name and rename its folder once all ranks are done, "
    "or resume only from one that has a marker which is written after a barrier."
)
_DROP_REMOVAL = "Delete this removal: os.replace overwrites {path} in one step, so that it is never missing."
_KEEP_FOLDER = (
    "A rename cannot replace a folder in one step. Give each checkpoint a folder of its own, and remove the "
    "old one after the new one is in place."
)
_KEEP_ONE = "Remove a checkpoint only once all ranks have committed the next one."
_KEEP_AT_START = "Leave the checkpoints of an earlier launch in place, at least until the job has saved anew."
_FALL_BACK = (
    "After this rename there is no {path} until the next one is in place. Resume from {moved} in that "
    "case, or keep the older checkpoint with a copy or a hard link instead."
)
_NOT_ATOMIC = "incomplete save"  # A save that is not atomic is one bug, whichever of its files a fault hits.


class Flaw(NamedTuple):
    call: Call | None  # the write, rename or removal to change
    remedy: str
    kind: str = _NOT_ATOMIC

    @property
    def signature(self) -> str:
        site = self.call.site if self.call and self.kind != _NOT_ATOMIC else None
        return f"resume||{site or ''}|{self.kind}"


def of_torn_file(training: Training, file: File) -> Flaw:
    """Return the flaw that let a half-written file be taken for a whole one."""
    if move := next((change for change in file.changes if change.kind == "rename"), None):
        if move.process is not file.writer:
            return Flaw(move.call, WAIT_FIRST, "early rename")
        if move.launch is file.launch:
            return Flaw(move.call, _CLOSE_FIRST, "early rename")
    return of_unfinished_save(training, training.turn_of(file), path_of(file.write.op) or "", file)


def of_unfinished_save(training: Training, turn: int, path: str, torn: File | None = None) -> Flaw:
    """Return the flaw in the save of this turn, which left `path` missing, stale or `torn`."""
    last = training.attempts[-1] if len(training.attempts) > 1 else None
    written = [
        file
        for file in training.folder.written
        if training.turn_of(file) >= turn and commits.attempt_of(training, file.changes[0]) is not last
    ]
    loaded = commits.loaded_to_resume(training, last) if last else []
    if flaw := _early_commit(training, path, written, loaded) or _temporary_name(training, written, loaded):
        return flaw
    usual = usual_save(training, turn)
    folder = pattern_of(os.path.dirname(path))
    parts = [f for f in usual.files if os.path.dirname(usual.kind_of(f)) == folder] if usual else []
    is_reused = _is_reused(training, path)
    if torn:
        is_alone = len(parts) <= 1 or (not folder and len({file.path for file in loaded}) <= 1)
        if is_alone or (is_reused and not torn.is_serialized and torn not in training.saved_files):
            return Flaw(torn.write, WRITE_THEN_RENAME)
        if is_reused:
            return Flaw(torn.write, f"{WRITE_THEN_RENAME} {_NEW_FOLDER.replace('Write', 'Better, write')}")
    if not (usual and parts):
        return Flaw(written[0].write if written else None, _MARK_COMPLETE)
    first = min(parts, key=lambda file: (not file.is_serialized, file.writer.rank or 0, file.write.t))
    # A line of this run is preferred, as the fault-free run had another copy of the program.
    own = (file for file in training.folder.written if line_of(file.changes[0]) == line_of(first.changes[0]))
    call = next(own, first).write
    if all(_is_moved_into_place(usual, file) for file in parts if file.is_serialized):
        return Flaw(call, _RENAMED_SINGLY)
    return Flaw(call, _NEW_FOLDER if is_reused else _MARK_COMPLETE)


def of_damage(training: Training, damage: Damage) -> Flaw:
    """Return the flaw that destroyed a whole save before the next one was whole."""
    change, successor = damage.change, damage.successor
    if successor and not is_complete(successor) and change in successor.changes:
        return of_torn_file(training, successor)
    if change in damage.file.changes:
        return of_removal(training, change, damage.path)
    return of_unfinished_save(training, commits.turn_at(training, change), damage.path)


def of_removal(training: Training, change: Change, path: str) -> Flaw:
    """Return the flaw in a removal or rename that took the checkpoint at `path` away."""
    attempt = commits.attempt_of(training, change)
    if attempt and attempt is not training.attempts[0] and change.when < commits.first_turn_of(attempt):
        return Flaw(change.call, _KEEP_AT_START, "checkpoint removed")
    at_path = [file for save in usual_saves(training) for file in save.paths if save.paths[file] == path]
    trails = (pair for file in at_path for pair in commits.trail_of(file))
    moves = [move for move, place in trails if move.kind == "rename" and place == path]
    is_reused = _is_reused(training, path)
    if is_reused and not moves:  # The next save is written in place, and both need the same repair.
        is_folder = os.path.dirname(path) and len(training.saves[0].files) > 1
        remedy = _NEW_FOLDER if is_folder else WRITE_THEN_RENAME
        return Flaw(change.call, f"Keep the old checkpoint until the new one is whole. {remedy}")
    if change.kind == "rename":
        remedy = _FALL_BACK.format(path=path_of(change.call.op), moved=change.call.detail["to"])
    elif is_reused:
        remedy = _DROP_REMOVAL.format(path=path) if moves[0].call.detail["to"] == path else _KEEP_FOLDER
    else:
        remedy = _KEEP_ONE
    return Flaw(change.call, remedy, "checkpoint removed")


def other_writes_in_place(training: Training, flaw: Flaw) -> list[str]:
    """Describe the other lines that overwrite a checkpoint in place, as they have the same signature."""
    if not flaw.call or flaw.kind != _NOT_ATOMIC:
        return []
    others = {
        str(file.write.site): f"{path} is overwritten in place too{at(file.write.site, file.write.library)}"
        for save in usual_saves(training)
        for file, path in save.paths.items()
        if file.is_serialized and not _is_moved_into_place(save, file) and _is_reused(training, path)
    }
    return [line for site, line in others.items() if site != str(flaw.call.site)]


def _early_commit(training: Training, path: str, written: list[File], loaded: list[File]) -> Flaw | None:
    """Find a rename or a marker by which the job declared the save whole, although `path` was not."""
    for file in written:
        for change in file.changes:
            if change.kind == "rename" and path.startswith(change.call.detail["to"] + os.sep):
                return Flaw(change.call, WAIT_FIRST, "early rename")
    if _is_reused(training, path):
        return None
    for index, file in enumerate(written):
        is_pointer = file in loaded and not file.is_serialized and _is_reused(training, file.path)
        is_empty = file.content is not None and file.content.format == "marker"
        is_beside = is_empty and os.path.dirname(file.path) == os.path.dirname(path)
        is_last = not any(other.writer is file.writer for other in written[index + 1 :])
        follows_data = any(other.writer is file.writer and other.is_serialized for other in written[:index])
        if is_complete(file) and (is_pointer or (is_beside and is_last and follows_data)):
            return Flaw(file.write, _MARK_LAST.format(marker=file.name), "early marker")
    return None


def _temporary_name(training: Training, written: list[File], loaded: list[File]) -> Flaw | None:
    """Find a file that the job loaded before the rename which would have committed it."""
    renamed = {
        line_of(file.changes[0])
        for save in usual_saves(training)
        for file, path in save.paths.items()
        if path != path_of(file.write.op)
    }
    kinds = {save.kind_of(file) for save in usual_saves(training) for file in save.paths}
    for file in written:
        path = path_of(file.write.op) or ""
        is_waiting = line_of(file.changes[0]) in renamed and not file.was_renamed
        if file in loaded and is_waiting and pattern_of(path) not in kinds:
            return Flaw(file.write, _SKIP_TEMPORARY.format(path=path), "temporary name")
    return None


def _is_moved_into_place(save: BegunSave, file: File) -> bool:
    return file.mode == "replace" or save.paths[file] != path_of(file.write.op)


def _is_reused(training: Training, path: str) -> bool:
    """Return whether several saves leave a file at this path."""
    return sum(path in save.paths.values() for save in usual_saves(training)) > 1
