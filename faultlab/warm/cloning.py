"""Makes a fork look like a process that another process has just started.

`clone(CLONE_PARENT)` gives it the right parent, `prctl(PR_SET_MM_MAP)` the right entries in /proc, and an
`Inheritance` the parent's signal settings, umask and cores. Anything else that a child inherits must be in
`fixed_traits`, or a clone could silently differ from a real child. None of this needs a privilege, but the
kernel must have been built with CONFIG_CHECKPOINT_RESTORE.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import itertools
import os
import signal
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from faultlab.system import linux

# `ps` shows this name for a process that only helps to start others, and is no part of the program.
HELPER_NAME = b"faultlab-helper"
PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)

_SYS_CLONE = {"x86_64": 56, "aarch64": 220}
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x200000, 0x1000000
_PR_SET_PDEATHSIG, _PR_SET_MM, _PR_GET_TID_ADDRESS = 1, 35, 40
_PR_SET_MM_MAP = 14
# These are indices into `linux.stat`.
_CODE, _STACK, _DATA, _HEAP, _STRINGS = slice(23, 25), 25, slice(42, 44), 44, slice(45, 49)
_NAMESPACES = ("mnt", "net", "user")
_PRIVILEGES = (b"Uid", b"Gid", b"Groups", b"NoNewPrivs", b"Seccomp", b"CapEff", b"CapBnd")

_libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL, which a clone could not take again.
_libc.sbrk.restype = _libc.malloc.restype = ctypes.c_size_t
_long = ctypes.c_long


def why_unsupported() -> str | None:
    """Return why this machine cannot clone a process, if it cannot. Call this in the main thread."""
    if os.uname().machine not in _SYS_CLONE:
        return f"faultlab cannot clone a process on {os.uname().machine}"
    try:
        if _thread_id_address().contents.value != os.getpid():
            return "this C library keeps a thread's id where faultlab cannot find it"
        _set_strings([int(field) for field in linux.stat("self")[_STRINGS]])
    except OSError as error:
        return f"the kernel refuses {error.filename} ({error.strerror})"
    return None


def fork_sibling() -> int:
    """Fork as `os.fork` does, but make the new process a child of this one's parent.

    The C library does not learn of the fork, so this process must have only one thread.
    """
    address = _thread_id_address()  # glibc caches the thread's id there, so the kernel must update it.
    flags = _CLONE_PARENT | _CLONE_CHILD_SETTID | _CLONE_CHILD_CLEARTID | signal.SIGCHLD
    # The architectures disagree on whether the address is the fourth argument or the fifth.
    arguments = _long(_SYS_CLONE[os.uname().machine]), _long(flags), None, None, address, address
    api, syscall = ctypes.pythonapi, _libc.syscall
    in_parent, in_child = api.PyOS_AfterFork_Parent, api.PyOS_AfterFork_Child
    api.PyOS_BeforeFork()
    pid: int = syscall(*arguments)
    (in_parent if pid else in_child)()
    return linux.checked(pid, "clone(CLONE_PARENT)")


def show_as(name: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Set `comm`, `cmdline` and `environ` under /proc, as `execve` would."""
    cmdline, environ = (
        b"".join(os.fsencode(word) + b"\0" for word in words)
        for words in (argv, [f"{variable}={value}" for variable, value in env.items()])
    )
    start = _libc.malloc(ctypes.c_size_t(len(cmdline + environ)))  # It is never freed, as /proc reads it.
    ctypes.memmove(start, cmdline + environ, len(cmdline + environ))
    middle = start + len(cmdline)
    _set_strings([start, middle, middle, middle + len(environ)])
    linux.name_this_thread(os.fsencode(name))


def environment_of(entries: Sequence[bytes] | None) -> dict[str, str]:
    """Return the variables that a child gets from this argument of `fork_exec`. With None, it inherits."""
    pairs = (os.fsdecode(entry).partition("=") for entry in (environ() if entries is None else entries))
    return {name: value for name, _, value in pairs if name}


