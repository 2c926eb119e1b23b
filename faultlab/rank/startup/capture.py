"""Gives a rank below a command its own output files, which it would otherwise share with its peers."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TextIO

from faultlab.protocol.plan import Plan
from faultlab.rank.descriptors import moved_high, open_to_append


def begin(plan: Plan) -> None:
    run_folder = os.path.dirname(os.path.realpath(plan.files))
    for fd, suffix, stream in ((1, ".stdout", sys.stdout), (2, ".stderr", sys.stderr)):
        own = open_to_append(plan.files + suffix)
        with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
            stream.flush()
            if os.path.dirname(os.readlink(f"/proc/self/fd/{fd}")) == run_folder:
                os.dup2(own, fd)
            else:
                _copy_writes(stream, moved_high(os.dup(own)))
        os.close(own)


def _copy_writes(stream: TextIO, fd: int) -> None:
    """The user sends this stream somewhere, so it stays there, and what Python prints is copied."""
    write = stream.write

    def write_both(text: str) -> int:
        count = write(text)
        with contextlib.suppress(OSError):
            os.write(fd, text.encode(errors="backslashreplace"))
        return count

    stream.write = write_both  # type: ignore[method-assign]
