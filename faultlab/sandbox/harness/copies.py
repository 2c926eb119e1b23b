"""Private copies: each run gets the user's folder as it was, and whatever it writes stays in the run.

A copy holds the small files, and links for the rest (`snapshot`). The keeper replaces a link before anything
is written through it (`faultlab.sandbox.keeper.files`). Paths in the command that lead into the folder are
redirected to the copy.

A job may still write by a real path: it has resolved a link, or was given an absolute `--output-dir`. The
keeper refuses that write. If the path lies behind a link, or the job's command or environment names its
folder, `Copies.widen` makes that folder a part of all later copies, and the run starts over.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from faultlab.findings import Routine
from faultlab.harness.errors import HarnessError
from faultlab.protocol.nodes import DISKS_FOLDER
from faultlab.sandbox import links
from faultlab.sandbox.harness.named_paths import NamedPaths, Redirection, find_named_paths, scripts_of
from faultlab.sandbox.harness.snapshot import LARGEST_FILE_BYTES, Snapshot, Stamp
from faultlab.sandbox.paths import innermost, is_within, nearest_folder, outermost
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape, literal
from faultlab.wording import first_few

_OUTSIDE = ".outside"  # This folder of a copy holds the folders that lie elsewhere, by their whole paths.
_MOST_WIDENINGS = 12  # Each widening makes a run start over.
_MOST_UNGUARDED_BYTES = 1 << 30  # Without seccomp, every run copies this much, so it must stay quick.


class Widening(NamedTuple):
    """The paths that a case's copies must also hold, because its earlier runs were refused a write there."""

    moved: frozenset[str] = frozenset()  # named paths that are redirected to the copy
    opened: frozenset[str] = frozenset()  # real paths whose links are replaced before the run starts


class Copies:
    """Holds the snapshot from which a case's runs are copied, and what they have needed. It is thread-safe.

    `shared` are the folders that the runs may really write, so a copy only links to them.
    """

    def __init__(self, scenario: Scenario, out: Path, shared: Sequence[str]) -> None:
        self.scenario, self.shared = scenario, shared
        self.widening = Widening()
        self.snapshot: Snapshot | None = None  # None if the runs work in an empty folder
        self.spellings: dict[str, str] = {}  # each way to write a copied folder, and its real path
        self._lock, self._widenings = threading.Lock(), 0
        self._written_elsewhere: set[str] = set()
        self._copied_needlessly: set[str] = set()
        self.cwd = literal(scenario.cwd or "") or os.getcwd()
        self.taken_ns = time.time_ns()  # The snapshot reads the user's files after this time.
        if scenario.has_private_copy:
            self._take_snapshot(str(out.resolve()))

    def _take_snapshot(self, out: str) -> None:
        folder = os.path.realpath(self.cwd)
        scripts = [os.path.normpath(os.path.join(self.cwd, script)) for script in scripts_of(self.scenario)]
        scripts = [path for path in scripts if os.path.isfile(path) and not is_within(path, sys.prefix)]
        # A program may write beside its own file, so that folder is copied too.
        homes = {os.path.dirname(script): os.path.realpath(os.path.dirname(script)) for script in scripts}
        roots = [folder, *(home for home in homes.values() if not is_within(home, folder))]
        self.snapshot = Snapshot(roots, homes.values(), out, self.shared)
        self.spellings = {self.cwd: folder} | {root: root for root in roots} | homes
        logical = os.environ.get("PWD", os.sep)
        if os.path.realpath(logical) == folder:
            self.spellings[logical] = folder

    @property
    def roots(self) -> list[str]:
        return self.snapshot.roots if self.snapshot else []

    @cached_property
    def named(self) -> NamedPaths:
        files = self.snapshot.small if self.snapshot else {}
        return find_named_paths(self.scenario, self.cwd, {path: file.content for path, file in files.items()})

    @cached_property
    def link_targets(self) -> dict[str, str]:
        """Return the user's path for which each link of a copy stands, by where that path really leads."""
        if not self.snapshot:
            return {}
        linked = sorted(set(self.snapshot.linked) - set(self.snapshot.tools), key=self.snapshot.is_in_a_root)
        return {os.path.realpath(path) if os.path.islink(path) else path: path for path in linked}

    def widen(self, path: str, used: Widening) -> bool:
        """Widen later copies for a refused write. Return whether they differ from the one that was `used`."""
        with self._lock:
            moved, opened = self.widening
            if self._widenings < _MOST_WIDENINGS and not innermost(path, self.tools):
                moved |= set(self.named.holding(path))
                if innermost(path, [*self.link_targets, *map(_base_of, moved)]):
                    opened |= _to_open(path, used.opened)
            self._widenings += (moved, opened) != self.widening
            self.widening = Widening(moved, opened)
            return self.widening != used

    @property
    def tools(self) -> list[str]:
        """Return the environments and repositories. They are never copied, as they must keep their paths."""
        prefixes = sys.prefix, sys.base_prefix
        python = [os.path.join(prefix, part) for prefix in prefixes for part in ("bin", "lib")]
        return [*python, *(self.snapshot.tools if self.snapshot else ())]

    def take_note(self, unshared: Mapping[str, str]) -> None:
        """Note, for the report, what a run's copy has needed. The copy must still be whole."""
        for place, source in unshared.items():
            is_unchanged = _stamp(place) == _stamp(source)
            if not innermost(source, self.roots):
                if os.path.isdir(place):
                    self._written_elsewhere.update(_written_in(place, source, unshared))
                if not is_unchanged:
                    self._written_elsewhere.add(source)
            if is_unchanged and os.path.isfile(place) and os.path.getsize(place) > LARGEST_FILE_BYTES:
                self._copied_needlessly.add(source)

    def notes(self) -> list[str]:
        notes: list[str] = [Routine(f"each run works in a private copy of {root}") for root in self.roots[:1]]
        if folders := outermost(set(self._written_elsewhere)):
            notes.append(f"what the job writes to {first_few(folders)} goes to a private copy")
        if self._copied_needlessly:
            notes.append(
                f"{first_few(self._copied_needlessly)} is copied for each run, because the job opens it for "
                "writing, though it changes nothing; open it read-only to avoid that "
                '(mode="r" for numpy.memmap)'
            )
        return notes


