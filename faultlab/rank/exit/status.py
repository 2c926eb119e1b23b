"""Leaves the exit status where the harness finds it, for a process that is not the harness's child."""

from __future__ import annotations

import ctypes
import mmap
import os

from faultlab.protocol.plan import STATUS_FILE, Plan
from faultlab.rank.recording.spool import map_file
from faultlab.rank.startup import session

_INT_BYTES = ctypes.sizeof(ctypes.c_int)


def report_at_exit(plan: Plan) -> None:
    """No Python runs once the status is final. But `on_exit` calls `f(status, argument)`, and that is
    how `putw(number, stream)` is called. The stream writes to mapped memory, so it needs no descriptor.
    """
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    address = map_file(os.path.join(plan.folder, STATUS_FILE.format(plan.id)), 0, mmap.PAGESIZE)
    ctypes.memset(address, 0x80, 4 * _INT_BYTES)
    stream = ctypes.c_void_p(libc.fmemopen(ctypes.c_void_p(address), ctypes.c_size_t(4 * _INT_BYTES), b"r+"))
    libc.setbuf(stream, None)
    libc.on_exit(libc.putw, stream)
    session.after_fork.append(lambda: libc.fseek(stream, ctypes.c_long(2 * _INT_BYTES), os.SEEK_SET))
