"""Scenario files from paths, folders and globs."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from faultlab.scenario.problems import Problem, ScenarioError, nearest

_SUFFIXES = (".yaml", ".yml")


def find(paths_or_globs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The scenario files that paths, folders and globs name, in order and once each. Raises ScenarioError."""
    files: dict[str, Path] = {}
    problems = []
    for pattern in (os.fspath(path) for path in paths_or_globs):
        found = _matches(pattern)
        if not found:
            problems.append(Problem(_nothing_at(pattern), Path(pattern)))
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    if problems:
        raise ScenarioError(problems)
    return list(files.values())


def _matches(pattern: str) -> list[Path]:
    if os.path.exists(pattern):
        return list(_below(pattern)) if os.path.isdir(pattern) else [Path(pattern)]
    # pytest leaves `--fault-scenario=~/x` and ini values unexpanded.
    names = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
    return [file for name in names for file in (_below(name) if os.path.isdir(name) else _if_yaml(name))]


def _below(top: str) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith("."):
                yield from _if_yaml(os.path.join(folder, name))


def _if_yaml(name: str) -> list[Path]:
    return [Path(name)] if name.lower().endswith(_SUFFIXES) else []


def _nothing_at(pattern: str) -> str:
    if os.path.isdir(pattern):
        return "this folder holds no .yaml or .yml file; check the path"
    folder, name = os.path.split(pattern)
    beside = map(os.path.basename, glob.glob(os.path.join(glob.escape(folder), "*")))
    guess = nearest(name, beside)
    return "no scenario file matches; " + (f"did you mean {guess!r}?" if guess else "check the path")
