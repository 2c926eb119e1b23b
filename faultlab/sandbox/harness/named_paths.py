"""Finds the absolute paths that a job is given, and redirects them to its private copy.

A path can be redirected if it is in the job's command, in its environment, or in a wrapper script or a
configuration file that its command names. A path that is written in Python code cannot be.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from faultlab.sandbox.paths import is_within
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import literal

# A path may also follow `${NAME:-` in a shell script, and `file://` or `sqlite:///` in a URL.
_BEFORE_A_PATH = r"(?:(?<![\w./}~-])|(?<=:-)|(?<=://)|(?<=:///))"

_PATH = re.compile(rf"{_BEFORE_A_PATH}/(?!/)[^\s'\":;,(){{}}\[\]$*?<>|&`]+")
_QUOTED_PATH = re.compile(r"""(['"])(/[^'"\n$*?]+)\1""")
_WORD = re.compile(r"[\w./+@-]+")
_LONGEST_FILE_BYTES = 256 << 10  # A longer file is data, and not a script or a configuration.
# These variables say where the shell is, or where programs are found. faultlab sets some of them itself.
_NOT_THE_JOBS = ("PWD", "OLDPWD", "TMPDIR", "TMP", "TEMP", "_", "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


class NamedPaths(NamedTuple):
    paths: dict[str, str]  # each path as it is written, and its real path
    files: dict[str, str]  # the wrapper scripts and configuration files that were searched, and their text

    def holding(self, path: str) -> list[str]:
        """Return each spelling of the named path from which the job has most likely derived `path`."""

        def closeness(real: str) -> int:
            # A job that is given a new folder first makes the folders above it.
            if is_within(path, real) or is_within(real, path):
                return len(real)
            # A file is often written under another name, or with a journal beside it.
            is_beside = os.path.dirname(real) == os.path.dirname(path) and not os.path.isdir(real)
            return len(os.path.dirname(real)) + 1 if is_beside else 0

        scores = {spelling: closeness(real) for spelling, real in self.paths.items()}
        best = max(scores.values(), default=0)
        return [spelling for spelling, score in scores.items() if score and score == best]


class Redirection:
    """Replaces folders at the start of the paths in a text. The longest match wins."""

    def __init__(self, moves: Mapping[str, str]) -> None:
        self._moves = moves
        paths = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
        self._pattern = rf"{_BEFORE_A_PATH}(?:{paths})(?=$|[/\s'\":;,)}}\]])"

    def apply(self, text: str) -> str:
        if not any(path in text for path, place in self._moves.items() if path != place):
            return text
        return self._moves.get(text) or re.sub(self._pattern, lambda found: self._moves[found[0]], text)


def inherited_variables() -> dict[str, str]:
    """Return the variables of this process that may name a folder for the job."""
    return {name: value for name, value in os.environ.items() if name not in _NOT_THE_JOBS}


def find_named_paths(scenario: Scenario, cwd: str, files: Mapping[str, bytes]) -> NamedPaths:
    """Find the paths that a scenario names. `files` are the user's files that each copy holds."""
    words = [literal(word) or word for word in _words(scenario)]
    values = list(inherited_variables().values())
    searched: dict[str, str] = {}
    waiting = list(words)
    while waiting:
        for word in _WORD.findall(waiting.pop()):
            path = os.path.normpath(os.path.join(os.path.realpath(cwd), word))
            content = files.get(path, b"\0")
            is_text = len(content) <= _LONGEST_FILE_BYTES and b"\0" not in content
            if is_text and path not in searched and not path.endswith(".py"):
                searched[path] = os.fsdecode(content)
                waiting.append(searched[path])
    # A whole argument or variable is one path even if it has spaces in it.
    parts = (part for text in (*words, *values) for part in (text, text.partition("=")[2]))
    found = set(filter(os.path.isabs, parts))
    found |= {os.path.dirname(script) for script in scripts_of(scenario) if os.path.isabs(script)}
    for text in (*words, *values, *searched.values()):
        found.update(_PATH.findall(text), (path for _, path in _QUOTED_PATH.findall(text)))
    spellings = {path.rstrip(os.sep) for path in found if "\0" not in path} - {""}
    return NamedPaths({path: os.path.realpath(path) for path in spellings}, searched)


def scripts_of(scenario: Scenario) -> Iterator[str]:
    """Yield the Python and shell scripts that a scenario's launches name."""
    for launch in scenario.launches():
        for word in itertools.chain((launch.run or ())[:1], *launch.command):
            if found := re.fullmatch(r"(.+\.(?:py|sh|sbatch|slurm))(:[\w.]+)?", literal(word) or ""):
                yield found[1]


def _words(scenario: Scenario) -> Iterator[str]:
    for launch in scenario.launches():
        for words in (launch.run or (), *launch.command, *launch.services.values(), launch.env.values()):
            yield from words
        yield launch.cwd or ""
