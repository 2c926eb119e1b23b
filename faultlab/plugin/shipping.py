"""Carries run folders and examples between xdist's controller and a worker that has a folder of its own.

The controller keeps a *mirror* of each such worker's folder of runs, in `OUT/hosts/NAME`. It has the same
layout, so the links between pages hold, and the worker knows from the start where each of its files will be.
The worker therefore corrects the paths in what it sends, and sends only the files that are new.

The example database is not mirrored but merged. The worker begins with the controller's entries, and sends
back those that have been added or deleted since.
"""

from __future__ import annotations

import contextlib
import html
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pytest

from faultlab.history.folders import out_folder, replace_file
from faultlab.history.reader import HISTORY_FILE
from faultlab.plugin import options
from faultlab.scenario import ScenarioError, dump, load

T = TypeVar("T")
Files = dict[bytes, bytes]  # by relative path

_MOST_BYTES = 64 << 20  # One folder travels in one message, so its largest files may have to stay behind.
# On a host, this file lists the entries that the controller has had.
_KNOWN_EXAMPLES = ".hypothesis/on-controller"


class Moves(NamedTuple):
    """Turns a worker's paths into the controller's."""

    folders: dict[str, str]
    short_out: str  # A report may name a run by its path from the current folder, which begins with this.
    mirror: str

    def applied_to(self, data: T) -> T:
        """Return a copy of plain data, with the paths in its strings replaced."""
        folders = "|".join(map(re.escape, sorted(self.folders, key=len, reverse=True)))
        short = rf"(?<!/){re.escape(self.short_out)}(?=/[^/\s]+/\d{{4}})"
        pattern = re.compile(rf"(?<![\w.-])(?:(?:{folders})(?![\w.-])|{short})")

        def moved(part: Any) -> Any:
            if isinstance(part, str):
                return pattern.sub(lambda found: self.folders.get(found[0], self.mirror), part)
            if isinstance(part, dict):
                return {key: moved(value) for key, value in part.items()}
            return type(part)(map(moved, part)) if type(part) in (list, tuple) else part

        result: T = moved(data)
        return result


class Host:
    """The side of a worker that does not share the controller's folder."""

    def __init__(self, config: pytest.Config) -> None:
        controller, given = options.from_controller(config), options.out_folder(config)
        self._out, self._home = given.resolve(), Path(controller["out"])
        self.mirror: str = controller["mirror"]  # This is relative to the controller's folder of runs.
        # Once it has been moved, or followed from a page in the mirror, this is the controller's folder.
        self.controllers_out = self._out / os.path.relpath(self._home, self._home / self.mirror)
        mirror = str(self._home / self.mirror)
        folders = {
            str(config.rootpath): controller["root"],
            **dict.fromkeys(map(str, (given, self._out)), mirror),
            os.path.dirname(mirror): os.path.dirname(mirror),  # Such a path has been moved already.
            str(self.controllers_out): str(self._home),
        }
        self.moves = Moves(folders, os.path.relpath(self._out, config.invocation_params.dir), mirror)
        self._sent: dict[Path, tuple[int, int]] = {}  # the size and the date of each file
        self._examples: Files | None = None  # Both sides have these entries.
        if (examples := controller.get("examples")) is not None:
            with contextlib.suppress(OSError):  # The search itself warns if its database cannot be written.
                self._take_examples(examples)
            # An entry that could not be stored must not look as if a search had deleted it.
            self._examples = {name: x for name, x in read_examples(self._out).items() if name in examples}

    def pack(self, folders: Iterable[str]) -> dict[str, Any]:
        """Return what `unpack` needs to bring these folders, and the example database, up to date."""
        files: Files = {}
        for folder in map(Path, folders):
            real = folder.resolve()
            place = real.relative_to(self._out if real.is_relative_to(self._out) else real.anchor)
            self.moves.folders[str(folder)] = str(self._home / self.mirror / place)
            files |= {os.fsencode(place / name): content for name, content in self._new_files(folder)}
        packed = {"mirror": self.mirror, "files": files, "moves": tuple(self.moves)}
        if (before := self._examples) is not None:
            self._examples = now = read_examples(self._out)
            packed["added"] = {name: content for name, content in now.items() if before.get(name) != content}
            packed["deleted"] = [name for name in before if name not in now]
            with contextlib.suppress(OSError):
                self._note_examples(now)
        return packed

    def _new_files(self, folder: Path) -> Iterator[tuple[Path, bytes]]:
        room, states = _MOST_BYTES, {}
        for path in _files_in(folder):
            with contextlib.suppress(OSError):
                status = path.stat()
                states[path] = status.st_size, status.st_mtime_ns
        for path in sorted(states, key=states.__getitem__):
            if states[path] != self._sent.get(path) and (room := room - states[path][0]) >= 0:
                with contextlib.suppress(OSError):
                    yield path.relative_to(folder), path.read_bytes()
                    self._sent[path] = states[path]

    def _take_examples(self, examples: Files) -> None:
        """Store the controller's entries, and drop those that it has deleted. The host's own ones stay."""
        known = self._out / _KNOWN_EXAMPLES
        earlier = known.read_bytes().split(b"\0") if known.is_file() else []
        _update_examples(self._out, examples, [name for name in earlier if name not in examples])
        self._note_examples(examples)

    def _note_examples(self, examples: Files) -> None:
        if (path := self._out / _KNOWN_EXAMPLES).parent.is_dir():
            replace_file(path, [b"\0".join(examples)])


