"""The files that all processes of one test's run share: their notes, and counters."""

from __future__ import annotations

import json
import os

from faultlab.protocol.existing_tests import NOTES_VARIABLE, Note
from faultlab.protocol.plan import FOLDER_VARIABLE

# These reach no point, and a test that patches the functions does not change them.
_open, _write, _seek, _close = os.open, os.write, os.lseek, os.close
_encode = json.JSONEncoder(default=repr, skipkeys=True).encode


def write(note: Note) -> None:
    if path := os.environ.get(NOTES_VARIABLE):
        append(path, note)


def append(path: str, entry: object) -> None:
    """Add a line of JSON to a file at once, as the process may be killed."""
    _append(path, _encode(entry).encode() + b"\n")


def count(name: str) -> int:
    """Add one to a counter that all processes share, and return its new value."""
    return _append(os.path.join(os.environ[FOLDER_VARIABLE], f"count-of-{name}"), b"1")


def _append(path: str, data: bytes) -> int:
    fd = _open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        _write(fd, data)
        return _seek(fd, 0, os.SEEK_CUR)
    finally:
        _close(fd)
