"""Keeps a process that runs in a private copy from changing the user's files.

Large files and folders are only links there. Just before Python, `torch.save` or safetensors writes through
one, the link is replaced by a copy. A write that names the user's folder itself is refused.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import glob
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any, Literal

from faultlab.observe import tap
from faultlab.protocol.private_copy import (
    BYTECODE,
    RULES_VARIABLE,
    Rules,
    copy_file,
    is_in_a_cache,
    is_within,
)
from faultlab.rank.startup import imports
from faultlab.system import linux

# "edit" and "truncate" act on what a link leads to, the others on the name itself.
Change = Literal["edit", "truncate", "create", "remove", "replace"]

# For each audit event: the position of each path, that of its dir_fd, and what is done to it.
_EVENTS: dict[str, tuple[tuple[int, int | None, Change], ...]] = {
    "os.chmod": ((0, 2, "edit"),),
    "os.chown": ((0, 3, "edit"),),
    "os.link": ((0, 2, "edit"), (1, 3, "create")),
    "os.mkdir": ((0, 2, "create"),),
    "os.remove": ((0, 1, "remove"),),
    "os.removexattr": ((0, None, "edit"),),
    "os.rename": ((0, 2, "remove"), (1, 3, "replace")),
    "os.rmdir": ((0, 1, "remove"),),
    "os.setxattr": ((0, None, "edit"),),
    "os.symlink": ((1, 2, "create"),),
    "os.truncate": ((0, None, "edit"),),
    "os.utime": ((0, 3, "edit"),),
    "shutil.rmtree": ((0, None, "edit"),),  # it refuses a link
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_WORK = ("/dev", "/proc", "/sys", sys.prefix)
_HIDDEN_IN_HOME = os.path.expanduser("~/.")  # where libraries keep their settings
_SHARED_FOLDERS = ("/tmp", "/var/tmp", os.environ.get("TMPDIR"))
_MOST_LINKS = 40  # as in the kernel
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def install() -> None:
    """It does nothing in a run that has no private copy."""
    if path := os.environ.get(RULES_VARIABLE):
        _install(os.path.normpath(path))


@functools.cache
def _install(rules_file: str) -> None:
    with open(rules_file, "rb") as file:
        guard = _Guard(Rules(*json.load(file)))

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING:
                guard.before("truncate" if args[2] & os.O_TRUNC else "edit", args[0])
        elif event in _EVENTS:
            for path, folder, change in _EVENTS[event]:
                guard.before(change, args[path], None if folder is None else args[folder])

    def guard_native(owner: object, name: str, path_name: str) -> None:
        """The path is the second argument of each."""

        def guarded(write: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(write)
            def write_to_the_copy(*args: Any, **kwargs: Any) -> Any:
                guard.before("truncate", tap.argument(args, kwargs, 1, path_name))
                return write(*args, **kwargs)

            return write_to_the_copy

        tap.replace(owner, name, guarded, aliases_in="safetensors")

    def guard_torch() -> None:
        guard_native(sys.modules["torch.serialization"]._open_zipfile_writer_file, "__init__", "name")

    sys.addaudithook(on_event)
    imports.after("torch", guard_torch)
    imports.after(
        "safetensors", lambda: guard_native(sys.modules["safetensors"], "serialize_file", "filename")
    )


class _Guard:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def before(self, change: Change, given: object, folder_fd: int | None = None) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.fsdecode(given)
        if not os.path.isabs(path):
            path = os.path.join(
                os.getcwd() if folder_fd in (None, -1) else f"/proc/self/fd/{folder_fd}", path
            )
        if change in ("create", "remove") and os.path.lexists(path) == (change == "create"):
            return  # it fails by itself, as does the mkdir in `makedirs(exist_ok=True)`
        is_bytecode = BYTECODE in path.split(os.sep)  # Python does without it, so it is worth no copy
        real = self._resolved(path, change, unshare=not is_bytecode)
        if self._is_protected(real) or self._is_earlier_work(real):
            if not is_bytecode:
                self._note_refusal(real)
            raise PermissionError(errno.EACCES, "faultlab keeps this run from changing your folder", real)

    def _is_protected(self, path: str) -> bool:
        within = functools.partial(is_within, path)
        return any(map(within, self._rules.protected)) and not any(map(within, self._rules.allowed))

    def _is_earlier_work(self, path: str) -> bool:
        """Whether it is older than the audit, or would continue a numbered series that is."""
        since_s, (folder, name) = self._rules.since_s, os.path.split(path)
        is_free = any(is_within(path, one) for one in (os.path.dirname(self._rules.copy), *_NOT_WORK))
        if since_s is None or is_free or is_in_a_cache(path) or path.startswith(_HIDDEN_IN_HOME):
            return False
        names = [name]
        if folder not in _SHARED_FOLDERS and (series := re.sub(r"\d+", "[0-9]*", glob.escape(name))) != name:
            names += glob.glob(series, root_dir=folder)
        return any(_is_older(os.path.join(folder, one), since_s) for one in names)

    def _note_refusal(self, path: str) -> None:
        fd = os.open(self._rules.refusals, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(fd, os.fsencode(path) + b"\0")
        os.close(fd)

    def _resolved(self, path: str, change: Change, *, unshare: bool) -> str:
        """Follows the path as the kernel will, and replaces each link to the user's files on the way."""
        here, links, parts = os.sep, 0, path.rstrip(os.sep).split(os.sep)[::-1]
        while parts:
            entry = os.path.normpath(os.path.join(here, parts.pop()))
            follows = parts or change in ("edit", "truncate")
            target = _target(entry) if follows and links < _MOST_LINKS else None
            if target and not (unshare and self._unshared(entry, empty=change == "truncate" and not parts)):
                links += 1
                here = os.sep if os.path.isabs(target) else here
                parts += target.split(os.sep)[::-1]
            else:
                here = entry
        return here

    def _unshared(self, link: str, *, empty: bool) -> bool:
        """Whether the link has become a file or folder of the run's own, by this process or another."""
        copy = self._rules.copy
        if not is_within(link, copy):
            return False
        lock = os.open(copy, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (target := _target(link)):
                return True
            if not os.path.isabs(target) or is_within(target, copy):
                return False
            new = f"{copy}.new"  # beside the copy, where the program does not list it
            _remove(new)  # a killed rank may have left it
            if os.path.isdir(target):
                _link_tree(target, new)
                _exchange(new, link)
            elif os.path.isfile(target):
                copy_file(target, new, empty=empty)
                os.rename(new, link)
            else:
                return False
            return True
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
            os.close(lock)


def _is_older(path: str, than_s: float) -> bool:
    try:
        return os.lstat(path).st_mtime < than_s
    except OSError:
        return False


def _target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            _remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.remove(path)


def _link_tree(source: str, target: str) -> None:
    """All its folders become real at once, as `os.walk` and `rglob` pass over a link to one."""
    os.mkdir(target)
    for entry in list(os.scandir(source)):
        inner = os.path.join(target, entry.name)
        if entry.is_dir(follow_symlinks=False) and os.access(entry.path, os.R_OK):
            _link_tree(entry.path, inner)
        else:
            os.symlink(os.readlink(entry.path) if entry.is_symlink() else entry.path, inner)


def _exchange(folder: str, link: str) -> None:
    """In one step where the file system can, as another rank may be reading through the link."""
    swap: Callable[..., int] | None = getattr(linux.libc, "renameat2", None)
    names = (ctypes.c_char_p(os.fsencode(path)) for path in (folder, link))
    if swap and swap(_AT_FDCWD, next(names), _AT_FDCWD, next(names), _RENAME_EXCHANGE) == 0:
        os.remove(folder)
    else:
        os.remove(link)
        os.rename(folder, link)
