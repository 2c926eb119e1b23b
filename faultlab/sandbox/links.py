"""Copy-on-write for the links in a private copy.

A large file or folder of the user's is only a link in the copy. Before something is written through such a
link, it is unshared: a file is copied, and a folder becomes a real one whose entries are links in turn. So a
write costs one level of each folder on its path, however much lies beside or below it.

One level can still hold 100,000 entries, and linking those takes seconds. Such a crowded folder is therefore
kept as a spare when the run ends, with the run's changes undone, and the next run moves it into its own copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from faultlab.sandbox.paths import innermost, is_within
from faultlab.system import linux

_CROWDED_ENTRIES = 20  # Linking fewer entries takes less time than keeping a spare.
_FICLONE = 0x40049409
_RENAME_EXCHANGE = 2


def target_of(path: str) -> str | None:
    """Return the text of a symbolic link, or None if `path` is not a link."""
    try:
        return os.readlink(path)
    except OSError:
        return None


def place_of(path: str, places: Mapping[str, str]) -> str | None:
    """Return where one of the user's paths lies in the copy. `places` maps folders to their copies."""
    folder = innermost(path, places)
    return None if folder is None else os.path.normpath(f"{places[folder]}/{path[len(folder) :]}")


class _Crowded(TypedDict):
    """A folder of the copy that has many links."""

    place: str
    source: str
    spare: str  # where it is kept between runs
    changed: dict[str, None]  # the names in it that the run has made, removed or replaced


