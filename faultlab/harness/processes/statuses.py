"""How a process ended that was not the child of one of faultlab's own, as torchrun's workers are not."""

from __future__ import annotations

import fcntl
import os
import struct

from faultlab.harness.processes.child import Child
from faultlab.protocol.plan import STATUS_FILE
from faultlab.system import linux

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_UNWRITTEN = b"\x80" * 4


def of(child: Child, folder: str) -> int | None:
    """As `Popen.returncode`, or None if nothing tells."""
    status = from_kernel(child)
    return from_itself(child, folder) if status is None else os.waitstatus_to_exitcode(status)


def from_kernel(child: Child) -> int | None:
    """Any kernel shows a zombie's status. From 6.15, a pidfd keeps it after the parent has taken it."""
    fields = linux.stat(child.pid)
    if fields and fields[0] == b"Z" and int(fields[49]):  # zero is also what one may not see
        return int(fields[49])
    info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
    try:
        fcntl.ioctl(child.pidfd or -1, _PIDFD_GET_INFO, info)
    except (OSError, ValueError):
        return None
    mask, status = struct.unpack("Q52xi", info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


def from_itself(child: Child, folder: str) -> int | None:
    written = linux.read(os.path.join(folder, STATUS_FILE.format(child.id)))[:4]
    if len(written) == 4 and written != _UNWRITTEN:
        return int(struct.unpack("i", written)[0]) & 0xFF
    if child.code is not None:
        return child.code
    return None if child.last_signal is None else -child.last_signal