def unpack(packed: dict[str, Any], config: pytest.Config) -> None:
    """Store on the controller what a worker has packed."""
    out, moves = options.out_folder(config), Moves(*packed["moves"])
    for_pages = Moves({a: html.escape(b) for a, b in moves.folders.items()}, *map(html.escape, moves[1:]))
    try:
        files = {os.path.join(os.fsencode(packed["mirror"]), name): x for name, x in packed["files"].items()}
        for path in _write(files, out, out):
            if path.suffix == ".yaml":
                _move_scenario(path, moves)
            elif path.suffix == ".html":
                path.write_bytes(os.fsencode(for_pages.applied_to(os.fsdecode(path.read_bytes()))))
        _update_examples(out, packed.get("added", {}), packed.get("deleted", ()))
    except OSError as error:
        print(f"faultlab: a worker's results were not stored, and stay on its host: {error}", file=sys.stderr)


def read_examples(out: Path) -> Files:
    files, folder = {}, _examples_folder(out)
    for path in _files_in(folder):
        with contextlib.suppress(OSError):  # Another worker has just deleted it.
            files[os.fsencode(path.relative_to(folder))] = path.read_bytes()
    return files


def _update_examples(out: Path, added: Files, deleted: Iterable[bytes]) -> None:
    if added:
        _write(added, _examples_folder(out), out)
    for name in deleted:
        if path := _below(_examples_folder(out), name):
            path.unlink(missing_ok=True)


def _examples_folder(out: Path) -> Path:
    from faultlab.search.examples import FOLDER  # This imports Hypothesis, which is slow.

    return out / FOLDER


def _move_scenario(path: Path, moves: Moves) -> None:
    """Replace the paths in a scenario file. It is dumped anew, because a new path may need other quotes."""
    with contextlib.suppress(ScenarioError):
        scenario = load(path, check_files=False)[0]
        later = [entry.given_keys() for entry in scenario.then] or None
        keys: dict[str, Any] = scenario.given_keys() | {"then": later}
        lines = path.read_text("utf-8").splitlines(keepends=True)
        comment = "".join(itertools.takewhile(lambda line: line.startswith("#"), lines))
        path.write_text(comment + dump(scenario.replace(**moves.applied_to(keys))), "utf-8")


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, apart from the jobs' working folders, which may hold whole checkpoints."""
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if child != "work" or HISTORY_FILE not in names]
        yield from (
            path for name in names if (path := Path(parent, name)).is_file() and not path.is_symlink()
        )


def _write(files: Files, folder: Path, out: Path) -> list[Path]:
    """Write files into a folder below `out`, which other users cannot read, and return their paths."""
    paths = {path: content for name, content in files.items() if (path := _below(folder, name))}
    for path, content in paths.items():
        (out_folder(out) / os.path.relpath(path, out).partition(os.sep)[0]).mkdir(0o700, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(paths)


def _below(folder: Path, name: bytes) -> Path | None:
    """Return the path that another host has named, unless it leads out of the folder."""
    path = Path(os.path.normpath(folder / os.fsdecode(name)))
    return path if Path(os.path.normpath(folder)) in path.parents else None
