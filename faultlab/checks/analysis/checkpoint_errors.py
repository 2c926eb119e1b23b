"""The errors inside a CheckpointException, which every rank raises if a save or load fails on one."""

from __future__ import annotations

from faultlab.c10d.errors import CHECKPOINT_ERROR, quoted_checkpoint_errors
from faultlab.history.model import Error


def inner_errors(error: Error) -> list[Error]:
    """Where the history does not list them, they are read from its message."""
    if error.type != CHECKPOINT_ERROR:
        return []
    if error.members:
        return list(error.members)
    return [Error(kind, message) for kind, message in quoted_checkpoint_errors(error.message)]
