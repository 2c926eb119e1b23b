"""Finds who left the file on which another rank, or a later launch, failed.

The rank that raises an error over a checkpoint is seldom at fault. The culprit is the rank that was still
writing the file, was killed while it saved, or moved the file away.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from faultlab.checks.analysis.blame import fault_activity
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.final_state import training_of
from faultlab.history.model import Call, Firing, Process
from faultlab.protocol.points import path_of
from faultlab.training.commits import unfinished_save
from faultlab.training.files import File, Folder
from faultlab.training.model import Training

_RECENT_CALLS = 256  # Only so many calls are searched, so that an old read at the same line is not blamed.
_WRITE_THEN_RENAME = "Write under another name, and move the file into place with os.replace."
_MARK_COMPLETE = (
    "Write a checkpoint under another name and rename its folder once all ranks are done, "
    "or resume only from one that has the file which is written last."
)
_WAIT_FIRST = (
    "Let all ranks finish with a file or folder, as with a barrier, before one renames or removes it."
)


class FileBlame(NamedTuple):
    cause: str
    culprit: Process
    calls: list[Call]  # the evidence within this launch
    hint: str
    is_incomplete_save: bool = True


def file_blame(facts: LaunchFacts, processes: Sequence[Process]) -> FileBlame | None:
    """Return who is to blame, if one of the processes raised an error of its own because of a file."""
    failed = [process for process in processes if process.error and not process.error.origin]
    return _blame_file_operation(facts, failed) or _blame_unfinished_save(facts, failed)


def loaded_unfinished(facts: LaunchFacts) -> FileBlame | None:
    """Return who is to blame, if the last attempt loaded a save that a fault had interrupted."""
    training = training_of(facts)
    save = unfinished_save(training)
    if not (save and set(save.files).intersection(training.loaded_by(training.attempts[-1]))):
        return None
    return _blame_victim(*_previous_harm(facts, training), f"so {save.text()}")


def _blame_unfinished_save(facts: LaunchFacts, failed: Sequence[Process]) -> FileBlame | None:
    """Explain ranks that failed before their first step, although no file operation of theirs failed.

    A loader may only list the files of a checkpoint, and open none. Its error then names the folder.
    """
    if not (failed and facts.launch.records_state) or any(process.state.weights for process in failed):
        return None
    training = training_of(facts)
    if len(training.attempts) < 2 or not set(failed) <= set(training.attempts[-1].processes.values()):
        return None
    if blamed := loaded_unfinished(facts):
        return blamed
    messages = " ".join(process.error.message for process in failed if process.error)
    save, (previous, harm) = unfinished_save(training), _previous_harm(facts, training)
    if save and save.folder and os.path.basename(save.folder) in messages:
        return _blame_victim(previous, harm, f"so {save.text()}")
    path = path_of(harm.call.op) if harm and harm.call and not harm.call.op.startswith("read:") else None
    for name in (path, os.path.dirname(path or "")):
        if name and os.path.basename(name) in messages:
            return _blame_victim(previous, harm, f"and left {name} incomplete")
    return None


def _previous_harm(facts: LaunchFacts, training: Training) -> tuple[LaunchFacts, Firing | None]:
    """Return the fault that ended the attempt before the last, with the facts of its launch."""
    before, last = training.attempts[-2:]
    previous = facts.so_far[before.launch.number - 1]
    started = min(process.started for process in last.processes.values())
    return previous, previous.latest_harm(started if before.launch is last.launch else inf)


def _blame_victim(facts: LaunchFacts, harm: Firing | None, effect: str, *calls: Call) -> FileBlame | None:
    if not (harm and harm.targets):
        return None
    victim = harm.targets[0]
    cause = f"{fault_activity(facts, harm, victim).of([victim])}, {effect}"
    return FileBlame(cause, victim, list(calls), _MARK_COMPLETE)


def _blame_file_operation(facts: LaunchFacts, failed: Sequence[Process]) -> FileBlame | None:
    """Explain a rank that read an unfinished file, or used a path that was gone or was never written."""
    suspects = {process: calls for process in failed if (calls := _last_file_calls(process))}
    if not suspects:
        return None
    folder = Folder([each.launch for each in facts.so_far])
    files_read = {read.call: read.file for read in folder.reads}
    for process, calls in suspects.items():
        for call in calls:
            file = files_read.get(call)
            if file and _was_unfinished(file, facts, call):
                return _blame_unfinished_file(facts, file, call)
        last = calls[0]
        change = folder.failed_because_of.get(last)
        if change and change.process is not process:
            is_earlier = change.launch is not facts.launch or change.process.attempt < process.attempt
            # The timeline shows a removal anyway, in one row with the rest of its tree.
            is_evidence = change.launch is facts.launch and change.kind != "remove"
            evidence = [change.call, last] if is_evidence else [last]
            hint = _MARK_COMPLETE if is_earlier else _WAIT_FIRST
            return FileBlame(change.text(), change.process, evidence, hint, is_incomplete_save=is_earlier)
        if blamed := _blame_never_written(facts, folder, last):
            return blamed
    return None


def _last_file_calls(process: Process) -> list[Call]:
    """Return the file operations at the line that raised, latest first, or else a final one elsewhere."""
    site = process.error.site if process.error else None
    recent = [c for c in process.calls[-_RECENT_CALLS:] if c.op not in ("exit", "destroy") and not c.parent]
    if at_site := [call for call in reversed(recent) if path_of(call.op) and call.site == site]:
        return at_site
    return [recent[-1]] if recent and path_of(recent[-1].op) else []


def _was_unfinished(file: File, facts: LaunchFacts, read: Call) -> bool:
    closed = file.write.closed
    was_still_open = file.launch is facts.launch and closed is not None and closed.t > read.t
    return file.writer is not read.process and (file.is_torn or was_still_open)


def _blame_unfinished_file(last: LaunchFacts, file: File, read: Call) -> FileBlame:
    writer = file.writer
    calls = [file.write, read] if file.launch is last.launch else [read]
    if not file.is_torn:
        cause = f"{writer.name} was still writing {file.path}"
        return FileBlame(cause, writer, calls, _WRITE_THEN_RENAME, is_incomplete_save=False)
    if move := next((change for change in file.changes[1:] if change.process is not writer), None):
        cause = f"{move.text()} before {writer.name} had finished writing {file.name}"
        return FileBlame(cause, move.process, calls, _WAIT_FIRST)
    cause, facts = file.history(), last.so_far[file.launch.number - 1]
    if hits := facts.hits(writer):
        cause = f"{fault_activity(facts, hits[-1], writer).of([writer])}, and left {file.path} incomplete"
    hint = _MARK_COMPLETE if os.path.dirname(file.path) else _WRITE_THEN_RENAME
    return FileBlame(cause, writer, calls, hint)


def _blame_never_written(last: LaunchFacts, folder: Folder, call: Call) -> FileBlame | None:
    """Explain a read that found no file, in a folder that the job was filling when a fault stopped it."""
    path = path_of(call.op) or ""
    if not (call.failure and call.op.startswith("read:")) or path in folder.present:
        return None
    parent = os.path.dirname(path)
    for facts in reversed(last.so_far):
        harm = facts.latest_harm(call.process.started if facts is last else inf)
        touched = (path_of(other.op) for other in facts.launch.calls if other.process is not call.process)
        if harm and harm.targets and any(parent in (name, os.path.dirname(name)) for name in touched if name):
            return _blame_victim(facts, harm, f"so {path} was never written", call)
    return None
