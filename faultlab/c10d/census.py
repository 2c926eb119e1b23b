"""Lists the native threads and sockets that show a group or store to be alive.

A dead weak reference proves nothing, as C++ objects outlive their Python wrappers.
"""

import ctypes
import os
import socket
import struct
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

import torch

from faultlab.c10d import native
from faultlab.c10d import native as records
from faultlab.c10d.facts import GLOO_LOOP_THREAD, GLOO_WORKER_THREAD, NCCL_THREAD_PREFIX, STORE_THREAD_PREFIX
from faultlab.system.linux import libc

End = Literal["getsockname", "getpeername"]

_PREFIXES = (GLOO_LOOP_THREAD, GLOO_WORKER_THREAD, STORE_THREAD_PREFIX, NCCL_THREAD_PREFIX)
_PF_EXITING = 0x4

# Older releases, 2.9 for one, leave gloo's threads unnamed.
_NAMES_ITS_THREADS = torch.__version__ >= "2.13"
_LOOKS = 20
_recognised: dict[tuple[int, bytes], str] = {}  # by thread id and start time


def native_thread_ids() -> dict[int, str]:
    """This process's live gloo, TCPStore and NCCL threads: their names by thread id."""
    found = {}
    for tid in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{tid}/stat", "rb", buffering=0) as file:
            head, _, fields = file.read(512).rpartition(b") ")
            name = head.partition(b"(")[2].decode(errors="replace")
            status = fields.split()
            if int(status[6]) & _PF_EXITING:  # the kernel goes on listing a thread that was just joined
                continue
            if not _NAMES_ITS_THREADS and not name.startswith(_PREFIXES):
                name = _recognise(int(tid), status[19])
            if name.startswith(_PREFIXES):
                found[int(tid)] = name
    return found


def sees_gloo() -> bool:
    """False if this torch's gloo threads have no names, and its ABI is unknown too."""
    return _NAMES_ITS_THREADS or native.why_unknown() is None


def _recognise(tid: int, started: bytes) -> str:
    """The name that newer releases give this thread, if it is gloo's. Its stack is readable only asleep."""
    pythons = (t.native_id for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    is_new = (tid, started) not in _recognised and tid not in pythons
    if is_new and sees_gloo() and (call := _next_sleep(tid)):
        kinds = {GLOO_LOOP_THREAD: records.GLOO_LOOP, GLOO_WORKER_THREAD: records.GLOO_WORKER}
        names = (name for name, kind in kinds.items() if records.start_record(call, kind))
        name = _recognised[tid, started] = next(names, "")
        if name == GLOO_LOOP_THREAD:  # the harness goes by the name
            with suppress(OSError), open(f"/proc/self/task/{tid}/comm", "w") as file:
                file.write(name)
    return _recognised.get((tid, started), "")


def _next_sleep(tid: int) -> native.Syscall | None:
    for _ in range(_LOOKS):
        if call := native.syscall_of(tid):
            return call
        time.sleep(0.001)
    return None


def native_threads() -> list[str]:
    """The names of this process's live gloo, TCPStore and NCCL threads, one entry a thread."""
    return sorted(native_thread_ids().values())


def sockets() -> dict[int, int]:
    """The inode of each open socket, by file descriptor."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith("socket:["):
                found[int(fd)] = int(target[len("socket:[") : -1])
    return found


def port_at(fd: int, end: End) -> int | None:
    """Of a TCP socket. A Python socket made from `fd` could change its mode."""
    address = ctypes.create_string_buffer(128)
    if libc[end](fd, address, ctypes.byref(ctypes.c_uint(len(address)))) != 0:
        return None
    family, port = struct.unpack_from("=H2s", address)
    return int.from_bytes(port, "big") if family in (socket.AF_INET, socket.AF_INET6) else None


def wait_until_asleep(tids: list[int], limit_s: float, stopped: Collection[int] = ()) -> None:
    deadline_s = time.monotonic() + limit_s
    quiet_looks = 0
    while quiet_looks < 2 and time.monotonic() < deadline_s and (moving := set(tids).difference(stopped)):
        time.sleep(0.002)
        quiet_looks = quiet_looks + 1 if all(map(native.is_asleep, moving)) else 0
