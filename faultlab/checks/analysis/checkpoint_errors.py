"""The errors inside a CheckpointException, which every rank raises if a save or load fails on one."""

from __future__ import annotations

import re

from faultlab.history.model import Error

_SECTION = re.compile(r"^Traceback \(most recent call last\): \(RANK \d+\)\n(?:  .*\n)*", re.MULTILINE)


def inner_errors(error: Error) -> list[Error]:
    """Where the history does not list them, they are read from its message."""
    if error.type != "CheckpointException":
        return []
    if error.members:
        return list(error.members)
    quoted = (section.strip().partition(": ") for section in _SECTION.split(error.message)[1:])
    return [Error(kind.rpartition(".")[2], message) for kind, _, message in quoted]