class PrivateCopy:
    """The copy of one run, which is laid out in the new folder `root`. See `Links` for the other folders."""

    def __init__(self, copies: Copies, root: Path, spares: str, shortcuts: str) -> None:
        self.copies, self.root, self.widening = copies, str(root), copies.widening
        self.workdir = root
        self.links = links.Links(self.root, {}, spares, shortcuts)
        self._kept_as_they_are = [*copies.tools, sys.prefix, *copies.shared, str(root.parent)]
        self._originals: set[Stamp | None] = set()
        self._folders: set[str] = set()
        self._rewritten: set[str] = set()  # the files in which paths lead into the copy

    def lay_out(self, excluded: Sequence[str]) -> None:
        """Make the copy, without what the globs of `excluded` match."""
        copies = self.copies
        for folder, rest in map(_split_glob, excluded):
            if os.path.isabs(folder):  # The job may only read there, so no refused write would add it.
                copies.widen(os.path.join(os.path.realpath(folder), rest), self.widening)
        self.widening = copies.widening
        moves: dict[str, str] = {}
        if snapshot := copies.snapshot:
            self._originals.update(snapshot.lay_out(self.links))
            self._folders = {snapshot.place(folder, self.root) for folder in snapshot.folders}
            self.workdir = Path(snapshot.place(snapshot.roots[0], self.root))
            # The target of one of the user's links is copied to the place of that link.
            behind = {real: path for real, path in copies.link_targets.items() if real != path}
            sources = behind | {root: root for root in snapshot.roots}
            self.links.places = {real: snapshot.place(path, self.root) for real, path in sources.items()}
            spellings = {real: path for real, path in behind.items() if snapshot.is_in_a_root(path)}
            spellings |= copies.spellings
            moves = {spelling: snapshot.place(path, self.root) for spelling, path in spellings.items()}
        else:
            os.mkdir(self.root)
        self._moved = {path: self._make_place(path) for path in sorted(self.widening.moved, key=_base_of)}
        self._in_scenario = Redirection(self._moves(moves | self._moved, escape))
        for path in sorted(self.widening.opened):
            self.links.open_up(self._make_place(path))
        self._redirect_named_files()
        self._leave_out(excluded)
        self._link_new_shared_paths()
        self.links.note_change(os.path.join(self.root, DISKS_FOLDER))  # A launch may add it.

    def duplicate(self, root: str) -> None:
        """Lay the copy out once more in a folder within it, as the local disk of a simulated host."""
        self._folders |= {os.path.dirname(root), *duplicate(self.root, root, self._rewritten)}
        self._originals |= {_stamp(root + path.removeprefix(self.root)) for path in self._rewritten}

    def redirected(self, text: str) -> str:
        """Return a scenario's text, with each path in a copied folder redirected to the copy."""
        return self._in_scenario.apply(text)

    def redirected_variables(self, env: Mapping[str, str], alias: str) -> dict[str, str]:
        """Return the variables that name a folder which the job writes, redirected to the copy.

        `alias` is a link to the copy. Its path is the same in each run, so a warm parent can have these
        values.
        """
        moved = {path: alias + place.removeprefix(self.root) for path, place in self._moved.items()}
        redirection = Redirection(self._moves(moved, str))
        values = {name: redirection.apply(value) for name, value in env.items()} if moved else {}
        return {name: value for name, value in values.items() if value != env[name]}

    def names(self) -> dict[str, str]:
        """Return the folders of the copy, each with the user's folder whose name reports give it."""
        outside = {os.path.join(self.root, _OUTSIDE): os.sep}
        return outside | ({self.root: self.copies.snapshot.top} if self.copies.snapshot else {})

    def is_original(self, path: str) -> bool:
        """Return whether an entry of the copy is a link to one of the user's, or an unchanged copy of one."""
        if os.path.islink(path):
            return self.links.source_of(path) is not None
        return os.path.isfile(path) and _stamp(path) in self._originals

    def take_back(self, state: links.Links) -> None:
        """Take the state of the links from the keeper, which has had it during a launch."""
        self.links = state
        self._originals |= set(map(_stamp, state.unshared.values())) - {None}

    def copy_all_links(self) -> None:
        """Replace the links in the user's folder by whole copies, for a kernel that reports no writes."""
        snapshot = self.copies.snapshot
        if not snapshot:
            return
        self.links.crowded.clear()  # Nobody will note the job's changes to them, so they cannot be spares.
        room = _MOST_UNGUARDED_BYTES

        def copy_file(source: str, target: str) -> None:
            nonlocal room
            room -= os.stat(source).st_blocks * 512 + 4096
            if room < 0:
                raise HarnessError(
                    f"this kernel cannot report writes, so each run needs a whole copy of your folder, "
                    f"and with {source} that exceeds 1 GiB; move large files out of the folder, or name them "
                    "in `copy_exclude`"
                )
            links.copy_file(source, target)
            self._originals.add(_stamp(source))

        for path in (*snapshot.large, *snapshot.trees):
            place = snapshot.place(path, self.root)
            if links.target_of(place):
                os.remove(place)
                if os.path.isdir(path):
                    shutil.copytree(path, place, copy_function=copy_file, ignore_dangling_symlinks=True)
                else:
                    copy_file(path, place)

    def keep_only_new_files(self) -> None:
        """Remove all that the job has not written, because users archive and upload the folders of runs."""
        self.links.keep_spares()
        self.copies.take_note(self.links.unshared)
        self._folders |= self.links.unshared.keys()
        self._folders -= {self.root, str(self.workdir)}
        if not os.path.islink(self.root):
            self._prune(self.root, links_from=None)

    def _prune(self, folder: str, links_from: str | None) -> None:
        """Remove the user's entries below `folder`. If that was unshared, `links_from` is its source."""
        with contextlib.suppress(OSError):
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(folder, 0o700)
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    self._prune(entry.path, self.links.unshared.get(entry.path))
                elif self._is_the_users(entry, links_from):
                    os.remove(entry.path)
            if folder in self._folders or is_within(folder, os.path.join(self.root, _OUTSIDE)):
                os.rmdir(folder)  # It fails if the job has written something there.

    def _is_the_users(self, entry: os.DirEntry[str], links_from: str | None) -> bool:
        if not entry.is_symlink():
            return not entry.is_file() or _stamp(entry.path) in self._originals
        target = os.readlink(entry.path)
        if not is_within(os.path.normpath(os.path.join(os.path.dirname(entry.path), target)), self.root):
            return True
        if links_from:
            text = links.target_of(os.path.join(links_from, entry.name))
        elif snapshot := self.copies.snapshot:
            text = snapshot.own_links.get(snapshot.source(entry.path, self.root))
        else:
            return False
        return text is not None and (text == target or os.path.isabs(text))

    def _moves(self, moves: Mapping[str, str], spell: Callable[[str], str]) -> dict[str, str]:
        """Return the moves as `spell` writes them. Paths that must not be redirected move to themselves."""
        every = {path: path for path in self._kept_as_they_are} | dict(moves)
        return {spell(path): spell(place) for path, place in every.items() if path != os.sep}

    def _make_place(self, path: str) -> str:
        """Return where a path of the user's lies in the copy, and link its folder there if that is new."""
        real, snapshot = os.path.realpath(path), self.copies.snapshot
        if place := links.place_of(real, self.links.places):
            return place
        base = _base_of(real)
        if snapshot and snapshot.leads_to(base):
            return snapshot.place(real, self.root)
        link = os.path.normpath(os.path.join(self.root, _OUTSIDE) + base)
        os.makedirs(os.path.dirname(link), exist_ok=True)
        with contextlib.suppress(FileExistsError):  # It holds the copy of a folder below it already.
            os.symlink(base, link)
        self.links.note_change(os.path.join(self.root, _OUTSIDE))
        self.links.places[base] = link
        return os.path.normpath(f"{link}/{real[len(base) :]}")

    def _redirect_named_files(self) -> None:
        """Redirect the moved paths in the copies of wrapper scripts and configuration files."""
        snapshot = self.copies.snapshot
        if not (snapshot and self._moved):
            return
        redirection = Redirection(self._moves(self._moved, str))
        for path, text in self.copies.named.files.items():
            new = redirection.apply(text)
            if new != text:
                place, status = snapshot.place(path, self.root), snapshot.small[path].status
                os.chmod(place, 0o600)
                Path(place).write_bytes(os.fsencode(new))
                os.chmod(place, status.st_mode)
                os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
                self._originals.add(_stamp(place))
                self._rewritten.add(place)

    def _link_new_shared_paths(self) -> None:
        """Link the shared paths in the user's folder that were not there when the snapshot was taken."""
        for path in self.copies.shared:
            place = links.place_of(path, self.links.places) if innermost(path, self.copies.roots) else None
            if place and not os.path.lexists(place) and os.path.realpath(place) == place:
                self.links.awaited[place] = path
                if os.path.exists(path):  # An earlier run has made it.
                    os.makedirs(os.path.dirname(place), exist_ok=True)
                    self.links.share(place, as_folder=False)

    def _leave_out(self, globs: Sequence[str]) -> None:
        """Remove what the globs match from the copy, and never from what a link in it leads to."""
        for pattern in globs:
            folder, rest = _split_glob(pattern)
            folder = self._make_place(folder) if os.path.isabs(folder) else os.path.join(self.workdir, folder)
            for name in glob.glob(rest, root_dir=folder):
                path = os.path.normpath(os.path.join(folder, name))
                if is_within(path, self.root) and not is_within(str(self.workdir), path):
                    self.links.open_up(os.path.dirname(path))
                    if is_within(os.path.realpath(os.path.dirname(path)), self.root):
                        self.links.note_change(path)
                        links.remove(path)


