"""Copy-on-write for the links in a private copy.

A large file or folder of the user's is only a link in the copy. Before something is written through such a
link, it is unshared: a file is copied, and a folder becomes a real one whose entries are links in turn. So a
write costs one level of each folder on its path, however much lies beside or below it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Mapping

from faultlab.protocol.private_copy import innermost, is_within
from faultlab.system import linux

_FICLONE = 0x40049409
_RENAME_EXCHANGE = 2


def target_of(path: str) -> str | None:
    """Return the text of a symbolic link, or None if `path` is none."""
    try:
        return os.readlink(path)
    except OSError:
        return None


def place_of(path: str, places: Mapping[str, str]) -> str | None:
    """Return where one of the user's paths lies in the copy. `places` maps folders to their copies."""
    folder = innermost(path, places)
    return None if folder is None else os.path.normpath(f"{places[folder]}/{path[len(folder) :]}")


def unshare(link: str, source: str, copy: str, places: Mapping[str, str], *, empty: bool = False) -> bool:
    """Replace a link in `copy` by a copy of `source`. Return False if that is neither a file nor a folder.

    With `empty`, a file's content is left out, because it is about to be truncated.
    """
    if not (os.path.isdir(source) or os.path.isfile(source)):
        return False
    new = f"{copy}.new"  # It lies beside the copy, where the program does not list it.
    try:
        if os.path.isdir(source):
            _link_entries(source, new, places)
        else:
            copy_file(source, new, empty=empty)
        exchange(new, link)
    finally:
        remove(new)
    return True


def _link_entries(source: str, target: str, places: Mapping[str, str]) -> None:
    os.mkdir(target)
    folder = os.open(target, os.O_PATH)
    try:
        with os.scandir(source) as entries:
            for entry in entries:
                os.symlink(_link_for(entry, places), entry.name, dir_fd=folder)
    finally:
        os.close(folder)


def _link_for(entry: os.DirEntry[str], places: Mapping[str, str]) -> str:
    """Return the text of the link that stands for an entry. A link of the user's keeps its meaning."""
    if not entry.is_symlink():
        return entry.path
    text = os.readlink(entry.path)
    if not os.path.isabs(text) and os.pardir not in text.split(os.sep):
        return text
    real = os.path.realpath(entry.path)
    return place_of(real, places) or real


def exchange(new: str, link: str) -> None:
    """Put `new` in the place of `link`, in one step where possible, as a rank may be reading through it."""
    names = [ctypes.c_char_p(os.fsencode(path)) for path in (new, link)]
    if linux.libc.renameat2(linux.AT_FDCWD, names[0], linux.AT_FDCWD, names[1], _RENAME_EXCHANGE):
        if os.path.isdir(new):
            os.remove(link)
        os.rename(new, link)


def copy_file(source: str, target: str, *, empty: bool = False) -> None:
    """Copy a file with its mode, its times and its holes."""
    with open(source, "rb", buffering=0) as reading, open(target, "wb", buffering=0) as writing:
        status = os.fstat(reading.fileno())
        if not empty:
            try:
                fcntl.ioctl(writing, _FICLONE, reading.fileno())  # This is free where blocks can be shared.
            except OSError:
                _copy_data(reading.fileno(), writing.fileno(), status.st_size)
        os.chmod(writing.fileno(), stat.S_IMODE(status.st_mode))
        os.utime(writing.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_data(reading: int, writing: int, size: int) -> None:
    os.truncate(writing, size)
    end = 0
    while end < size:
        try:
            start = os.lseek(reading, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole is left.
                return
            raise
        end = os.lseek(reading, start, os.SEEK_HOLE)
        os.lseek(writing, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(writing, reading, start, end - start)):
            start += sent


def stands_for_a_file_of_the_users(link: str, target: str, copy: str) -> bool:
    return is_within(link, copy) and os.path.isabs(target) and not is_within(target, copy)


def remove(path: str) -> None:
    """Remove a file, a link or a whole folder of the run's own, even one that the job has made read-only."""
    if not os.path.isdir(path) or os.path.islink(path):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    if os.path.exists(path):
        os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
