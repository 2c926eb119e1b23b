"""Annotates the lines of findings under GitHub Actions, by writing workflow commands to standard error.

Every pytest run there loads this module, so it imports the rest of faultlab only once it has a finding.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faultlab.report.diagnostics import Diagnostic

_IN_A_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_A_PROPERTY = _IN_A_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})
_LONGEST_MESSAGE = 4000  # GitHub cuts a longer one.

_collectors: list[list[str]] = []


def annotate(diagnostics: Iterable[Diagnostic]) -> None:
    """Annotate each finding that is neither accepted nor a consequence. Elsewhere, none is even read."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    commands = [command(each) for each in diagnostics if not (each.accepted or each.is_consequence)]
    if _collectors:
        _collectors[-1] += commands
    else:
        write(commands)


def write(commands: Iterable[str]) -> None:
    for line in dict.fromkeys(commands):
        print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Put the commands into a list instead of writing them, for a caller whose output is captured."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def command(diagnostic: Diagnostic) -> str:
    """Return the command that annotates the line to change, or else the first line of the evidence."""
    from faultlab.report.text import printable

    quotes = [quote for _, quote in diagnostic.quotes]
    properties = {}
    if quotes and (file := _in_workspace(quotes[0].path)):
        properties = {"file": file, "line": str(quotes[0].line)}
    properties["title"] = f"{diagnostic.tag}: {diagnostic.heading}"
    lines = [f"{quote.location}: {quote.label}" for quote in quotes] + diagnostic.notes
    if diagnostic.places:
        lines.insert(0, "The run does not show which line to change.")
    message = printable("\n".join(lines) or diagnostic.title)[:_LONGEST_MESSAGE]
    listed = ",".join(f"{name}={value.translate(_IN_A_PROPERTY)}" for name, value in properties.items())
    kind = "error" if diagnostic.severity == "failure" else "warning"
    return f"::{kind} {listed}::{message.translate(_IN_A_MESSAGE)}"


def is_error(line: str) -> bool:
    """Return whether a command annotates an error, and not a warning."""
    return line.startswith("::error ")


def _in_workspace(path: str | None) -> str | None:
    """Return a file's path from the root of the checkout, or None if it lies elsewhere."""
    if not path:
        return None
    file, workspace = Path(path).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
    return str(file.relative_to(workspace)) if file.is_relative_to(workspace) else None
