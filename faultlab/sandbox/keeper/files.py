"""Decides on each system call that would change a file.

The path is followed as the kernel would follow it. A link of the private copy that lies on the way is
unshared first, so the change lands in the copy. A change that would still land outside the run's folders is
refused.
"""

from __future__ import annotations

import errno
import os
import stat
import sysconfig
from collections.abc import Callable
from pathlib import PurePath
from typing import Literal

from faultlab.sandbox.confinement import Rules
from faultlab.sandbox.keeper.seccomp import WRITING, Denied, Syscall
from faultlab.sandbox.links import Links, target_of
from faultlab.sandbox.paths import BYTECODE, innermost, is_within
from faultlab.system import linux

# "write", "truncate" and "attributes" act on what a link leads to. The others act on the name itself.
Change = Literal["write", "truncate", "attributes", "link attributes", "create", "remove", "replace"]
_FOLLOWING = ("write", "truncate", "attributes")

# Each path of a call is described by the positions of two arguments, the folder's descriptor and the path
# itself, and by the change that the call makes to it.
_PATHS: dict[str, tuple[tuple[int | None, int | None, Change], ...]] = {
    "creat": ((None, 0, "truncate"),),
    "truncate": ((None, 0, "write"),),
    **dict.fromkeys(("mkdir", "mknod"), ((None, 0, "create"),)),
    **dict.fromkeys(("mkdirat", "mknodat"), ((0, 1, "create"),)),
    **dict.fromkeys(("rmdir", "unlink"), ((None, 0, "remove"),)),
    "unlinkat": ((0, 1, "remove"),),
    "rename": ((None, 0, "remove"), (None, 1, "replace")),
    **dict.fromkeys(("renameat", "renameat2"), ((0, 1, "remove"), (2, 3, "replace"))),
    "link": ((None, 1, "create"),),
    "linkat": ((2, 3, "create"),),
    "symlink": ((None, 1, "create"),),
    "symlinkat": ((1, 2, "create"),),
    **dict.fromkeys(
        ("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), ((None, 0, "attributes"),)
    ),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), ((None, 0, "link attributes"),)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), ((0, None, "attributes"),)),
    **dict.fromkeys(("fchmodat", "fchmodat2", "fchownat", "futimesat", "utimensat"), ((0, 1, "attributes"),)),
}
_FLAGS_AT = {"fchmodat2": 3, "utimensat": 3, "fchownat": 4, "unlinkat": 2, "renameat2": 4}
_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR = 0x100, 0x200

CALLS = ("open", "openat", *_PATHS)

_MOST_LINKS = 40  # The kernel follows no more links than this on one path.
_LARGE_BYTES = 1 << 20  # A smaller file in a cache is taken for a lock or an index.
_INSTALLED = ("site-packages", "dist-packages")