def duplicate(source: str, root: str, naming_source: Container[str] = ()) -> list[str]:
    """Copy a run's folder to a host's disk, and return the new folders. Links to the user's files stay links.

    In the files that are `naming_source`, and in links, each path into the folder is made one into the disk.
    """

    def copy_file(path: str, target: str) -> None:
        links.copy_file(path, target)
        if path in naming_source:
            os.chmod(target, 0o600)
            Path(target).write_bytes(Path(path).read_bytes().replace(os.fsencode(source), os.fsencode(root)))
            shutil.copystat(path, target)

    folders = []
    for folder, inner, files in os.walk(source):
        folders.append(root + folder.removeprefix(source))
        os.makedirs(folders[-1])
        inner[:] = [name for name in inner if (folder, name) != (source, DISKS_FOLDER)]
        for name in inner + files:
            path, target = os.path.join(folder, name), os.path.join(folders[-1], name)
            if text := links.target_of(path):
                os.symlink(root + text.removeprefix(source) if is_within(text, source) else text, target)
            elif os.path.isfile(path):
                copy_file(path, target)
    return folders


def _split_glob(pattern: str) -> tuple[str, str]:
    """Split a glob of `copy_exclude` into the folder that it starts from, and the rest."""
    *folders, name = (literal(pattern) or pattern).rstrip(os.sep).split(os.sep)
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), folders))
    return os.sep.join(fixed) or (os.sep if fixed else ""), os.sep.join([*folders[len(fixed) :], name])


def _base_of(path: str) -> str:
    """Return the folder that a copy needs in order to hold `path`, and the temporary files beside it."""
    return nearest_folder(os.path.realpath(path))


def _to_open(path: str, opened: frozenset[str]) -> set[str]:
    """Return the paths whose links must be replaced in advance, so that a write to `path` stays private.

    Its folder is usually enough. A large file is copied for each run only once that has proved too little.
    """
    folder = nearest_folder(os.path.dirname(path))
    is_wanted = os.path.isfile(path) and (folder in opened or os.path.getsize(path) <= LARGEST_FILE_BYTES)
    return {folder, path} if is_wanted or os.path.isdir(path) else {folder}


def _stamp(path: str) -> Stamp | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _written_in(place: str, source: str, unshared: Container[str]) -> set[str]:
    """Return the new folders in the unshared folder `place`, and that folder too if it has a new file."""
    with contextlib.suppress(OSError), os.scandir(place) as entries:
        new = [entry for entry in entries if not (entry.is_symlink() or entry.path in unshared)]
        return {os.path.join(source, entry.name) if entry.is_dir() else source for entry in new}
    return set()
