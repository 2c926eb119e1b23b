"""The rules of a run, and their enforcement by the kernel.

`confine` makes everything outside a run's folders read-only, for the calling process and its descendants.
Landlock does that from Linux 6.2 on. Older kernels need a user namespace with read-only mounts, which takes
Linux 5.12, and which many containers refuse. Both must be set up while the process has only one thread.
"""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from faultlab.sandbox.paths import nearest_folder, outermost
from faultlab.system import linux

Method = Literal["landlock", "mounts"]
Confined = tuple[Method, list[str]]  # how a process is confined, and the folders that it may still write
ANY_HOST = "all"

# These numbers are the same on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

_PR_SET_NO_NEW_PRIVS = 38

# Version 1 of Landlock forbids every move between folders, and version 2 cannot forbid truncation.
_LEAST_LANDLOCK = 3
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_CHANGES = _WRITE_FILE | _MAKE_AND_REMOVE | _REFER | _TRUNCATE

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_AT_RECURSIVE, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_RDONLY = 0x8000, 1, 4, 1
_CAPABILITY_VERSION_3 = 0x20080522


@dataclass(frozen=True)
class Rules:
    """What the processes of one run may do. Every path here is absolute, and has no link in it."""

    own: list[str]  # the run's folder and faultlab's temporary folder
    protected: list[str]  # the user's folders that were copied; a rule for a folder above them does not apply
    # How the kernel enforces the rules. With None the sandbox is off, and only `protected` is guarded.
    method: Method | None = None
    writable: list[str] = field(default_factory=list)  # /dev, the caches and the user's exceptions
    # Programs also keep checkpoints in these writable folders, so a large file there is protected.
    mixed: list[str] = field(default_factory=list)
    network: list[str] = field(default_factory=list)  # the user's exceptions: HOST, HOST:PORT or "all"
    temporary: str = ""  # the private TMPDIR
    clock: str | None = None  # the virtual clock's memory under /proc, which the keeper opens for the run

    def enforced_folders(self) -> list[str]:
        """Return the folders that Landlock or the mounts leave writable.

        Both can name only folders that exist. For a file, or a folder that is yet to be made, they get the
        folder above it, and the keeper refuses all other writes in that folder.
        """
        folders = set(map(nearest_folder, (*self.own, *self.writable, "/proc")))
        return outermost(folders)


def split_address(address: str) -> tuple[str, int | None]:
    """Split HOST, HOST:PORT, [IPV6] or [IPV6]:PORT into the host and the port."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdigit()):
        return address.strip("[]").lower(), None
    return host.strip("[]").lower(), int(port)


def best_method() -> Method:
    """Return the method to try on this kernel. Only `confine` shows whether mounts are allowed."""
    version = linux.libc.syscall(_CREATE_RULESET, None, ctypes.c_long(0), ctypes.c_long(_ASK_FOR_VERSION))
    return "landlock" if version >= _LEAST_LANDLOCK else "mounts"


def confine(method: Method, folders: Sequence[str]) -> None:
    """Leave only `folders` writable. Descriptors that are open already stay as they are."""
    give_up_new_privileges()
    if method == "landlock":
        _landlock(folders)
    else:
        _read_only_mounts(folders)


def give_up_new_privileges() -> None:
    """Make setuid programs gain nothing. Without that, the kernel lets only root confine a process."""
    arguments = map(ctypes.c_long, (1, 0, 0, 0))
    linux.checked(linux.libc.prctl(_PR_SET_NO_NEW_PRIVS, *arguments), "prctl(PR_SET_NO_NEW_PRIVS)")


def _landlock(folders: Sequence[str]) -> None:
    ruleset = linux.syscall("landlock_create_ruleset", _CREATE_RULESET, struct.pack("Q", _CHANGES), 8, 0)
    for folder in folders:
        fd = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", _CHANGES, fd)
        linux.syscall("landlock_add_rule", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(fd)
    linux.syscall("landlock_restrict_self", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _read_only_mounts(folders: Sequence[str]) -> None:
    uid, gid, cwd = os.geteuid(), os.getegid(), os.getcwd()
    linux.checked(linux.libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS), "unshare(CLONE_NEWUSER)")
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        fd = os.open(f"/proc/self/{name}", os.O_WRONLY)
        os.write(fd, text.encode())
        os.close(fd)
    # The writable folders are cloned first, so that each mount below them keeps the flags that it had.
    paths = list(map(os.fsencode, folders))
    cloning = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    clones = [linux.syscall("open_tree", _OPEN_TREE, linux.AT_FDCWD, path, cloning) for path in paths]
    read_only = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    if os.sep not in folders:
        linux.syscall(
            "mount_setattr", _MOUNT_SETATTR, linux.AT_FDCWD, b"/", _AT_RECURSIVE, read_only, len(read_only)
        )
    for clone, path in zip(clones, paths, strict=True):
        linux.syscall("move_mount", _MOVE_MOUNT, clone, b"", linux.AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
        os.close(clone)
    os.chdir(cwd)  # The process was still in the folder below the new mount.
    if uid:  # `execve` would drop the capabilities that the namespace gave, but a warm fork never calls it.
        linux.checked(linux.libc.capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)), "capset")