@dataclass
class Links:
    """The links of one run's copy. The harness and the keeper take turns to use it, and pass it as JSON."""

    copy: str
    places: dict[str, str]  # the user's folders by their real paths, and where their copies are
    spares: str  # the folder for spares, on the same file system as the copy
    shortcuts: str  # a folder with a short path for `_shortcut`; it lasts as long as `spares`
    unshared: dict[str, str] = field(default_factory=dict)  # each replaced link, and what it stood for
    crowded: dict[str, _Crowded] = field(default_factory=dict)  # by the folder's inode
    # Shared paths that do not exist yet, by their places in the copy. Each is linked when the job makes it.
    awaited: dict[str, str] = field(default_factory=dict)
    too_large: str | None = None  # a file or folder for whose copy the disk had no room

    def source_of(self, path: str) -> str | None:
        """Return the user's file or folder for which a link in the copy stands, or None if there is none."""
        target = target_of(path) if is_within(path, self.copy) else None
        return target if target and os.path.isabs(target) and not is_within(target, self.copy) else None

    def unshare(self, link: str, *, empty: bool = False) -> bool:
        """Replace a link by a copy. Return False unless the link stands for a file or a folder of the user's.

        With `empty`, a file's content is left out, because it is about to be truncated.
        """
        source = self.source_of(link)
        if not source or not (os.path.isdir(source) or os.path.isfile(source)):
            return False
        new = f"{self.copy}.new"  # It lies beside the copy, where the program does not list it.
        try:
            if os.path.isdir(source):
                self._link_entries(os.path.realpath(source), new, link)
            else:
                copy_file(source, new, empty=empty)
            _exchange(new, link)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.too_large = source
            raise
        finally:
            remove(new)
        self.note_change(link)
        self.unshared[link] = os.path.realpath(source)
        return True

    def open_up(self, path: str) -> None:
        """Unshare each link on the way to a path in the copy, so that it resolves within the copy."""
        here = self.copy
        for name in os.path.relpath(path, self.copy).split(os.sep):
            here = os.path.join(here, name)
            if os.path.islink(here) and not self.unshare(here):
                return

    def note_change(self, path: str) -> None:
        """Note that an entry of the copy is made, removed or replaced, so that a spare can undo that."""
        if self.crowded:
            folder, name = os.path.split(path)
            with contextlib.suppress(OSError, KeyError):
                self.crowded[str(os.stat(folder).st_ino)]["changed"][name] = None

    def share(self, place: str, *, as_folder: bool) -> bool:
        """Link a shared path that the job is about to make. Return whether this has made the folder."""
        if place not in self.awaited or not os.path.isdir(os.path.dirname(place)):
            return False
        source = self.awaited.pop(place)
        os.makedirs(source if as_folder else os.path.dirname(source), exist_ok=True)
        os.symlink(source, place)
        return as_folder

    def changed_in(self, folder: str) -> Iterable[str] | None:
        """Return the names that the run has changed in a crowded folder, and None for any other folder."""
        crowded = self.crowded.get(str(os.stat(folder).st_ino))
        return crowded["changed"] if crowded and crowded["place"] == folder else None

    def link_folder(self, source: str, place: str, names: Sequence[str]) -> None:
        """Make a folder at `place` that has a link for each of these entries of `source`."""
        self._make_folder(source, place, place, " ".join(names), lambda: dict.fromkeys(names))

    def keep_spares(self) -> None:
        """After the run, take the crowded folders out of the copy, and leave only what changed in them."""
        for inode, folder in sorted(self.crowded.items(), key=lambda item: -len(item[1]["place"])):
            with contextlib.suppress(OSError):  # The job may have moved or removed the folder.
                place = folder["place"]
                if os.path.realpath(place) == place and str(os.stat(place).st_ino) == inode:
                    self._keep_spare(**folder)

    def _keep_spare(self, place: str, source: str, spare: str, changed: Iterable[str]) -> None:
        new = f"{self.copy}.new"
        os.rename(place, new)
        try:
            os.mkdir(place)
            for name in changed:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(os.path.join(new, name), os.path.join(place, name))
                path = os.path.join(source, name)
                if os.path.lexists(path):
                    os.symlink(_link_for(path, {}) if os.path.islink(path) else path, os.path.join(new, name))
            remove(os.path.dirname(spare))  # It holds the spare of an older state of the folder, if any.
            os.makedirs(os.path.dirname(spare))
            os.rename(new, spare)
        finally:
            remove(new)

    def _link_entries(self, source: str, target: str, place: str) -> None:
        def entries() -> dict[str, str | None]:
            found = list(os.scandir(source))
            places = self.places if len(found) < _CROWDED_ENTRIES else {}  # A spare serves other copies too.
            return {link.name: _link_for(link.path, places) if link.is_symlink() else None for link in found}

        status = os.stat(source)
        self._make_folder(source, target, place, f"{status.st_ino} {status.st_mtime_ns}", entries)

    def _make_folder(
        self, source: str, target: str, place: str, version: str, entries: Callable[[], dict[str, str | None]]
    ) -> None:
        """Make a folder of links at `target`, which will be moved to `place`, or take a spare of it.

        `entries` gives the text of each link, or None for a link to the entry of that name in `source`.
        A spare is used only if it was made for the same `version` of the source.
        """
        key, version = (hashlib.sha256(os.fsencode(text)).hexdigest() for text in (source, version))
        spare = os.path.join(self.spares, key, version)
        if os.path.isdir(spare):
            os.rename(spare, target)
        else:
            texts = entries()
            is_crowded = len(texts) >= _CROWDED_ENTRIES
            # A link of under 60 bytes is stored in its inode. A longer one takes a block of the disk.
            short = self._shortcut(source, key[:6]) if is_crowded else source
            os.mkdir(target)
            for name, text in texts.items():
                os.symlink(text or os.path.join(short, name), os.path.join(target, name))
            if not is_crowded:
                return
        inode = str(os.stat(target).st_ino)
        self.crowded[inode] = _Crowded(place=place, source=source, spare=spare, changed={})

    def _shortcut(self, folder: str, name: str) -> str:
        """Return a short path that leads to `folder`, or `folder` itself if the name is taken."""
        path = os.path.join(self.shortcuts, name)
        with contextlib.suppress(FileExistsError):
            os.symlink(folder, path)
        return path if target_of(path) == folder else folder


def _link_for(link: str, places: Mapping[str, str]) -> str:
    """Return the text with which a link of the user's keeps its meaning in the copy."""
    text = os.readlink(link)
    if not os.path.isabs(text) and os.pardir not in text.split(os.sep):
        return text
    real = os.path.realpath(link)
    return place_of(real, places) or real


def _exchange(new: str, link: str) -> None:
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
                # A copy may take at most half of the free space, because the user needs the disk too.
                if status.st_blocks * 512 > shutil.disk_usage(target).free / 2:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), target) from None
                _copy_data(reading.fileno(), writing.fileno(), status.st_size)
        os.chmod(writing.fileno(), stat.S_IMODE(status.st_mode))
        os.utime(writing.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_data(reading: int, writing: int, size: int) -> None:
    os.truncate(writing, size)
    for start, end in linux.data_ranges(reading):
        os.lseek(writing, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(writing, reading, start, end - start)):
            start += sent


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
