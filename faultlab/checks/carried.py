"""The errors inside a CheckpointException, which every rank raises if a save or load fails on one."""

from __future__ import annotations

import re

from faultlab.history.model import Error

_SECTION = re.compile(r"^Traceback \(most recent call last\): \(RANK \d+\)\n(?:  .*\n)*", re.MULTILINE)


def carried(error: Error) -> list[Error]:
    """They are read from its message, since they may come from other processes."""
    if error.type != "CheckpointException":
        return []
    quoted = (section.strip().partition(": ") for section in _SECTION.split(error.message)[1:])
    return [Error(kind.rpartition(".")[2], message) for kind, _, message in quoted]
