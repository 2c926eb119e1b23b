"""Rewrites a scenario's paths, so that its file works in another checkout and another virtual environment.

A scenario in memory has absolute paths. In a file, those in the project become relative, or begin with
`${here}`, and a program of the current virtual environment loses its folder.

A reproducer is written among the runs, and is then often moved to the project's tests. So its paths do not
start at its own folder. It has a `root_marker`, which is one of the program's files, and they start at the
nearest folder that holds this file.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from faultlab.scenario.base import rewritten
from faultlab.scenario.launch import SCRIPT_SUFFIXES, file_in
from faultlab.scenario.model import Scenario
from faultlab.scenario.placeholders import RUN_TIME_KEYS, escape, literal

_USUAL_MARKERS = ("faultlab.yaml", "pyproject.toml", "*.py", "*/*.py")


def movable(scenario: Scenario, folder: Path) -> Scenario:
    """Return the scenario as a file in `folder` should hold it, if that file may be moved in the project."""
    folder, root = folder.resolve(), _root_of(scenario)
    from_root = relative(scenario, root)
    is_findable = folder.is_relative_to(root) or Path.cwd().is_relative_to(root)
    if from_root != scenario and is_findable and (marker := next(_markers(scenario, root), None)):
        return from_root.model_copy(update={"root_marker": marker})
    return relative(scenario, folder)


def relative(scenario: Scenario, here: Path) -> Scenario:
    """Return the scenario with the project's paths given from the folder `here`. It can only be dumped."""
    folders = [folder for folder in _up_to_repository(_root_of(scenario)) if folder != folder.parent]

    def from_here(path: str) -> str:
        is_ours = os.path.isabs(path) and any(map(Path(path).is_relative_to, folders))
        return os.path.relpath(path, here) if is_ours else path

    def in_text(text: str) -> str:
        for programs in _spellings_of_programs_folder(scenario):
            text = re.sub(_whole_path(programs + os.sep, r"(?=[\w.-]+(\s|$))"), "", text)
        for folder in folders:
            start = escape(os.path.relpath(folder, here))
            written = "${here}" if start == os.curdir else f"${{here}}/{start}"
            text = re.sub(_whole_path(str(folder)), written.replace("\\", r"\\"), text)
        return text

    def as_path(text: str) -> str:
        """A key that holds only a path needs no `${here}`."""
        path = literal(text)
        if path is None or (short := from_here(path)) == path:
            return in_text(text)
        return escape(os.path.join(os.curdir, short) if short.startswith(("-", "~")) else short)

    def inside(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: inside(item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(inside, value))
        return in_text(value) if isinstance(value, str) else value

    def change(key: str, value: Any) -> Any:
        if key == "cwd" and value:
            return as_path(value)
        if key == "write":
            return tuple(
                os.path.join(os.curdir, p) if p.startswith("~") else p for p in map(from_here, value)
            )
        if key == "run" and value and (file := file_in(value)):
            return as_path(file) + value[0].removeprefix(file), *inside(value[1:])
        return inside(value) if key in (*RUN_TIME_KEYS, "resume") and key != "match" else None

    return rewritten(scenario, change)


def _spellings_of_programs_folder(scenario: Scenario) -> list[str]:
    """Return the ways to write the folder of this Python, which every run has first on its PATH."""
    folder, cwd = os.path.dirname(sys.executable), literal(scenario.cwd or "")
    if not cwd or (short := os.path.relpath(folder, cwd)) == os.curdir:
        return [folder]
    return [folder, short, os.path.join(os.curdir, short)]


def _whole_path(path: str, end: str = r"""(?=[/\s:;,'"]|$)""") -> str:
    """Return a pattern for a path that is neither the end of a longer one nor the start of another name."""
    return rf"(?<![\w./}}~-]){re.escape(escape(path))}{end}"


def _root_of(scenario: Scenario) -> Path:
    """Return the project's folder: the current one if the job lies in it, and otherwise the job's own."""
    script = literal(file_in(scenario.run) or "") if scenario.run else None
    source = scenario.here if scenario.source else None
    home = literal(scenario.cwd or "") or source or (script and os.path.dirname(script))
    current = Path.cwd()
    if not home:
        return current
    is_project = Path(home).is_relative_to(current) and current not in (current.parent, Path.home())
    return current if is_project else Path(home)


def _up_to_repository(root: Path) -> list[Path]:
    """Return the folder, and then those above it that belong to the same git checkout."""
    folders = [root, *root.parents]
    top = next((folder for folder in folders if os.path.lexists(folder / ".git")), root)
    return [root] if top == Path.home() else folders[: folders.index(top) + 1]


def _markers(scenario: Scenario, root: Path) -> Iterator[str]:
    """Yield the files by which the project's folder can be found, with the program's own source first."""
    cwd = literal(scenario.cwd or "") or root
    words = [literal(word) or "" for command in scenario.program_words() for word in command]
    words += [part for word in words for part in re.split(r"[\s=:;]+", word)]
    names = [word for word in words if word.endswith(SCRIPT_SUFFIXES)]
    modules = (word.replace(".", os.sep) for word in words if word.replace(".", "").isidentifier())
    names += [module + end for module in modules for end in (".py", "/__main__.py")]
    usual = (path for pattern in _USUAL_MARKERS for path in sorted(root.glob(pattern)))
    for path in chain((Path(cwd, name) for name in names), usual):
        path = Path(os.path.normpath(path))
        if path.is_relative_to(root) and os.path.isfile(path) and not path.is_relative_to(sys.prefix):
            yield str(path.relative_to(root))
