"""Carries run folders and examples between xdist's controller and a host that has a folder of its own."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from faultlab.history.folders import new_run_folder
from faultlab.history.reader import HISTORY_FILE
from faultlab.plugin import options
from faultlab.scenario import ScenarioError, dump, load
from faultlab.search.examples import FOLDER as EXAMPLES

Files = dict[bytes, bytes]  # by relative path

_MOST_BYTES = 64 << 20  # One folder travels in one message, so its largest files may have to stay behind.


def pack(folders: Iterable[str], config: pytest.Config) -> dict[str, Any]:
    hunting = config.getoption("fault_hunt")
    return {
        "root": str(config.rootpath),
        "folders": {folder: _read(Path(folder)) for folder in folders},
        "examples": pack_examples(options.out_folder(config)) if hunting else {},
    }


def unpack(packed: dict[str, Any], config: pytest.Config) -> dict[str, str]:
    """Store the folders, and return a map from the worker's paths to the controller's.

    A folder that cannot be stored keeps its path.
    """
    out, moves = options.out_folder(config), {packed["root"]: str(config.rootpath)}
    for folder, files in packed["folders"].items():
        moves[folder] = folder
        with contextlib.suppress(OSError):
            home = new_run_folder(out, Path(folder).parent.name)
            _write(files, home)
            moves[folder] = str(home)
            for path in home.rglob("*.yaml"):
                _move_scenario(path, moves)
    unpack_examples(packed["examples"], out)
    return moves


def pack_examples(out: Path) -> Files:
    return _read(out / EXAMPLES)


def unpack_examples(files: Files, out: Path) -> None:
    with contextlib.suppress(OSError):  # The hunt itself warns if its database cannot be written.
        _write(files, out / EXAMPLES)


def moved(data: Any, moves: dict[str, str]) -> Any:
    """Return a copy of plain data in whose strings the paths of `moves` are replaced."""
    if isinstance(data, str):
        paths = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.-])(?:{paths})(?![\w.-])", lambda found: moves[found[0]], data)
    if isinstance(data, dict):
        return {key: moved(value, moves) for key, value in data.items()}
    return type(data)(moved(item, moves) for item in data) if isinstance(data, list | tuple) else data


def _move_scenario(path: Path, moves: dict[str, str]) -> None:
    """Replace the paths in a scenario file. It is dumped anew, because a new path may need other quotes."""
    with contextlib.suppress(ScenarioError):
        scenario = load(path, check_files=False)[0]
        keys = moved(
            scenario.given_keys() | {"then": [entry.given_keys() for entry in scenario.then] or None}, moves
        )
        lines = path.read_text("utf-8").splitlines(keepends=True)
        comment = "".join(itertools.takewhile(lambda line: line.startswith("#"), lines))
        path.write_text(comment + dump(scenario.replace(**keys)), "utf-8")


def _read(folder: Path) -> Files:
    """Return a folder's files, apart from the jobs' working folders, which may hold whole checkpoints."""
    paths = []
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if child != "work" or HISTORY_FILE not in names]
        paths += [path for name in names if (path := Path(parent, name)).is_file() and not path.is_symlink()]
    files, room = {}, _MOST_BYTES
    for size, path in sorted((path.stat().st_size, path) for path in paths):
        room -= size
        if room >= 0:
            with contextlib.suppress(OSError):
                files[os.fsencode(path.relative_to(folder))] = path.read_bytes()
    return files


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = Path(os.path.normpath(folder / os.fsdecode(name)))
        if path.is_relative_to(os.path.normpath(folder)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
