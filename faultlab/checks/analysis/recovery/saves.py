"""Which of the written files are checkpoints, and which of those make up one save."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from faultlab.checks.analysis.recovery.files import File
from faultlab.history.model import Call

_WORDS = re.compile(r"[a-z]+")
_LOG_FILES = frozenset({
    "log", "logs", "metrics", "results", "stats", "summary", "report", "trace", "history", "tfevents",
    "wandb", "heartbeat", "pid", "lock", "cache",
})  # fmt: skip
# A number under such a name describes a launch and not the training, though two runs may agree on it.
_LOG_NUMBERS = frozenset({
    "log", "logs", "history", "time", "timestamp", "runtime", "elapsed", "duration", "date", "second",
    "seconds", "sec", "secs", "ms", "throughput", "memory", "mem", "pid", "port", "created", "saved",
    "resume", "resumed", "resumes", "restart", "restarts", "attempt", "attempts", "start", "args",
})  # fmt: skip


@dataclass(eq=False)
class Save:
    """The checkpoint files that the ranks wrote at one step."""

    step: int  # how many steps were done
    files: list[File]

    @property
    def calls(self) -> list[Call]:
        """Its writes and renames, in order."""
        changes = {change for file in self.files for change in file.changes if change.kind != "remove"}
        return [change.call for change in sorted(changes, key=lambda change: change.when)]

    @property
    def has_tensors(self) -> bool:
        return any(map(_is_serialized, self.files))


def words_of(name: str) -> set[str]:
    return set(_WORDS.findall(name.lower()))


def is_log_number(file: File, name: str) -> bool:
    return not _LOG_NUMBERS.isdisjoint(words_of(name)) or "args" in words_of(file.name)


def pattern_of(name: str) -> str:
    """Equal for names that differ only in a step, a rank, a time or a random number."""
    return re.sub(r"[0-9a-f]{6,}|\d+", "N", name)


def _is_serialized(file: File) -> bool:
    return file.content is not None and file.content.format in ("tensors", "shard", "damaged")


def _is_log(file: File) -> bool:
    if (
        file.mode in ("append", "link")
        or file.write.detail.get("compiler")
        or (file.content and file.content.format == "other")
    ):
        return True
    if os.path.isabs(file.path) and "cache" in words_of(file.path):
        return True
    return not _is_serialized(file) and not _LOG_FILES.isdisjoint(words_of(file.name))


def saves_among(
    written: Iterable[File], position: Callable[[File], int], step: Callable[[File], int]
) -> list[Save]:
    """`position` is equal for the files of one turn of the training loop, though collectives lie between."""
    groups: list[list[File]] = []
    for file in written:
        if _is_log(file):
            continue
        if groups and _continues(groups[-1], file, position):
            groups[-1].append(file)
        else:
            groups.append([file])
    # Beside a job's tensors, a small file that is written at other steps is a sign of life.
    kept = [group for group in groups if any(map(_is_serialized, group))]
    if not any(position(group[0]) for group in kept):
        kept = [group for group in groups if any(map(_holds_state, group))]
    return [Save(step(group[0]), group) for group in kept]


def _holds_state(file: File) -> bool:
    return file.content is not None and file.content.format != "marker"


def _continues(group: list[File], file: File, position: Callable[[File], int]) -> bool:
    """A background thread may write its part of a save while the steps go on."""
    if file.changes[0].launch is not group[0].changes[0].launch:
        return position(file) == position(group[0]) and not _repeats(group, file)
    in_background = file.write.thread != file.write.process.pid
    return position(file) == position(group[0]) or (in_background and not _repeats(group, file))


def _repeats(group: list[File], file: File) -> bool:
    own = (other for other in group if other.write.process.rank == file.write.process.rank)
    return any(pattern_of(other.name) == pattern_of(file.name) for other in own)
