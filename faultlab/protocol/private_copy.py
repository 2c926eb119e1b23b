"""What the harness and a process in a private copy of the user's folder must agree on."""

from __future__ import annotations

import fcntl
import os
import re
import stat
from typing import NamedTuple

RULES_VARIABLE = "FAULTLAB_COPY"  # the file that holds the `Rules`, as JSON
BYTECODE = "__pycache__"

# Whether these are touched depends on what earlier runs have left, and a failure there is not the program's.
_CACHE = re.compile(
    r"(?:^|/)(?:\.cache|__pycache__|\.triton|\.nv|\.ccache|\.pytest_cache|\.hypothesis|torch_extensions"
    r"|torch_compile_debug|torchinductor_[^/]*|torchelastic_[^/]*|pymp-[^/]*)(?:/|$)"
)
_FICLONE = 0x40049409
_CHUNK_BYTES = 1 << 30


class Rules(NamedTuple):
    """A link in `copy` with an absolute target outside it stands for a file or folder of the user's."""

    copy: str
    protected: list[str]  # the user's folders, in which nothing may be written
    allowed: list[str]  # folders within those that are no part of the user's files
    refusals: str  # the file to which a process appends each path that it refused to write, and a NUL
    since_s: float | None = None  # if set, what is older than this date is protected wherever it is


def is_in_a_cache(path: str) -> bool:
    return bool(_CACHE.search(path))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def copy_file(source: str, target: str, *, empty: bool = False) -> None:
    """With its mode and times. It uses descriptors, so that no `write:` point is reached."""
    reading = os.open(source, os.O_RDONLY)
    try:
        status = os.fstat(reading)
        writing = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, stat.S_IMODE(status.st_mode))
        try:
            if not empty:
                _copy_bytes(reading, writing)
            os.utime(writing, ns=(status.st_atime_ns, status.st_mtime_ns))
        finally:
            os.close(writing)
    finally:
        os.close(reading)


def _copy_bytes(reading: int, writing: int) -> None:
    try:
        fcntl.ioctl(writing, _FICLONE, reading)  # free, on a file system that can share blocks
    except OSError:
        while os.sendfile(writing, reading, None, _CHUNK_BYTES):
            pass
