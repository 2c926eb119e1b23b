"""A seccomp filter that makes chosen system calls wait for the keeper's answer.

The filter sees only a call's number and its six registers. That is enough to let reads, and all traffic on a
connected stream, pass at full speed. For the other calls, the keeper reads the path or the address from the
caller's memory, and then lets the call go on, fails it, or completes it itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator

from faultlab.sandbox.confinement import give_up_new_privileges
from faultlab.system import linux

# Each call has a number on x86-64 and, if it exists there, a number on AArch64.
_NUMBERS = {
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "truncate": (76, 45),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "rmdir": (84, None), "unlink": (87, None), "unlinkat": (263, 35),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "link": (86, None), "linkat": (265, 37), "symlink": (88, None), "symlinkat": (266, 36),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "bind": (49, 200), "connect": (42, 203),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
    "kill": (62, 129), "pidfd_send_signal": (424, 424),
}  # fmt: skip
# The filter cannot see what these would do, so they look unimplemented, and libraries fall back on the older
# calls. They are io_uring_setup, openat2, setxattrat, removexattrat and file_setattr.
_HIDDEN = (425, 437, 463, 466, 469)
# Each machine has a column in `_NUMBERS`, an AUDIT_ARCH value, and a number for `seccomp` itself.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_COLUMN, _ARCHITECTURE, _SECCOMP = _MACHINES.get(os.uname().machine, (0, 0, 0))
_NAMES = {number: name for name, numbers in _NUMBERS.items() if (number := numbers[_COLUMN]) is not None}

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# A process sends its listener to the keeper with these flags. The filter lets that call pass, because
# nobody could answer it yet.
_HANDING_OVER = socket.MSG_NOSIGNAL | socket.MSG_EOR | socket.MSG_DONTROUTE

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ASK, _UNIMPLEMENTED = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_X32 = 0x40000000

_SET_MODE_FILTER = 1
# Without SPEC_ALLOW, kernels before 5.16 turn on a mitigation that slows all code down.
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1 << 2, 1 << 3, 1 << 5
_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_NOTIFICATION, _RESPONSE = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")
_PATH_MAX = 4096

_Step = tuple[int, int, int, int]  # the operation, how far to jump if true and if false, and the operand


def _program() -> Iterator[_Step]:
    """Yield the instructions of the filter, in classic BPF."""
    allow, ask, unimplemented = ((_RETURN, 0, 0, action) for action in (_ALLOW, _ASK, _UNIMPLEMENTED))

    def load(argument: int) -> _Step:
        return _LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument

    opening = (_IF_ANY_BIT, 0, 1, WRITING | os.O_DIRECTORY), ask, allow
    only_sometimes = {
        "open": [load(1), *opening],
        "openat": [load(2), *opening],
        "sendto": [load(5), (_IF_EQUAL, 0, 1, 0), allow, ask],  # It has an address only if that has a length.
        "sendmsg": [load(2), (_IF_EQUAL, 0, 1, _HANDING_OVER), allow, ask],
    }
    yield from [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURE), unimplemented]
    yield from [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32), unimplemented]
    for number in _HIDDEN:
        yield from [(_IF_EQUAL, 0, 1, number), unimplemented]
    for number, name in _NAMES.items():
        steps = only_sometimes.get(name, [ask])
        yield from [(_IF_EQUAL, 0, len(steps), number), *steps]
    yield allow


_PROGRAM = b"".join(struct.pack("HBBI", *step) for step in _program())


def install_filter(keeper: socket.socket) -> None:
    """Filter this process and its descendants, and send the keeper the descriptor on which it answers."""
    if not _SECCOMP:
        message = f"faultlab does not know the system calls of {os.uname().machine}"
        raise OSError(errno.ENOSYS, message, "seccomp")
    give_up_new_privileges()
    steps = ctypes.create_string_buffer(_PROGRAM)
    program = struct.pack("HP", len(_PROGRAM) // 8, ctypes.addressof(steps))
    flags = _SPEC_ALLOW | _NEW_LISTENER
    try:
        fd = linux.syscall("seccomp", _SECCOMP, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, program)
    except OSError:  # That flag needs Linux 5.19.
        fd = linux.syscall("seccomp", _SECCOMP, _SET_MODE_FILTER, flags, program)
    keeper.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))], _HANDING_OVER)
    os.close(fd)


class Denied(Exception):
    """A check raises this to make the system call fail with the error number `code`."""

    def __init__(self, code: int) -> None:
        self.code = code


class Syscall:
    """A system call that is waiting for its answer. `thread` is the id of the calling thread."""

    __slots__ = ("arguments", "id", "listener", "name", "result", "thread")

    def __init__(self, listener: int, notification: bytearray) -> None:
        self.id, self.thread, number, *arguments = _NOTIFICATION.unpack(notification)
        self.listener, self.name = listener, _NAMES[number]
        self.arguments: list[int] = arguments
        self.result: int | None = None  # This is set if the keeper has carried out the call itself.

    def integer(self, index: int) -> int:
        """Return an argument whose C type is `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, address: int, size: int) -> bytes:
        """Read the caller's memory. The result is shorter if the mapping ends first."""
        fd = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(fd, size, address)
        except (OSError, OverflowError):
            raise Denied(errno.EFAULT) from None
        finally:
            os.close(fd)

    def text(self, index: int) -> str:
        """Return an argument that points to a C string."""
        return os.fsdecode(self.memory(self.arguments[index], _PATH_MAX).partition(b"\0")[0])

    def descriptor(self, fd: int) -> str:
        """Return the link under /proc that stands for a descriptor of the caller, or for AT_FDCWD."""
        return f"/proc/{self.thread}/cwd" if fd == linux.AT_FDCWD else f"/proc/{self.thread}/fd/{fd}"

    def return_file(self, fd: int, flags: int) -> None:
        """Complete an `open` with a descriptor of the keeper's, which is closed here."""
        request = bytearray(struct.pack("QIIII", self.id, 0, fd, 0, flags & os.O_CLOEXEC))
        try:
            self.result = fcntl.ioctl(self.listener, _ADD_FD, request)
        finally:
            os.close(fd)


class Listener:
    """The keeper's end of one filter.

    A signal can end a call's wait before the keeper has taken it. The call then fails with EINTR, which
    `mkdir` or `rename` would never do on a local disk. Calls are numbered, so `has_lost_a_call` can tell.
    """

    def __init__(self, fd: int) -> None:
        self.fd, self.has_lost_a_call = fd, False
        self._next_id: int | None = None
        with contextlib.suppress(OSError):  # From Linux 6.6 on, the two sides can take turns on one core.
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def forget_lost_calls(self) -> None:
        self.has_lost_a_call, self._next_id = False, None

    def receive(self) -> Syscall | None:
        """Take the next call. Return None if it has been withdrawn."""
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.fd, _RECEIVE, notification)
        except FileNotFoundError:
            self.has_lost_a_call = True
            return None
        call = Syscall(self.fd, notification)
        self.has_lost_a_call |= self._next_id not in (None, call.id)
        self._next_id = (call.id + 1) % 2**64
        return call

    def answer(self, call: Syscall, error: int = 0) -> None:
        """Fail the call, or give it its result, or else let the kernel carry it out."""
        flags = _CONTINUE if not error and call.result is None else 0
        try:
            fcntl.ioctl(self.fd, _SEND, _RESPONSE.pack(call.id, call.result or 0, -error, flags))
        except FileNotFoundError:
            self.has_lost_a_call = True
