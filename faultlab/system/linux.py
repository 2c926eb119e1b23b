"""Reads /proc, and makes the system calls that some builds of Python lack.

Any process can end at any moment, so the functions that read /proc return an empty result for a process that
has gone, and do not raise.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import errno
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

libc = ctypes.CDLL(None, use_errno=True)
AT_FDCWD = -100
DYING_S = 10.0  # Only a process that is stuck in the kernel outlives SIGKILL for this long.
_PR_SET_NAME = 15
_MFD_CLOEXEC = 1

# These numbers are the same on every architecture. Some builds of Python lack os.pidfd_open.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434

_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")  # A kernel can be built without this file.


def checked(result: int, call: str) -> int:
    """Return the result of a C function, or raise its error as an OSError whose `filename` is `call`."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), call)
    return result


def syscall(name: str, number: int, *arguments: int | bytes) -> int:
    """Make a system call for which the C library has no function."""
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in (number, *arguments))
    return checked(libc.syscall(*words), name)


def pidfd_open(pid: int) -> int | None:
    """Return a descriptor that becomes readable when a process ends, or None if it is already gone."""
    fd: int = libc.syscall(_SYS_PIDFD_OPEN, pid, 0)
    if fd >= 0:
        return fd
    error = OSError(ctypes.get_errno(), f"pidfd_open: {os.strerror(ctypes.get_errno())}")
    if isinstance(error, ProcessLookupError) or not os.path.exists(f"/proc/{pid}"):
        return None
    raise error


def pidfd_signal(fd: int, number: int) -> bool:
    """Send a signal, and return whether that worked. Unlike a pid, a pidfd never means another process."""
    return bool(libc.syscall(_SYS_PIDFD_SEND_SIGNAL, fd, int(number), None, 0) == 0)


def is_readable(fd: int, within_s: float = 0.0) -> bool:
    """Return whether a descriptor has input, or gets some within a time."""
    poller = select.poll()  # `select.select` refuses descriptors from 1,024 up.
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(within_s * 1000))


def wait_for_end(pid: int, limit_s: float) -> bool:
    """Wait until every thread of a process has ended, and return whether that happened within the limit."""
    fd = pidfd_open(pid)
    if fd is None:
        return True
    try:
        return is_readable(fd, limit_s)
    finally:
        os.close(fd)


def name_this_thread(name: bytes) -> None:
    """Set the name that /proc shows for the calling thread."""
    libc.prctl(_PR_SET_NAME, name, *[ctypes.c_long(0)] * 3)


def memfd_create(name: str) -> int:
    """Create a file in memory that is closed on exec. conda's Python has no `os.memfd_create`."""
    return checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC), "memfd_create")


def read(path: str) -> bytes:
    """Return the contents of a file, or nothing if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def data_ranges(fd: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # At most a hole is left.
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def stat(pid: int | str) -> list[bytes]:
    """Return the fields of /proc/PID/stat that follow the name: state, parent, group and so on."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def parent(pid: int) -> int:
    fields = stat(pid)
    return int(fields[1]) if fields else 0


def age_s(pid: int) -> float:
    """Return the least time that can have passed since a process was started, or 0 if it is gone."""
    if not (fields := stat(pid)):
        return 0.0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK")


def is_running(pid: int) -> bool:
    """Return whether a process has a thread that has not ended. Its first thread may be a zombie."""
    fields = stat(pid)
    return bool(fields) and (fields[0] not in b"ZX" or int(fields[17]) > 1)


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Yield the path in /proc and the target of each descriptor of a process, which may end meanwhile."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield f"/proc/{pid}/fd/{fd}", os.readlink(f"/proc/{pid}/fd/{fd}")


def children(pid: int) -> list[int]:
    if _LISTS_CHILDREN:
        lists = (read(f"/proc/{pid}/task/{tid}/children") for tid in threads(pid))
        return [int(child) for text in lists for child in text.split()]
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and parent(int(name)) == pid]


def descendants(pid: int) -> list[int]:
    """Return all processes below a process, with parents before their children."""
    found = children(pid)
    for child in found:
        found.extend(children(child))
    return found


def descends_from(pid: int, ancestor: int) -> bool:
    while pid > 1:
        if (pid := parent(pid)) == ancestor:
            return True
    return False


def signal_descendant(pid: int, ancestor: int, number: int) -> None:
    """Signal a process only if it is `ancestor` or descends from it, even if its pid has been reused."""
    fd = pidfd_open(pid)
    if fd is None:
        return
    if pid == ancestor or descends_from(pid, ancestor):
        pidfd_signal(fd, number)
    os.close(fd)


def _caught_mask(pid: int | str) -> int:
    return int(read(f"/proc/{pid}/status").partition(b"\nSigCgt:")[2].partition(b"\n")[0] or b"0", 16)


def is_caught(number: int, pid: int | str = "self") -> bool:
    """Return whether a process has a handler for a signal."""
    return bool(_caught_mask(pid) >> (number - 1) & 1)


def caught_signals(pid: int) -> list[str]:
    """Return which of a scheduler's signals, for ending or warning a job, a process has a handler for."""
    mask, warnings = _caught_mask(pid), (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    return [number.name for number in warnings if mask >> (number - 1) & 1]


def signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"SIG{number}"


def start_aside(work: Callable[[], None]) -> None:
    """Run `work` in a thread that the program does not notice.

    `threading` does not list the thread, and it receives no signals.
    """

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    _thread.start_new_thread(run, ())
