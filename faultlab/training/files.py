"""Replays a job's file operations: what lies at each path, and who last wrote, renamed or removed it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from faultlab.history.model import Call, Content, Launch, Process
from faultlab.protocol.points import path_of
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
        return self.launch.number, self.call.t

    def text(self) -> str:
        """Such as "rank 0 renamed a to b at train.py:3"."""
        verb = {"write": "wrote", "rename": "renamed", "remove": "removed"}[self.kind]
        if self.kind == "write" and not (self.call.closed or _ended_well(self.call)):
            verb = "began to write"
        target = f" to {self.call.detail['to']}" if self.kind == "rename" else ""
        where = at(self.call.site, self.call.library)
        return f"{self.process.name} {verb} {path_of(self.call.op)}{target}{where}"


@dataclass(eq=False)
class File:
    """One writing of a file, followed through renames."""

    path: str  # the latest
    changes: list[Change]  # the write comes first
    content: Content | None  # None if it was not seen to be closed

    @property
    def write(self) -> Call:
        return self.changes[0].call

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def mode(self) -> str:
        return str(self.write.detail.get("mode"))

    @property
    def is_serialized(self) -> bool:
        """Whether it is in a format for tensors."""
        return self.content is not None and self.content.format in ("tensors", "shard", "damaged")

    @property
    def is_from_background(self) -> bool:
        return self.write.thread != self.write.process.pid

    @property
    def was_renamed(self) -> bool:
        return any(change.kind == "rename" for change in self.changes)

    @property
    def is_torn(self) -> bool:
        """Its writing ended early, and what is there cannot be parsed."""
        struck = any(firing.call is self.write for firing in self.changes[0].launch.firings)
        if self.content:
            is_unparsed = self.content.format in ("binary", "marker", "other", "shard")
            return self.content.format == "damaged" or (
                struck and is_unparsed and not _ended_well(self.write)
            )
        return self.mode != "link" and not self.write.closed and not _ended_well(self.write)

    def history(self, until: tuple[int, float] = (1 << 30, 0.0)) -> str:
        """Such as "rank 0 wrote a at train.py:3; rank 0 renamed a to b at train.py:4"."""
        first, *later = (change.text() for change in self.changes if change.when <= until)
        if self.is_torn:
            first = re.sub(" (wrote|began to write) ", " did not finish writing ", first, count=1)
        return "; ".join([first, *later[-1:]])


class Read(NamedTuple):
    launch: Launch
    call: Call
    file: File | None  # None if the job had not written one there, or it was gone
    gone: Change | None  # what had taken the file or its folder away

    @property
    def path(self) -> str:
        return path_of(self.call.op) or ""


@dataclass
class Folder:
    """The files that a job wrote, in its working folder or elsewhere."""

    present: dict[str, File] = field(default_factory=dict)
    written: list[File] = field(default_factory=list)  # in order, with those that are gone
    reads: list[Read] = field(default_factory=list)
    # The operations that failed on a path which an earlier one had taken away, each with that one.
    tripped: dict[Call, Change] = field(default_factory=dict)
    _gone: dict[str, Change] = field(default_factory=dict)

    @classmethod
    def after(cls, launches: Sequence[Launch]) -> Folder:
        folder = cls()
        for launch in launches:
            calls = [
                call for call in launch.calls if ":" in call.op and path_of(call.op) and not call.left_out
            ]
            for call in calls:
                folder._apply(Change(launch, call), path_of(call.op) or "")
        return folder

    def _apply(self, change: Change, path: str) -> None:
        call = change.call
        gone = next((self._gone[above] for above in _upwards(path) if above in self._gone), None)
        if call.failure and gone and path not in self.present:
            self.tripped[call] = gone
        if change.kind == "read":
            # Only a link can be both a file and the folder of another.
            file = next((self.present[above] for above in _upwards(path) if above in self.present), None)
            self.reads.append(Read(change.launch, call, file, None if file else gone))
        elif call.done is None or (call.failure and change.kind != "write"):
            return
        elif change.kind == "write":
            self._write(change, path)
        elif change.kind == "mkdir":
            self._exists(path)
        else:
            self._take_away(change, path, call.detail.get("to"))

    def _write(self, change: Change, path: str) -> None:
        file, other = (
            File(path, [change], change.process.state.contents.get(change.call)),
            self.present.get(path),
        )
        self.written.append(file)
        self._exists(path)
        if file.mode == "replace" and (change.call.failure or not change.call.closed):
            return  # only a temporary file was touched
        # Where ranks write one file at the same time, the last to close it saw what is left.
        overlaps = other and other.content and file.content and other.changes[0].launch is change.launch
        if not (overlaps and other.content.t > file.content.t):  # type: ignore[union-attr]
            self.present[path] = file

    def _exists(self, path: str) -> None:
        for above in _upwards(path):
            self._gone.pop(above, None)

    def _take_away(self, change: Change, path: str, target: str | None) -> None:
        if target == path:
            return
        inside = [path] if path in self.present else [p for p in self.present if p.startswith(path + os.sep)]
        self._gone[path] = change
        if target:
            self._exists(target)
            self.present.pop(target, None)
        for old in inside:
            file = self.present.pop(old)
            file.changes.append(change)
            if target:
                file.path = target + old.removeprefix(path)
                self.present[file.path] = file


def title_of(path: str) -> str:
    """A distributed checkpoint's tensors are recorded with its `.metadata`, but belong to its folder."""
    folder, name = os.path.split(path)
    return folder if folder and name.startswith(".metadata") else path


def _upwards(path: str) -> list[str]:
    """The path, and each folder above it."""
    parts = path.split(os.sep)
    return [os.sep.join(parts[:count]) for count in range(len(parts), 0, -1)]


def _ended_well(write: Call) -> bool:
    end = write.process.exit
    return not write.failure and end is not None and not (end.code or end.signal or end.ended_as)
