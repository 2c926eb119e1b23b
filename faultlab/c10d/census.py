"""Lists the native threads and sockets that show a group or a store to be alive.

A dead weak reference proves nothing, because C++ objects outlive their Python wrappers.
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
from faultlab.c10d.facts import GLOO_LOOP_THREAD, GLOO_WORKER_THREAD, NCCL_THREAD_PREFIX, STORE_THREAD_PREFIX
from faultlab.system import linux

End = Literal["getsockname", "getpeername"]

_PREFIXES = (GLOO_LOOP_THREAD, GLOO_WORKER_THREAD, STORE_THREAD_PREFIX, NCCL_THREAD_PREFIX)
_PF_EXITING = 0x4
_SETTLE_S = 2.0  # The longest wait for gloo's workers to go idle. They may be busy with another group.

# Older releases, 2.9 for one, leave gloo's threads unnamed.
_NAMES_ITS_THREADS = torch.__version__ >= "2.13"
_POLLS_FOR_SLEEP = 20  # They are a millisecond apart. A thread that stays busy is tried again next time.
_recognised: dict[tuple[int, bytes], str] = {}  # The key is a thread's id and start time.


def native_thread_ids() -> dict[int, str]:
    """Return the names of this process's live gloo, TCPStore and NCCL threads, by thread id."""
    found = {}
    for tid in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{tid}/stat", "rb", buffering=0) as file:
            head, _, fields = file.read(512).rpartition(b") ")
            name = head.partition(b"(")[2].decode(errors="replace")
            status = fields.split()
            if int(status[6]) & _PF_EXITING:  # The kernel still lists a thread that was just joined.
                continue
            if not _NAMES_ITS_THREADS and not name.startswith(_PREFIXES):
                name = _recognise(int(tid), status[19])
            if name.startswith(_PREFIXES):
                found[int(tid)] = name
    return found


def sees_gloo() -> bool:
    """Return False if this torch leaves gloo's threads unnamed and its ABI is unknown too."""
    return _NAMES_ITS_THREADS or native.why_unknown() is None


def _recognise(tid: int, started: bytes) -> str:
    """Return the name that newer releases give this thread if it is gloo's, and otherwise ""."""
    if (tid, started) in _recognised:
        return _recognised[tid, started]
    if (
        tid not in {thread.native_id for thread in python_threads()}
        and sees_gloo()
        and (call := _next_sleep(tid))
    ):
        names = (name for name in (GLOO_LOOP_THREAD, GLOO_WORKER_THREAD) if native.start_record(call, name))
        name = _recognised[tid, started] = next(names, "")
        if name == GLOO_LOOP_THREAD:  # The harness recognises the loop by this name.
            with suppress(OSError), open(f"/proc/self/task/{tid}/comm", "w") as file:
                file.write(name)
    return _recognised.get((tid, started), "")


def python_threads() -> list[threading.Thread]:
    """Return the threads that Python started, without the native ones that have called into Python."""
    return [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]


def _next_sleep(tid: int) -> native.Syscall | None:
    """Wait briefly for a thread to sleep, because its stack can be read only then."""
    for _ in range(_POLLS_FOR_SLEEP):
        if call := native.syscall_of(tid):
            return call
        time.sleep(0.001)
    return None


def native_threads() -> list[str]:
    """Return the names of this process's live gloo, TCPStore and NCCL threads, one for each thread."""
    return sorted(native_thread_ids().values())


def wait_for_thread_names(limit_s: float) -> None:
    """Wait for new native threads to run and name themselves. Until then, the census misses them."""
    known = {*native_thread_ids(), *(thread.native_id for thread in threading.enumerate())}
    wait_until_asleep([tid for tid in linux.threads(os.getpid()) if tid not in known], limit_s)


def wait_for_idle_workers(limit_s: float = _SETTLE_S) -> None:
    """Let gloo's workers free the tensors of the operations that they have finished, which needs the GIL."""
    threads = native_thread_ids()
    wait_until_asleep([tid for tid in threads if threads[tid] == GLOO_WORKER_THREAD], limit_s)


def wait_until_asleep(tids: list[int], limit_s: float, stopped: Collection[int] = ()) -> None:
    """Wait until each thread is in `stopped`, or has been found asleep by two polls in a row."""
    deadline_s = time.monotonic() + limit_s
    quiet_polls = 0
    while quiet_polls < 2 and time.monotonic() < deadline_s:
        moving = [tid for tid in tids if tid not in stopped]
        if not moving:
            return
        time.sleep(0.002)
        quiet_polls = quiet_polls + 1 if all(map(native.is_asleep, moving)) else 0


def sockets() -> dict[int, int]:
    """Return the inode of each open socket, by file descriptor."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith("socket:["):
                found[int(fd)] = int(target.removeprefix("socket:[")[:-1])
    return found


def port_at(fd: int, end: End) -> int | None:
    """Return the port at one end of a TCP socket. Wrapping `fd` in a Python socket could change its mode."""
    address = ctypes.create_string_buffer(128)
    if linux.libc[end](fd, address, ctypes.byref(ctypes.c_uint(len(address)))) != 0:
        return None
    family, port = struct.unpack_from("=H2s", address)
    return int.from_bytes(port, "big") if family in (socket.AF_INET, socket.AF_INET6) else None
