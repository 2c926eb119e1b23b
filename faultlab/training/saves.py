"""Which files, and which entries of a checkpoint, only describe a launch. They are no part of its state.

Which of the written files are checkpoints, and which of those make up one save.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from faultlab.history.model import Call
from faultlab.training.files import File

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILES = frozenset({
    "log", "logs", "metrics", "results", "stats", "summary", "report", "trace", "history", "tfevents",
    "wandb", "heartbeat", "pid", "lock", "cache", "loss", "losses", "curve", "curves", "timings", "profile",
})  # fmt: skip
_SERIES = frozenset({"history", "losses", "curve", "times", "timings"})
# Two fault-free runs may well agree on these, as when they are rounded or count restarts.
_NUMBERS = _SERIES | {
    "log", "logs", "time", "timestamp", "runtime", "walltime", "uptime", "wall", "elapsed", "duration",
    "date", "hours", "minutes", "second", "seconds", "sec", "secs", "ms", "eta", "speed", "throughput",
    "memory", "mem", "pid", "port", "created", "saved", "resume", "resumed", "resumes", "restart",
    "restarts", "attempt", "attempts", "launches", "start", "args",
}  # fmt: skip


def words_of(name: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(name)}


def is_named_as_log(path: str) -> bool:
    return not _FILES.isdisjoint(words_of(os.path.basename(path)))


def is_log(file: File) -> bool:
    """One that torch or NumPy wrote is not, whatever its name, since the job may well load it."""
    is_text = file.content and file.content.format == "other"
    if file.mode in ("append", "link") or file.write.detail.get("compiler") or is_text:
        return True
    if os.path.isabs(file.path) and "cache" in words_of(file.path):
        return True
    return not file.is_serialized and is_named_as_log(file.path)


def is_log_number(file: File, name: str) -> bool:
    return not _NUMBERS.isdisjoint(words_of(name)) or "args" in words_of(file.name)


def is_log_tensor(name: str) -> bool:
    return not _SERIES.isdisjoint(words_of(name.rpartition(".")[2]))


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
        return any(file.is_serialized for file in self.files)


def pattern_of(name: str) -> str:
    """Equal for names that differ only in a step, a rank, a time or a random number."""
    return re.sub(r"[0-9a-f]{6,}|\d+", "N", name)


def is_numbered(folder: str) -> bool:
    """Whether a folder seems to be that of one save."""
    return any(character.isdigit() for character in os.path.basename(folder))


def saves_among(
    written: Iterable[File], position: Callable[[File], int], step: Callable[[File], int]
) -> list[Save]:
    """`position` is equal for the files of one turn of the training loop, though collectives lie between."""
    groups: list[list[File]] = []
    for file in written:
        if is_log(file):
            continue
        if groups and _continues(groups[-1], file, position):
            groups[-1].append(file)
        else:
            groups.append([file])
    # Beside a job's tensors, small files that are written at other steps are no saves.
    kept = [group for group in groups if any(file.is_serialized for file in group)]
    if not any(position(group[0]) for group in kept):
        kept = [group for group in groups if any(map(_holds_state, group))]
    signs = _signs_of_life(groups, kept)
    kept = [[file for file in group if file.is_serialized or file.path not in signs] for group in kept]
    return [Save(step(group[0]), group) for group in kept if group]


def _signs_of_life(groups: list[list[File]], saves: list[list[File]]) -> set[str]:
    """The paths that are written with every save, and between saves too."""
    saving = set(map(id, saves))
    between = {file.path for group in groups if id(group) not in saving for file in group}
    return between.intersection(*({file.path for file in group} for group in saves[1:] or saves))


def _holds_state(file: File) -> bool:
    return file.content is not None and file.content.format != "marker"


def _continues(group: list[File], file: File, position: Callable[[File], int]) -> bool:
    """A background thread may write its part of a save while the steps go on."""
    if file.changes[0].launch is not group[0].changes[0].launch:
        return position(file) == position(group[0]) and not _repeats(group, file)
    if not file.is_from_background:
        return position(file) == position(group[0])
    own = (other.name for other in group if other.write.process is file.write.process)
    return file.name not in own and (position(file) == position(group[0]) or not _repeats(group, file))


def _repeats(group: list[File], file: File) -> bool:
    own = (other for other in group if other.write.process.rank == file.write.process.rank)
    return any(pattern_of(other.name) == pattern_of(file.name) for other in own)
