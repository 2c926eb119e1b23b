"""Finds who left the file on which another rank, or a later launch, failed.

The rank that raises an error over a checkpoint is seldom at fault. The culprit is the rank that was still
writing the file, was killed while it saved, or moved the file away.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import PurePath
from typing import NamedTuple

from faultlab.checks import save_flaws
from faultlab.checks.analysis.blame import fault_activity
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.final_state import training_of
from faultlab.checks.printed_errors import printed_error
from faultlab.checks.save_flaws import WAIT_FIRST, WRITE_THEN_RENAME, Flaw
from faultlab.findings import Finding
from faultlab.history.model import Call, Firing, Process
from faultlab.protocol.events import Error
from faultlab.protocol.points import path_of
from faultlab.sandbox.paths import is_within
from faultlab.training.commits import UnfinishedSave, begun_saves, turn_at, unfinished_save
from faultlab.training.files import Change, File
from faultlab.training.model import Attempt, Training

TORN_CHECKPOINT = "torn-checkpoint"
CHECKPOINT_LOST = "checkpoint-lost"
_RECENT_CALLS = 256  # Only so many calls are searched, so that an old read at the same line is not blamed.


class FileBlame(NamedTuple):
    cause: str
    culprit: Process
    calls: list[Call]  # the evidence within this launch
    flaw: Flaw
    code: str = TORN_CHECKPOINT  # This is empty if the file was taken away within the same attempt.

    @property
    def hint(self) -> str:
        return self.flaw.remedy


def file_blame(facts: LaunchFacts, processes: Sequence[Process]) -> FileBlame | None:
    """Return who is to blame, if one of the processes failed by itself because of a file."""
    failed = {process: error for process in processes if (error := _own_error(facts, process))}
    return _blame_file_operation(facts, failed) or _blame_unfinished_save(facts, failed)


def loaded_unfinished(facts: LaunchFacts) -> FileBlame | None:
    """Return who is to blame, if the last attempt resumed from a save that a fault had interrupted."""
    training = training_of(facts)
    save = unfinished_save(training)
    return _blame_unfinished(facts, training, save) if save and save.is_loaded else None


def with_cause(facts: LaunchFacts, effect: Finding, blamed: FileBlame) -> Finding:
    """Put a flaw in saving before its effect. Its signature omits the effect, which depends on the fault."""
    flaw, culprit = blamed.flaw, blamed.culprit
    return replace(
        effect,
        message=f"{blamed.cause}; {effect.message}",
        code=blamed.code or effect.code,
        own_title="" if blamed.code else effect.own_title,
        severity="failure",
        site=flaw.call.site if flaw.call else None,
        library=flaw.call.library if flaw.call else None,
        culprits=() if culprit.role != "rank" or culprit.rank is None else (culprit.rank,),
        culprit_processes=(culprit,),
        detail=(*save_flaws.other_writes_in_place(training_of(facts), flaw), *effect.detail),
        hint=flaw.remedy,
        signature=flaw.signature,
    )


def harm_before(
    facts: LaunchFacts, training: Training, attempt: Attempt
) -> tuple[LaunchFacts, Firing | None]:
    """Return the fault that ended the attempt before this one, with the facts of its launch."""
    before = training.attempts[training.attempts.index(attempt) - 1]
    previous = facts.so_far[before.launch.number - 1]
    started = min(process.started for process in attempt.processes.values())
    return previous, previous.latest_harm(started if before.launch is attempt.launch else inf)


def _own_error(facts: LaunchFacts, process: Process) -> Error | None:
    """Return the error of a rank that failed, unless a peer or a fault made it fail. It may have no text."""
    if process.error:
        return None if process.error.origin else process.error
    lost_a_peer = any(wait.ended == "raised" for wait in facts.waits[process])
    if lost_a_peer or facts.hits(process) or not (process.exit and process.exit.code):
        return None
    return printed_error(process) or Error("", "")


def _blame_unfinished_save(facts: LaunchFacts, failed: dict[Process, Error]) -> FileBlame | None:
    """Explain ranks that failed before their first step, although no file operation of theirs failed.

    A loader may only list the files of a checkpoint, and open none. Its error then names the folder.
    """
    has_stepped = any(call.op == "step" for process in failed for call in process.calls)
    if not (failed and facts.launch.records_state) or has_stepped:
        return None
    training = training_of(facts)
    if len(training.attempts) < 2 or not set(failed) <= set(training.attempts[-1].processes.values()):
        return None
    if blamed := loaded_unfinished(facts):
        return blamed
    messages = " ".join(error.message for error in failed.values())
    save = unfinished_save(training)
    if save and save.folder and os.path.basename(save.folder) in messages:
        return _blame_unfinished(facts, training, save)
    previous, harm = harm_before(facts, training, training.attempts[-1])
    if not (harm and harm.call) or harm.call.op.startswith("read:") or not (path := path_of(harm.call.op)):
        return None
    # A folder further up counts only if it holds nothing but the save that was interrupted.
    whole = [each for other in begun_saves(training) if other.is_whole for each in other.paths.values()]
    above = [str(folder) for folder in PurePath(path).parents[1:-1]]
    own = [folder for folder in above if not any(is_within(each, folder) for each in whole)]
    for name in (path, os.path.dirname(path), *own):
        if name and os.path.basename(name) in messages:
            turn = turn_at(training, Change(previous.launch, harm.call))
            flaw = save_flaws.of_unfinished_save(training, turn, path)
            return _blame_victim(previous, harm, f"and left {name} incomplete", flaw)
    return None


def _blame_unfinished(facts: LaunchFacts, training: Training, unfinished: UnfinishedSave) -> FileBlame | None:
    path = (unfinished.stale + unfinished.lacking)[0]
    torn = next((file for file in unfinished.save.files if file.is_torn and file.path == path), None)
    flaw = save_flaws.of_unfinished_save(training, unfinished.save.turn, path, torn)
    return _blame_victim(
        *harm_before(facts, training, training.attempts[-1]), f"so {unfinished.text()}", flaw
    )


def _blame_victim(
    facts: LaunchFacts, harm: Firing | None, effect: str, flaw: Flaw, *calls: Call
) -> FileBlame | None:
    if not (harm and harm.targets):
        return None
    victim = harm.targets[0]
    cause = f"{fault_activity(facts, harm, victim).of([victim])}, {effect}"
    return FileBlame(cause, victim, list(calls), flaw)


def _blame_file_operation(facts: LaunchFacts, failed: dict[Process, Error]) -> FileBlame | None:
    """Explain a rank that read an unfinished file, or used a path that was gone or was never written."""
    suspects = {p: calls for p, error in failed.items() if (calls := _last_file_calls(p, error))}
    if not suspects:
        return None
    training = training_of(facts)
    files_read = {read.call: read.file for read in training.folder.reads}
    for process, calls in suspects.items():
        for call in calls:
            file = files_read.get(call)
            if file and _was_unfinished(file, facts, call):
                return blame_unfinished_file(facts, training, file, call)
        last = calls[0]
        change = training.folder.failed_because_of.get(last)
        if change and change.process is not process:
            return _blame_removal(facts, training, change, last)
        if blamed := _blame_never_written(facts, last):
            return blamed
    return None


def _blame_removal(facts: LaunchFacts, training: Training, change: Change, failed: Call) -> FileBlame:
    # The timeline shows a removal anyway, in one row with the rest of its tree.
    calls = [change.call, failed] if change.launch is facts.launch and change.kind != "remove" else [failed]
    if change.launch is facts.launch and change.process.attempt >= failed.process.attempt:
        flaw = Flaw(change.call, WAIT_FIRST, "early rename")
        return FileBlame(change.text(), change.process, calls, flaw, code="")
    flaw = save_flaws.of_removal(training, change, path_of(failed.op) or "")
    return FileBlame(change.text(), change.process, calls, flaw, CHECKPOINT_LOST)


def _last_file_calls(process: Process, error: Error) -> list[Call]:
    """Return the file operations at the line that raised, latest first, or else a final one elsewhere."""
    recent = [c for c in process.calls[-_RECENT_CALLS:] if c.op not in ("exit", "destroy") and not c.parent]
    if at_site := [call for call in reversed(recent) if path_of(call.op) and call.site == error.site]:
        return at_site
    recent = [call for call in recent if call.site or not path_of(call.op)]  # A traceback reads its source.
    if not process.error:  # The code that caught the error may have written to a log since.
        recent = [call for call in recent if not call.op.startswith(("write:", "mkdir:"))]
    return [recent[-1]] if recent and path_of(recent[-1].op) else []


def _was_unfinished(file: File, facts: LaunchFacts, read: Call) -> bool:
    closed = file.write.closed
    was_still_open = file.launch is facts.launch and closed is not None and closed.t > read.t
    return file.writer is not read.process and (file.is_torn or was_still_open)


def blame_unfinished_file(last: LaunchFacts, training: Training, file: File, *reads: Call) -> FileBlame:
    """Return who is to blame for a file that is torn, or that was still open when it was read."""
    writer = file.writer
    calls = [file.write, *reads] if file.launch is last.launch else list(reads)
    if not file.is_torn:
        cause = f"{writer.name} was still writing {file.path}"
        return FileBlame(cause, writer, calls, Flaw(file.write, WRITE_THEN_RENAME, "read while written"))
    flaw = save_flaws.of_torn_file(training, file)
    if move := next((change for change in file.changes[1:] if change.process is not writer), None):
        cause = f"{move.text()} before {writer.name} had finished writing {file.name}"
        return FileBlame(cause, move.process, calls, flaw)
    cause, facts = file.history(), last.so_far[file.launch.number - 1]
    if hits := facts.hits(writer):
        cause = f"{fault_activity(facts, hits[-1], writer).of([writer])}, and left {file.path} incomplete"
    return FileBlame(cause, writer, calls, flaw)


def _blame_never_written(last: LaunchFacts, call: Call) -> FileBlame | None:
    """Explain a read that found no file, in a folder that the job was filling when a fault stopped it."""
    training, path = training_of(last), path_of(call.op) or ""
    if not (call.failure and call.op.startswith("read:")) or path in training.folder.present:
        return None
    parent = os.path.dirname(path)
    for facts in reversed(last.so_far):
        harm = facts.latest_harm(call.process.started if facts is last else inf)
        others = (other for other in facts.launch.calls if other.process is not call.process)
        touches = [
            other
            for other in others
            if harm and not (other.op.startswith("read:") or other.process.started > harm.t)
            if (name := path_of(other.op)) and parent in (name, os.path.dirname(name))
        ]
        is_new_rank = all(rank.rank != call.process.rank for rank in facts.launch.ranks)
        if harm and harm.targets and touches and not (is_new_rank and call.process.role == "rank"):
            turn = turn_at(training, Change(facts.launch, touches[-1]))
            flaw = save_flaws.of_unfinished_save(training, turn, path)
            return _blame_victim(facts, harm, f"so {path} was never written", flaw, call)
    return None