def environ() -> list[bytes]:
    """Return the C library's list of variables, which `os.putenv` and native code change too."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ")
    return list(itertools.takewhile(bool, (entries[index] for index in itertools.count())))


def is_helper(pid: int) -> bool:
    return linux.read(f"/proc/{pid}/comm").strip() == HELPER_NAME


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, _long(signal.SIGKILL), _long(0), _long(0), _long(0))


def _set_strings(bounds: list[int]) -> None:
    """Point /proc at new arguments and variables. The call also needs all the other bounds of the memory."""
    fields = linux.stat("self")
    fixed = [int(field) for field in (*fields[_CODE], *fields[_DATA], fields[_HEAP])]
    layout = struct.pack("12QIi", *fixed, _libc.sbrk(_long(0)), int(fields[_STACK]), *bounds, 0, 0, -1)
    result = _libc.prctl(_PR_SET_MM, _long(_PR_SET_MM_MAP), layout, _long(len(layout)), _long(0))
    linux.checked(result, "prctl(PR_SET_MM_MAP)")


def _thread_id_address() -> ctypes._Pointer[ctypes.c_int]:
    address = ctypes.POINTER(ctypes.c_int)()
    result = _libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address), _long(0), _long(0), _long(0))
    linux.checked(result, "prctl(PR_GET_TID_ADDRESS)")
    return address


def _status() -> dict[bytes, bytes]:
    lines = linux.read("/proc/thread-self/status").splitlines()
    return {name: value for name, _, value in (line.partition(b":") for line in lines)}


def _signals(mask: bytes) -> list[int]:
    bits = int(mask, 16)
    return [number for number in signal.valid_signals() if bits >> (number - 1) & 1]


def fixed_traits() -> dict[str, object]:
    """Return what a clone cannot be given. If a parent changes any of it, its children must start cold."""
    status = _status()
    return {
        "user or privileges": [status.get(name, b"").decode() for name in _PRIVILEGES],
        "session": os.getsid(0),
        "priority": [os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)],
        "resource limits": linux.read("/proc/self/limits").decode(),
        "cgroup": linux.read("/proc/self/cgroup").decode(),
        "namespaces": [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in _NAMESPACES],
    }


@dataclass(frozen=True)
class Inheritance:
    """What a child inherits across `fork` and `execve`. It is read in the parent, and applied in a clone."""

    group: int | None  # the process group; 0 for a new one, and None for a new session
    umask: int
    cores: list[int]
    blocked: list[int]  # signals
    ignored: list[int]

    @classmethod
    def of_this_thread(cls, group: int | None, umask: int | None = None) -> Inheritance:
        status = _status()
        return cls(
            group,
            int(status[b"Umask"], 8) if umask is None else umask,
            sorted(os.sched_getaffinity(0)),
            _signals(status[b"SigBlk"]),
            _signals(status[b"SigIgn"]),
        )

    def apply(self) -> None:
        """Apply all but the signal mask, which `unblock` sets once the process is ready for signals."""
        if self.group is None:
            os.setsid()
        else:
            os.setpgid(0, self.group)
        os.umask(self.umask)
        os.sched_setaffinity(0, self.cores)
        ignored = {*self.ignored, *PYTHON_IGNORES}
        for number in ignored ^ set(_signals(_status()[b"SigIgn"])):
            usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if number in ignored else usual)

    def unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def open_descriptors(*, only_inheritable: bool = False) -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # `listdir` has closed its own, and a thread may close others.
            if os.get_inheritable(fd) or not only_inheritable:
                found.append(fd)
    return found


def keep_only(descriptors: Mapping[int, int]) -> None:
    """Make each key a descriptor of the file that its value refers to now, and close all others."""
    floor = max([*descriptors, 2]) + 1
    copies = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for number, fd in descriptors.items()}
    for number, copy in copies.items():
        os.dup2(copy, number)
    for fd in open_descriptors():
        if fd not in descriptors:
            os.close(fd)
