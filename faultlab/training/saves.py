"""Tells checkpoints from logs, and groups the checkpoint files into saves.

A log is a file that is text, or that is appended to. A resumed job has other logs than an uninterrupted one,
so logs are no part of the state that is compared.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from faultlab.history.model import Call
from faultlab.sandbox.paths import is_in_a_cache
from faultlab.training.files import File


def pattern_of(name: str) -> str:
    """Return a pattern that is equal for names which differ only in a step, rank, time or random number."""
    return re.sub(r"[0-9a-f]{6,}|\d+", "N", name)


def is_numbered(folder: str) -> bool:
    """Return whether a folder's name has a digit, which suggests that the folder holds a single save."""
    return any(character.isdigit() for character in os.path.basename(folder))


def is_cached(file: File) -> bool:
    """Return whether a file is a compiler's, or lies in a well-known cache such as Hugging Face's."""
    is_in_cache = "cache" in file.write.detail or (os.path.isabs(file.path) and is_in_a_cache(file.path))
    return is_in_cache or "compiler" in file.write.detail


def is_log(file: File) -> bool:
    """Return whether a file is a log, or is no more part of the job's state than one."""
    is_kept_open = file.writer.was_cut_off and not (file.content or file.write.closed or file.write.failure)
    return file.is_text or file.mode == "link" or is_cached(file) or is_kept_open


@dataclass(eq=False)
class Save:
    """The checkpoint files that the ranks wrote in one turn of the training loop."""

    step: int  # how many steps were complete
    files: list[File]

    @property
    def calls(self) -> list[Call]:
        """Return the writes and renames of the save, in order."""
        changes = {change for file in self.files for change in file.changes if change.kind != "remove"}
        return [change.call for change in sorted(changes, key=lambda change: change.when)]


def group_into_saves(written: Iterable[File], turn_of: Callable[[File], int]) -> list[list[File]]:
    """Return the files of each save, given all files in the order in which they were written."""
    groups: list[list[File]] = []
    for file in written:
        if is_log(file):
            continue
        if groups and _belongs_to(groups[-1], file, turn_of):
            groups[-1].append(file)
        else:
            groups.append([file])
    # If the job saves tensors while it trains, small files that it writes in other turns are no saves.
    saves = [group for group in groups if any(file.is_serialized for file in group)]
    if not any(turn_of(group[0]) for group in saves):
        saves = [
            group
            for group in groups
            if any(file.content and file.content.format != "marker" for file in group)
        ]
    heartbeats = _heartbeat_paths(groups, saves)
    saves = [[file for file in group if file.is_serialized or file.path not in heartbeats] for group in saves]
    return [group for group in saves if group]


def _heartbeat_paths(groups: list[list[File]], saves: list[list[File]]) -> set[str]:
    """Return the paths that are written with every save, and between saves too."""
    save_ids = set(map(id, saves))
    between = {file.path for group in groups if id(group) not in save_ids for file in group}
    return between.intersection(*({file.path for file in group} for group in saves[1:] or saves))


def _belongs_to(group: list[File], file: File, turn_of: Callable[[File], int]) -> bool:
    """Return whether a file is part of the same save as the files that were written just before it."""
    is_same_turn = turn_of(file) == turn_of(group[0])
    if file.launch is not group[0].launch:
        return is_same_turn and not _has_similar_file(group, file)
    if not file.is_from_background:
        return is_same_turn
    # A background thread may write its part of a save while the steps go on.
    is_rewrite = any(other.writer is file.writer and other.name == file.name for other in group)
    return not is_rewrite and (is_same_turn or not _has_similar_file(group, file))


def _has_similar_file(group: list[File], file: File) -> bool:
    return any(role_of(other) == role_of(file) for other in group)


def role_of(file: File) -> tuple[int | None, str]:
    """Return a key that is equal for the files which play the same part in different saves."""
    return file.writer.rank, pattern_of(file.name)
