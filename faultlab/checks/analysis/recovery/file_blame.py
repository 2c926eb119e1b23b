"""Who left the file over which another rank, or a later launch, failed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from faultlab.checks.analysis.activity import fault_activity
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.analysis.recovery.files import Change, File, Folder
from faultlab.history.model import Call, Process
from faultlab.protocol.points import path_of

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
    """For ranks that raised an error of their own right after a file operation."""
    failed = [process for process in processes if process.error and not process.error.origin]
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
            evidence = [call] if change.launch is not facts.launch else [change.call, call]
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
