"""The user's folder as it was at one moment, from which any number of runs get a private copy.

Small files are held in memory. Large files and folders are only named, and become links in a copy. The
folders above are laid out too, with links for their other entries, so that `../data` still leads somewhere.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import sys
from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from faultlab.history.folders import DEFAULT_OUT
from faultlab.sandbox.links import Links
from faultlab.sandbox.paths import BYTECODE, innermost, is_within

# Every run writes the small files anew, so these limits keep a copy quick. What exceeds them is linked.
LARGEST_FILE_BYTES = 4 << 20
_MOST_BYTES = 32 << 20
_MOST_ENTRIES = 3000
_MOST_IN_A_TREE = 500  # A folder with more files and folders below it is taken for a data set.
_LEVELS_ABOVE = 2  # This is enough for a path such as `../../data`.
_TOOL_FOLDERS = (".git", ".hg", ".svn", "node_modules")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

Stamp = tuple[int, int]  # a file's size, and the time of its last change


class SmallFile(NamedTuple):
    content: bytes
    status: os.stat_result


class Snapshot:
    """Scans the user's folders once, and lays out copies of them. Every path here is absolute.

    `roots` are the folders to copy. `programs` are the folders of scripts, which must not become links.
    `out` is left out. `shared` are the paths that runs may really write, which are therefore only linked.
    """

    def __init__(self, roots: list[str], programs: Iterable[str], out: str, shared: Collection[str]) -> None:
        above = os.path.normpath(os.path.join(roots[0], *[os.pardir] * _LEVELS_ABOVE))
        self.roots, self.top = roots, os.path.commonpath([above, *roots])
        self.folders: list[str] = []  # the folders that are real in a copy, each after its parent
        self.small: dict[str, SmallFile] = {}
        self.own_links: dict[str, str] = {}  # the user's links within the roots, and their targets
        self.large: list[str] = []  # files in the roots that are linked
        self.trees: list[str] = []  # folders in the roots that are linked, apart from `tools`
        self.tools: list[str] = []  # environments and repositories
        self.others: list[str] = []  # the rest of what is linked in the roots: sockets and the like
        self.neighbours: dict[str, list[str]] = {}  # the names to link in each folder above the roots
        self._needed, self._out = [*roots, *programs], out
        self._shared = shared
        self._unlisted: set[str] = set()  # folders above the roots that have too many entries to link
        self._sizes: dict[str, int] = {}
        self._entries = 0
        waiting = deque([self.top])
        while waiting:
            waiting += self._scan(waiting.popleft())
        self._read_small_files()

    def is_in_a_root(self, path: str) -> bool:
        return any(is_within(path, root) for root in self.roots)

    def _scan(self, folder: str) -> list[str]:
        """Classify the entries of a folder, and return those that are to be real folders in a copy."""
        self.folders.append(folder)
        if not self.is_in_a_root(folder):
            ways = {_child_towards(folder, root) for root in self.roots if is_within(root, folder)}
            neighbours = _listed(folder, _MOST_IN_A_TREE + 1)
            if len(neighbours) <= _MOST_IN_A_TREE:
                self.neighbours[folder] = [entry.name for entry in neighbours if entry.path not in ways]
            else:
                self._unlisted.add(folder)
            return sorted(ways)
        inner = []
        for entry in _listed(folder):
            self._entries += 1
            is_needed = any(is_within(path, entry.path) for path in self._needed)
            if is_needed and entry.is_dir(follow_symlinks=False):
                inner.append(entry.path)
            elif entry.name not in (BYTECODE, DEFAULT_OUT) and entry.path != self._out:
                with contextlib.suppress(FileNotFoundError):
                    if self._classify(entry):
                        inner.append(entry.path)
        return inner

    def _classify(self, entry: os.DirEntry[str]) -> bool:
        """Record how a copy holds an entry. Return True for a folder that must be scanned in turn."""
        path = entry.path
        if entry.is_symlink() and self.is_in_a_root(os.path.realpath(path)):
            self.own_links[path] = os.readlink(path)
        elif path in self._shared or not os.access(path, os.R_OK) or not (entry.is_file() or entry.is_dir()):
            self.others.append(path)
        elif entry.is_file():
            self._sizes[path] = entry.stat().st_size
        elif _is_tool(path):
            self.tools.append(path)
        elif entry.is_symlink() or self._entries > _MOST_ENTRIES or _is_data_set(path):
            self.trees.append(path)
        else:
            return True
        return False

    def _read_small_files(self) -> None:
        """Read files up to the limits. Code goes first, because it looks for files beside its real path."""
        room = _MOST_BYTES
        for path in sorted(self._sizes, key=lambda path: (not path.endswith(".py"), self._sizes[path])):
            if self._sizes[path] > min(room, LARGEST_FILE_BYTES) or len(self.small) >= _MOST_ENTRIES:
                self.large.append(path)
                continue
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                self.small[path] = SmallFile(file.read(), os.fstat(file.fileno()))
                room -= self._sizes[path]

    def place(self, path: str, copy: str) -> str:
        """Return where one of the user's paths lies in the copy at `copy`."""
        return os.path.normpath(os.path.join(copy, path[len(self.top) :].lstrip(os.sep)))

    def source(self, place: str, copy: str) -> str:
        """Return the user's path for a place in the copy at `copy`."""
        return os.path.join(self.top, os.path.relpath(place, copy))

    def leads_to(self, folder: str) -> bool:
        """Return whether every copy holds this folder, or a link to it or to a folder above it."""
        return is_within(folder, self.top) and innermost(folder, self.folders) not in self._unlisted

    @property
    def linked(self) -> list[str]:
        beside = (os.path.join(folder, name) for folder, names in self.neighbours.items() for name in names)
        return [*self.large, *self.trees, *self.tools, *self.others, *beside]

    def lay_out(self, links: Links) -> set[Stamp]:
        """Make a copy, and return the stamps that its file system has given the small files."""
        copy, stamps = links.copy, set()
        for folder in self.folders:
            place = self.place(folder, copy)
            if os.path.islink(place):  # The folder above is a spare, which links all its entries.
                os.remove(place)
            links.note_change(place)
            if folder in self.neighbours:
                links.link_folder(folder, place, self.neighbours[folder])
            else:
                os.mkdir(place)
        for path, (content, status) in self.small.items():
            with open(self.place(path, copy), "wb") as file:
                file.write(content)
                file.flush()
                os.chmod(file.fileno(), stat.S_IMODE(status.st_mode))
                os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
                stamps.add((len(content), os.fstat(file.fileno()).st_mtime_ns))
        for path, target in self.own_links.items():
            inner = self.place(os.path.realpath(path), copy) if os.path.isabs(target) else target
            os.symlink(inner, self.place(path, copy))
        for path in (*self.large, *self.trees, *self.tools, *self.others):
            os.symlink(path, self.place(path, copy))
        return stamps


def _child_towards(folder: str, below: str) -> str:
    return os.path.join(folder, os.path.relpath(below, folder).split(os.sep)[0])


def _listed(folder: str, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(itertools.islice(entries, most), key=lambda entry: entry.name)
    except (PermissionError, FileNotFoundError):
        return []


def _is_tool(folder: str) -> bool:
    marks = (os.path.join(folder, mark) for mark in _ENVIRONMENT_MARKS)
    is_environment = folder == sys.prefix or any(map(os.path.exists, marks))
    return is_environment or os.path.basename(folder) in _TOOL_FOLDERS


def _is_data_set(folder: str) -> bool:
    """Return whether a folder holds too much to copy, and no code of its own. This stops counting early."""
    waiting, room = [folder], _MOST_IN_A_TREE
    while waiting and room >= 0:
        inner = waiting.pop()
        entries = _listed(inner, room + 1)
        if inner == folder and len(entries) <= room and any(entry.name.endswith(".py") for entry in entries):
            return False
        room -= len(entries)
        folders = (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
        waiting += [path for path in folders if not _is_tool(path)]
    return room < 0
