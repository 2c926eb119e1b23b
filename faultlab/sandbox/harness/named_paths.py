"""The absolute paths in a job's command, in its environment, and in the files that its command names.

Only such a path can be redirected to a private copy. One that is written in Python code cannot.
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
BEFORE_A_PATH = r"(?:(?<![\w./}~-])|(?<=:-)|(?<=://)|(?<=:///))"

_PATH = re.compile(rf"{BEFORE_A_PATH}/(?!/)[^\s'\":;,(){{}}\[\]$*?<>|&`]+")
_QUOTED_PATH = re.compile(r"""(['"])(/[^'"\n$*?]+)\1""")
_WORD = re.compile(r"[\w./+@-]+")
_LONGEST_FILE_BYTES = 256 << 10
# These variables say where the shell is, or where programs are found. faultlab sets some of them itself.
_NOT_THE_JOBS = ("PWD", "OLDPWD", "TMPDIR", "TMP", "TEMP", "_", "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


class Named(NamedTuple):
    paths: dict[str, str]  # each path as it is written, and its real path
    files: dict[str, str]  # the wrapper scripts and configuration files that were searched, and their text

    def holding(self, path: str) -> list[str]:
        """Return each spelling of the named path from which the job has most likely derived `path`."""

        def closeness(real: str) -> int:
            if is_within(path, real) or is_within(
                real, path
            ):  # The job makes the folders above its own first.
                return len(real)
            # A file is often written under another name, or with a journal beside it.
            is_beside = os.path.dirname(real) == os.path.dirname(path) and not os.path.isdir(real)
            return len(os.path.dirname(real)) + 1 if is_beside else 0

        ranks = {spelling: closeness(real) for spelling, real in self.paths.items()}
        best = max(ranks.values(), default=0)
        return [spelling for spelling, rank in ranks.items() if rank and rank == best]


def inherited_variables() -> dict[str, str]:
    """Return those of faultlab's own variables that may name a folder for the job."""
    return {name: value for name, value in os.environ.items() if name not in _NOT_THE_JOBS}


def find(scenario: Scenario, cwd: str, files: Mapping[str, bytes]) -> Named:
    """Find the paths that a scenario names. `files` are the user's files that each copy holds."""
    words = [literal(word) or word for word in _words(scenario)]
    values = list(inherited_variables().values())
    searched: dict[str, str] = {}
    waiting = list(words)
    while waiting:
        for word in _WORD.findall(waiting.pop()):
            path = os.path.normpath(os.path.join(os.path.realpath(cwd), word))
            content = files.get(path, b"\0")
            if not (
                path in searched
                or path.endswith(".py")
                or len(content) > _LONGEST_FILE_BYTES
                or b"\0" in content
            ):
                searched[path] = os.fsdecode(content)
                waiting.append(searched[path])
    # A whole argument or variable is one path even if it has spaces in it.
    found = {
        part for text in (*words, *values) for part in (text, text.partition("=")[2]) if os.path.isabs(part)
    }
    found |= {os.path.dirname(script) for script in scripts_of(scenario) if os.path.isabs(script)}
    for text in (*words, *values, *searched.values()):
        found.update(_PATH.findall(text), (path for _, path in _QUOTED_PATH.findall(text)))
    spellings = {path.rstrip(os.sep) for path in found if "\0" not in path} - {""}
    return Named({path: os.path.realpath(path) for path in spellings}, searched)


def scripts_of(scenario: Scenario) -> Iterator[str]:
    for launch in scenario.launches():
        for word in itertools.chain((launch.run or ())[:1], *launch.command):
            if found := re.fullmatch(r"(.+\.(?:py|sh))(:[\w.]+)?", literal(word) or ""):
                yield found[1]


def _words(scenario: Scenario) -> Iterator[str]:
    for launch in scenario.launches():
        for words in (launch.run or (), *launch.command, *launch.services.values(), launch.env.values()):
            yield from words
        yield launch.cwd or ""
