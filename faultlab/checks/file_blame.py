"""Who left the file over which another rank, or a later launch, failed."""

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
from faultlab.training.causes import unfinished_save
from faultlab.training.files import Change, File, Folder
from faultlab.training.model import Training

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
    calls: list[Call]  # of this launch
    hint: str
    is_incomplete_save: bool


def file_blame(facts: LaunchFacts, processes: Sequence[Process]) -> FileBlame | None:
    """For ranks that raised an error of their own over a file."""
    failed = [process for process in processes if process.error and not process.error.origin]
    return _tripped(facts, failed) or _left_unfinished(facts, failed)


def loaded_unfinished(facts: LaunchFacts) -> FileBlame | None:
    """For a last attempt that went on from a save which a fault had interrupted."""
    job = training_of(facts)
    save = unfinished_save(job)
    if not (save and set(save.files).intersection(job.loaded_by(job.attempts[-1]))):
        return None
    return _interrupted(facts, job, f"so {save.text()}")


def _left_unfinished(facts: LaunchFacts, failed: Sequence[Process]) -> FileBlame | None:
    """A loader may only look at which files there are. Its error then names the folder."""
    if not (failed and facts.launch.records_state) or any(process.state.weights for process in failed):
        return None
    job = training_of(facts)
    if len(job.attempts) < 2 or not set(failed) <= set(job.attempts[-1].processes.values()):
        return None
    if blamed := loaded_unfinished(facts):
        return blamed
    messages = " ".join(process.error.message for process in failed if process.error)
    if (save := unfinished_save(job)) and save.folder and os.path.basename(save.folder) in messages:
        return _interrupted(facts, job, f"so {save.text()}")
    _, harm = _last_harm(facts, job)
    path = path_of(harm.call.op) if harm and harm.call and not harm.call.op.startswith("read:") else None
    folders = (path, os.path.dirname(path)) if path else ()
    named = next((folder for folder in folders if folder and os.path.basename(folder) in messages), None)
    return _interrupted(facts, job, f"and left {named} incomplete") if named else None


def _last_harm(facts: LaunchFacts, job: Training) -> tuple[LaunchFacts, Firing | None]:
    """The fault that ended the attempt before the last."""
    before, last = job.attempts[-2:]
    its = [*facts.earlier, facts][before.launch.number - 1]
    started = min(process.started for process in last.processes.values())
    return its, its.latest_harm(started if before.launch is last.launch else inf)


def _interrupted(facts: LaunchFacts, job: Training, effect: str) -> FileBlame | None:
    its, harm = _last_harm(facts, job)
    if not (harm and harm.targets):
        return None
    victim = harm.targets[0]
    cause = f"{fault_activity(its, harm, victim).of([victim])}, {effect}"
    return FileBlame(cause, victim, [], _MARK_COMPLETE, is_incomplete_save=True)


def _tripped(facts: LaunchFacts, failed: Sequence[Process]) -> FileBlame | None:
    lasts = [(process, calls) for process in failed if (calls := _last_file_calls(process))]
    if not lasts:
        return None
    all_facts = [*facts.earlier, facts]
    folder = Folder.after([one.launch for one in all_facts])
    reads = {read.call: read for read in folder.reads}
    for process, calls in lasts:
        for call in calls:
            read = reads.get(call)
            if read and read.file and _was_unfinished(read.file, facts, call):
                return _torn(all_facts, read.file, call)
        call = calls[0]
        if (change := folder.tripped.get(call)) and change.process is not process:
            is_earlier = change.launch is not facts.launch or change.process.attempt < process.attempt
            # A timeline shows a removal by itself, in one row with the rest of its tree.
            is_shown = change.launch is facts.launch and change.kind != "remove"
            evidence = [change.call, call] if is_shown else [call]
            hint = _MARK_COMPLETE if is_earlier else _WAIT_FIRST
            return FileBlame(change.text(), change.process, evidence, hint, is_earlier)
        if blamed := _never_written(all_facts, folder, call):
            return blamed
    return None


def _last_file_calls(process: Process) -> list[Call]:
    """Those at the line that raised, latest first; or else the last, if no other call followed it."""
    site = process.error.site if process.error else None
    own = [call for call in process.calls[-256:] if call.op not in ("exit", "destroy") and not call.parent]
    at_site = [call for call in reversed(own) if path_of(call.op) and call.site == site]
    return at_site or [call for call in own[-1:] if path_of(call.op)]


def _was_unfinished(file: File, facts: LaunchFacts, read: Call) -> bool:
    closed = file.write.closed
    is_racing = file.changes[0].launch is facts.launch and closed is not None and closed.t > read.t
    return file.write.process is not read.process and (file.is_torn or is_racing)


def _fault_on(all_facts: Sequence[LaunchFacts], change: Change) -> str | None:
    facts = all_facts[change.launch.number - 1]
    hits = facts.hits(change.process)
    return fault_activity(facts, hits[-1], change.process).of([change.process]) if hits else None


def _torn(all_facts: Sequence[LaunchFacts], file: File, read: Call) -> FileBlame:
    write = file.changes[0]
    calls = [write.call, read] if write.launch is all_facts[-1].launch else [read]
    if not file.is_torn:
        cause = f"{write.process.name} was still writing {file.path}"
        return FileBlame(cause, write.process, calls, _WRITE_THEN_RENAME, is_incomplete_save=False)
    mover = next((change for change in file.changes[1:] if change.process is not write.process), None)
    if mover:
        cause = f"{mover.text()} before {write.process.name} had finished writing {file.name}"
        return FileBlame(cause, mover.process, calls, _WAIT_FIRST, is_incomplete_save=True)
    fault = _fault_on(all_facts, write)
    cause = f"{fault}, and left {file.path} incomplete" if fault else file.history()
    hint = _MARK_COMPLETE if os.path.dirname(file.path) else _WRITE_THEN_RENAME
    return FileBlame(cause, write.process, calls, hint, is_incomplete_save=True)


def _never_written(all_facts: Sequence[LaunchFacts], folder: Folder, call: Call) -> FileBlame | None:
    """A read that found no file, in a folder that a job was filling when a fault stopped it."""
    path = path_of(call.op) or ""
    if not (call.failure and call.op.startswith("read:")) or path in folder.present:
        return None
    facts, above = all_facts[-1], os.path.dirname(path)
    for one in reversed(all_facts):
        harm = one.latest_harm(call.process.started) if one is facts else one.latest_harm()
        touched = (path_of(other.op) or "" for other in one.launch.calls if other.process is not call.process)
        if harm and harm.targets and any(above in (name, os.path.dirname(name)) for name in touched if name):
            victim = harm.targets[0]
            cause = f"{fault_activity(one, harm, victim).of([victim])}, so {path} was never written"
            return FileBlame(cause, victim, [call], _MARK_COMPLETE, is_incomplete_save=True)
    return None
