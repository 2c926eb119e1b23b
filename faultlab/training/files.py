"""Replays a job's file operations, to know what lies at each path and who wrote, renamed or removed it.

Nothing here reads the disk. A `File` stands for one write, so a path that is overwritten has several.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from faultlab.history.model import Call, Launch, Process
from faultlab.protocol.points import path_of
from faultlab.sandbox.paths import TEMPORARY_NAME
from faultlab.wording import at


class Change(NamedTuple):
    """A write, a rename or a removal."""

    launch: Launch
    call: Call

    @property
    def process(self) -> Process:
        return self.call.process

    @property
    def kind(self) -> str:
        return self.call.op.partition(":")[0]

    @property
    def when(self) -> tuple[int, float]:
        """Return a key that orders changes across launches."""
        return self.launch.number, self.call.t

    def text(self, verb: str = "") -> str:
        """Describe the change, as in "rank 0 renamed a to b at train.py:3"."""
        if not verb and self.kind == "write":
            verb = "wrote" if self.call.closed or _ended_well(self.call) else "began to write"
        verb = verb or {"rename": "renamed", "remove": "removed"}[self.kind]
        target = f" to {self.call.detail['to']}" if self.kind == "rename" else ""
        where = at(self.call.site, self.call.library)
        return f"{self.process.name} {verb} {path_of(self.call.op)}{target}{where}"


class File:
    """One write of a file, followed through its renames and its removal."""

    def __init__(self, path: str, write: Change) -> None:
        self.path = path  # the latest path
        self.changes = [write]
        self.launch, self.write, self.writer = write.launch, write.call, write.process
        self.mode = str(self.write.detail.get("mode"))
        self.content = self.writer.state.contents.get(self.write)  # None if it was not seen to be closed

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_serialized(self) -> bool:
        """Return whether the file is in a format for tensors, even if it is damaged."""
        return self.content is not None and self.content.format in ("tensors", "shard", "damaged")

    @property
    def is_text(self) -> bool:
        """Return whether the file is lines of text, or is appended to as a log is."""
        return self.mode == "append" or (self.content is not None and self.content.format == "other")

    @property
    def is_from_background(self) -> bool:
        """Return whether a thread other than the main one wrote the file."""
        return self.write.thread != self.writer.pid

    @property
    def was_renamed(self) -> bool:
        return any(change.kind == "rename" for change in self.changes)

    @property
    def is_torn(self) -> bool:
        """Return whether the write ended early, and left nothing that can be parsed."""
        if self.content is None:
            return self.mode != "link" and not self.write.closed and not _ended_well(self.write)
        if self.content.format in ("binary", "marker", "other", "shard"):
            # The content of these formats does not show whether it is complete.
            had_fault = any(firing.call is self.write for firing in self.launch.firings)
            return had_fault and not _ended_well(self.write)
        return self.content.format == "damaged"

    def history(self, until: tuple[float, float] = (inf, inf)) -> str:
        """Describe the write and the last change before `until`, as in "rank 0 wrote a; rank 0 removed a"."""
        write, *later = (change for change in self.changes if change.when <= until)
        text = write.text("did not finish writing" if self.is_torn else "")
        return f"{text}; {later[-1].text()}" if later else text


class Read(NamedTuple):
    launch: Launch
    call: Call
    file: File | None  # None if the job had not written the path, or the file was gone
    gone: Change | None  # the change that had taken the file or its folder away

    @property
    def path(self) -> str:
        return path_of(self.call.op) or ""


class Folder:
    """The files that the given launches wrote and read, in the working folder or elsewhere."""

    def __init__(self, launches: Sequence[Launch], until_s: float = inf) -> None:
        """The last launch counts only up to the time `until_s`."""
        self.present: dict[str, File] = {}  # the files that are left at the end, by path
        self.written: list[File] = []  # all files in order, including those that are gone
        self.reads: list[Read] = []
        # Each operation that failed because its path was gone, with the change that took the path away.
        self.failed_because_of: dict[Call, Change] = {}
        self._gone: dict[str, Change] = {}
        for launch in launches:
            for call in launch.calls:
                path = path_of(call.op) if ":" in call.op else None
                if path and not call.left_out and (call.t <= until_s or launch is not launches[-1]):
                    self._apply(Change(launch, call), on_disk(launch, call, path))

    def _apply(self, change: Change, path: str) -> None:
        call = change.call
        gone = next((self._gone[above] for above in _with_parents(path) if above in self._gone), None)
        if call.failure and gone and path not in self.present:
            self.failed_because_of[call] = gone
        if change.kind == "read":
            # A parent can be a file too, if it is a link to a folder.
            file = next((self.present[above] for above in _with_parents(path) if above in self.present), None)
            self.reads.append(Read(change.launch, call, file, None if file else gone))
        elif call.done is None or (call.failure and change.kind != "write"):
            return
        elif change.kind == "write":
            self._write(File(path, change))
        elif change.kind == "mkdir":
            self._note_exists(path)
        else:
            to = call.detail.get("to")
            self._rename_or_remove(change, path, to and on_disk(change.launch, call, to))

    def _write(self, file: File) -> None:
        self.written.append(file)
        self._note_exists(file.path)
        if file.mode == "replace" and (file.write.failure or not file.write.closed):
            return  # The library touched only its temporary file.
        # If ranks write one file at the same time, the last to close it saw what is left.
        old = self.present.get(file.path)
        earlier = old.content if old and old.launch is file.launch else None
        if not (earlier and file.content and earlier.t > file.content.t):
            self.present[file.path] = file

    def _note_exists(self, path: str) -> None:
        for above in _with_parents(path):
            self._gone.pop(above, None)

    def _rename_or_remove(self, change: Change, path: str, target: str | None) -> None:
        if target == path:
            return
        inside = [path] if path in self.present else [p for p in self.present if p.startswith(path + os.sep)]
        self._gone[path] = change
        if target:
            self._note_exists(target)
            self.present.pop(target, None)
        for old in inside:
            file = self.present.pop(old)
            file.changes.append(change)
            if target:
                file.path = target + old.removeprefix(path)
                self.present[file.path] = file


def is_private_to_host(launch: Launch, path: str, *, is_copy: bool = False) -> bool:
    """Return whether each simulated host has another file under this name."""
    is_the_runs = is_copy or not os.path.isabs(path)
    return bool(launch.storage) and (
        path.startswith(TEMPORARY_NAME) or (launch.storage == "local" and is_the_runs)
    )


def on_disk(launch: Launch, call: Call, path: str) -> str:
    """Return a name that tells a host's own file from those of other hosts. The first host's keep theirs."""
    host = call.process.host
    if host and is_private_to_host(launch, path, is_copy="copy" in call.detail):
        return f"node{host}:/{path}"
    return path


def without_host(path: str) -> str:
    return re.sub(r"^node\d+:/", "", path)


def title_of(path: str) -> str:
    """Return the path to show, which is the folder for a distributed checkpoint's `.metadata`."""
    folder, name = os.path.split(path)
    return folder if folder and name.startswith(".metadata") else path


def ended_quietly(process: Process) -> bool:
    """Return whether the process ended by itself, with no signal and no error code."""
    end = process.exit
    return end is not None and not (end.code or end.signal or end.ended_as)


def _ended_well(write: Call) -> bool:
    return not write.failure and (ended_quietly(write.process) or write.process.was_cut_off)


def _with_parents(path: str) -> list[str]:
    parts = path.split(os.sep)
    return [os.sep.join(parts[:count]) for count in range(len(parts), 0, -1)]
