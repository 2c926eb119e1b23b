"""Quotes the statement at a line of the user's code.

A report must not show a wrong line, so a file is quoted only if it is still what the job has read. Otherwise
a quote has only the file's name and the line's number.
"""

from __future__ import annotations

import functools
import importlib.util
import io
import os
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from faultlab.findings import Place
from faultlab.history.model import History
from faultlab.history.origins import Origins
from faultlab.observe.sites import is_users, package_of
from faultlab.report.text import one_line, short_path
from faultlab.scenario import Scenario
from faultlab.scenario.masking import secrets_of
from faultlab.scenario.secrets import Found, in_arguments, in_text, is_secret_name

_LARGEST_FILE_BYTES = 1 << 20
_MOST_LINES = 8
_LONGEST_LINE = 160
# This matches `token = "x"`, `{"token": "x"}`, `environ["TOKEN"] = "x"` and `"--token", default="x"`.
_NAMED_STRING = re.compile(
    r"""(?<![\w.-])([\w.-]+)(?:["']\]?|: *str)?\s*(?:[=:]|,[^()"']*?default\s*=)\s*[rb]?(["'])(.+?)\2"""
)
_BETWEEN_STATEMENTS = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT)


class Quote(NamedTuple):
    """A place in the code, as a report shows it."""

    location: str  # An example is "src/train.py:31 (transformers, trainer.py:2500)".
    label: str
    line: int
    lines: tuple[tuple[int, str], ...] = ()  # These are the statement's lines, with their numbers.
    path: str | None = None  # This is the user's own file, if it was quoted.


class Sources:
    """The files of one run."""

    def __init__(self, scenario: Scenario, history: History, folder: Path | None) -> None:
        self._scenario, self._history, self._origins = scenario, history, Origins.read(folder)

    def quote(self, place: Place) -> Quote:
        label, site, library = place
        path = self._origins.original(site.file)
        lines = self._statement(path, site.line)
        if package := package_of(path):
            location = f"{site} (in {package})"
        else:
            location = f"{short_path(Path(path))}:{site.line}" if lines else str(site)
        if library:
            location += f" ({package_of(library.file)}, {library})"
        own_path = path if lines and is_users(path) else None
        return Quote(one_line(location, 400), one_line(label), site.line, lines, own_path)

    def _statement(self, path: str, line: int) -> tuple[tuple[int, str], ...]:
        text = _read(path) if self._origins.is_unchanged(path) else ""
        lines = text.split("\n")
        if not (0 < line <= len(lines) and lines[line - 1].strip()):
            return ()
        first, last = next((span for span in _statements(text) if span[0] <= line <= span[1]), (line, line))
        first = max(first, min(line - _MOST_LINES // 2, last - _MOST_LINES + 1))
        chosen = "\n".join(lines[first - 1 : min(last, first + _MOST_LINES - 1)])
        secrets = secrets_of(self._scenario)
        processes = (process for launch in self._history.launches for process in launch.processes)
        secrets.add(found for process in processes for found in in_arguments(process.argv))
        secrets.add(_secrets_in(text, chosen, is_python=path.endswith(".py")))
        shown = (secrets.mask(each.rstrip()) for each in chosen.split("\n"))
        return tuple(enumerate((one_line(each, _LONGEST_LINE) for each in shown), first))


def _read(path: str) -> str:
    """Return a text file with plain newlines, or "" if it is none, or is too large."""
    try:
        is_usable = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE_BYTES
        content = Path(path).read_bytes() if is_usable else b""
    except OSError:
        return ""
    try:
        return "" if b"\0" in content else importlib.util.decode_source(content)
    except (SyntaxError, ValueError, LookupError):
        return content.decode(errors="replace")


@functools.lru_cache(maxsize=8)
def _statements(text: str) -> list[tuple[int, int]]:
    """Return the first and last line of each logical line, as far as the text can be read as Python."""
    spans, first = [], None
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NEWLINE:
                spans.append((first or token.start[0], token.start[0]))
                first = None
            elif first is None and token.type not in _BETWEEN_STATEMENTS:
                first = token.start[0]
    except (tokenize.TokenError, SyntaxError):
        pass
    return spans


def _secrets_in(text: str, statement: str, *, is_python: bool) -> Iterator[Found]:
    """Yield the secrets that a file spells out. In Python, `token=args.token` only names one."""
    yield from (Found(name, value) for name, _, value in _NAMED_STRING.findall(text) if is_secret_name(name))
    strings = [found[1] for found in re.findall(r"""(["'])(.*?)\1""", statement)]
    for piece in strings if is_python else [statement]:
        yield from (found for found in in_text(piece) if not found.value.startswith("{"))