class FileGuard:
    """Guards the files for one run. `refuse` is called with each call that is refused, and its path."""

    def __init__(self, rules: Rules, links: Links, refuse: Callable[[Syscall, str], object]) -> None:
        self._rules, self._links, self._refuse = rules, links, refuse
        # The run cannot replace these by links, so they need not be looked at for each call.
        above = (str(folder) for path in rules.own for folder in PurePath(path).parents)
        self._known_folders = {"/proc", *rules.own, *above}
        self._created: set[str] = set()  # what the run has made in the folders of `Rules.mixed`
        self._listed: set[str] = set()  # the unshared folders whose subfolders are unshared too

    def check(self, call: Syscall) -> None:
        """Return if the call may go on, and raise `Denied` if it may not."""
        if call.name in ("open", "openat"):
            self._check_open(call)
            return
        flags = call.integer(_FLAGS_AT[call.name]) if call.name in _FLAGS_AT else 0
        if call.name in ("link", "linkat"):
            self._check_link_source(call)
        paths = []
        for folder_at, path_at, change in _PATHS[call.name]:
            path = self._absolute(call, folder_at, path_at)
            if change == "attributes" and flags & _AT_SYMLINK_NOFOLLOW:
                change = "link attributes"
            paths.append(self.check_change(call, path, change, may_create=call.name == "creat"))
        if call.name == "rmdir" or (call.name == "unlinkat" and flags & _AT_REMOVEDIR):
            self._links.unshare(paths[0])
        if len(paths) == 2 and not flags and self._rules.method == "mounts":
            os.rename(*paths)  # The run's folders are separate mounts, so its own call would fail with EXDEV.
            call.result = 0

    def check_change(self, call: Syscall, path: str, change: Change, *, may_create: bool = False) -> str:
        """Make one change to an absolute path safe, or deny it. Return the path with no link in it."""
        real = self.resolve(call, path, change)
        if self._is_free(real, change):
            self._links.note_change(real)
            is_mkdir = call.name.startswith("mkdir")
            if (is_mkdir or may_create) and self._links.share(real, as_folder=is_mkdir):
                call.result = 0
            # An attempt to create a file that exists is going to fail, and must not make it the run's own.
            is_made = change not in ("remove", "attributes") and innermost(real, self._rules.mixed)
            if is_made and not self._is_earlier_work(real):
                self._created.add(real)
            return real
        exists = os.path.lexists(real)
        if change == "create" and exists:
            raise Denied(errno.EEXIST)  # `makedirs(exist_ok=True)` expects this, and it is no refusal.
        may_create |= change in ("create", "replace")
        if not exists and not (may_create and os.path.isdir(os.path.dirname(real))):
            raise Denied(errno.ENOENT)
        if BYTECODE in real.split(os.sep):
            # Python does not need to write bytecode, so this is denied silently. Only a warm parent may
            # compile an installed library, since Landlock stops that in a rank.
            if _is_installed(real):
                return real
        elif _may_the_user_change(real, change, exists):
            self._refuse(call, real)
        raise Denied(errno.EACCES)

    def resolve(self, call: Syscall, path: str, change: Change | None = None) -> str:
        """Follow a path as the calling thread would. With `change`, unshare the links on the way."""
        here, followed, parts = "", 0, [part for part in reversed(path.split(os.sep)) if part]
        may_unshare = change is not None and BYTECODE not in parts
        while parts:
            name = parts.pop()
            if name in (os.curdir, os.pardir):
                here = here.rpartition(os.sep)[0] if name == os.pardir else here
                continue
            if here == "/proc" and name in ("self", "thread-self"):
                name = str(call.thread)
            entry = f"{here}/{name}"
            is_followed = (parts or change in (None, *_FOLLOWING)) and entry not in self._known_folders
            target = target_of(entry) if is_followed else None
            if target and _is_in_proc_pid(entry):
                # Such a target has no link in it, but may name a pipe, a socket or a removed file.
                is_a_path = target.startswith(os.sep) and not target.endswith(" (deleted)")
                here = target.rstrip(os.sep) if is_a_path else entry
            elif not target or (may_unshare and self._unshare_for(call, entry, parts[::-1], change)):
                here = entry
            elif (followed := followed + 1) > _MOST_LINKS:
                raise Denied(errno.ELOOP)
            else:
                here = "" if os.path.isabs(target) else here
                parts += [part for part in reversed(target.split(os.sep)) if part]
        return here or os.sep

    def is_own(self, path: str) -> bool:
        return innermost(path, self._rules.own) is not None

    def _check_open(self, call: Syscall) -> None:
        folder_at, path_at = (None, 0) if call.name == "open" else (0, 1)
        flags = call.integer(path_at + 1)
        if not flags & WRITING or flags & os.O_PATH:
            if self._links.unshared:
                self._prepare_listing(self.resolve(call, self._absolute(call, folder_at, path_at)))
            return
        path = self._absolute(call, folder_at, path_at)
        if path == self._rules.clock:  # A confined process may not look into the harness.
            call.return_file(os.open(path, os.O_RDWR), flags)
        elif flags & os.O_TMPFILE == os.O_TMPFILE:
            self._open_nameless(call, path, flags, call.integer(path_at + 2))
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            self.check_change(call, path, "create")
        else:
            change: Change = "truncate" if flags & os.O_TRUNC else "write"
            self.check_change(call, path, change, may_create=bool(flags & os.O_CREAT))

    def _open_nameless(self, call: Syscall, folder: str, flags: int, mode: int) -> None:
        """Answer an open with O_TMPFILE. If the folder is not the run's, make the file in TMPDIR instead."""
        real = self.resolve(call, folder)
        if self._is_free(real, "create") or not os.path.isdir(real):
            return
        if BYTECODE in real.split(os.sep) or not os.access(real, os.W_OK):
            raise Denied(errno.EACCES)
        call.return_file(os.open(self._rules.temporary, flags, mode), flags)

    def _check_link_source(self, call: Syscall) -> None:
        """Deny a hard link to one of the user's files, because the job could write the file through it."""
        path = self._absolute(call, *((None, 0) if call.name == "link" else (0, 1)))
        real = self.resolve(call, path, "write")
        if os.path.lexists(real) and not self._is_free(real, "write"):
            raise Denied(errno.EXDEV)  # Programs then copy the file.

    def _absolute(self, call: Syscall, folder_at: int | None, path_at: int | None) -> str:
        path = call.text(path_at) if path_at is not None and call.arguments[path_at] else ""
        folder = call.descriptor(linux.AT_FDCWD if folder_at is None else call.integer(folder_at))
        if not path and folder_at is None:
            raise Denied(errno.ENOENT)
        return os.path.join(folder, path) if path else folder

    def _is_free(self, path: str, change: Change) -> bool:
        """Return whether the run may make this change to a path that has no link in it."""
        rules = self._rules
        if self.is_own(path) or _is_in_proc_pid(path):
            return True
        if self._is_shared(path):
            return change == "create" or not self._is_earlier_work(path)
        return rules.method is None and not innermost(path, rules.protected)

    def _is_shared(self, path: str) -> bool:
        """Return whether all runs, and the user, are meant to see a change to this path."""
        shared = innermost(path, self._rules.writable)
        return shared is not None and len(shared) >= len(innermost(path, self._rules.protected) or "")

    def _is_earlier_work(self, path: str) -> bool:
        """Return whether a file in a mixed folder may be a checkpoint that the user has made earlier."""
        if innermost(path, self._rules.writable) not in self._rules.mixed or path in self._created:
            return False
        return os.path.isfile(path) and os.path.getsize(path) >= _LARGE_BYTES

    def _unshare_for(self, call: Syscall, link: str, rest: list[str], change: Change | None) -> bool:
        """Unshare a link if a change needs that, and return whether it did. `rest` is the path below it."""
        source = self._links.source_of(link)
        if not (change and source and self._needs_copy(call, os.path.join(source, *rest), change)):
            return False
        return self._links.unshare(link, empty=not rest and change == "truncate")

    def _needs_copy(self, call: Syscall, path: str, change: Change) -> bool:
        """Return whether a change through a link needs a copy. `path` is where it would land otherwise."""
        if change in ("create", "remove") and os.path.lexists(path) == (change == "create"):
            return False  # The call fails by itself.
        real = os.path.join(self.resolve(call, os.path.dirname(path)), os.path.basename(path))
        if change in _FOLLOWING:
            real = self.resolve(call, real)
        return not (self.is_own(real) or (self._is_shared(real) and self._is_free(real, change)))

    def _prepare_listing(self, folder: str) -> None:
        """Unshare the subfolders, because `os.walk`, `rglob` and `find` pass over links to folders."""
        source = self._links.unshared.get(folder)
        if not source or folder in self._listed or not os.path.isdir(source):
            return
        self._listed.add(folder)
        with os.scandir(source) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        for name in names:
            inner = os.path.join(source, name)
            holds_the_copy = is_within(self._links.copy, inner)
            if not (holds_the_copy or self._is_shared(os.path.realpath(inner))) and os.access(inner, os.R_OK):
                self._links.unshare(os.path.join(folder, name))


def _is_in_proc_pid(path: str) -> bool:
    return path.startswith("/proc/") and path[6:7].isdigit()


def _is_installed(path: str) -> bool:
    return not set(path.split(os.sep)).isdisjoint(_INSTALLED) or is_within(path, sysconfig.get_path("stdlib"))


def _may_the_user_change(path: str, change: Change, exists: bool) -> bool:
    """Return whether the call would have worked with no sandbox. If not, its failure is no refusal."""
    if "attributes" in change:
        return os.geteuid() in (0, os.lstat(path).st_uid) or os.access(path, os.W_OK)
    if exists and change in _FOLLOWING:
        return os.access(path, os.W_OK) and not stat.S_ISDIR(os.stat(path).st_mode)
    return os.access(os.path.dirname(path), os.W_OK)
