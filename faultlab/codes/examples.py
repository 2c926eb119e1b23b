"""Expands an example of the manual from a few lines of diff to whole files.

The manual shows a few sound programs once. An example has its command after `$`, and then hunks that each
begin with `@@ FILE`. As in any diff, `-` marks a line of the wrong file and `+` one of the fixed file.

A hunk has no line numbers. The first and last lines of its fixed side are looked up in the sound program,
and the hunk replaces all from the one to the other. A hunk whose first line is not there goes at the top of
the file, which suits an import, or a file that the example gives whole.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

MARK = "  # <- reported here"  # This follows the line that the finding names.


@dataclass(frozen=True)
class Example:
    """A mistake, and its fix. `wrong` and `fixed` map the name of each file to its text."""

    command: str
    wrong: dict[str, str]
    fixed: dict[str, str]

    def patch(self) -> str:
        """Return the fix as a unified diff."""
        return "".join(
            line
            for name, text in self.wrong.items()
            for line in difflib.unified_diff(
                text.splitlines(keepends=True), self.fixed[name].splitlines(keepends=True), name, name
            )
        )


def expand(diff: str, programs: Mapping[str, str]) -> Example:
    """Apply an example's hunks to the sound programs that it names."""
    command, *parts = re.split(r"^@@ (\S+)\n", diff, flags=re.M)
    hunks = [(name, text.splitlines()) for name, text in zip(parts[::2], parts[1::2], strict=True)]
    used = re.findall(r"\w+\.py\b", diff)
    wrong, fixed = {}, {}
    for name in dict.fromkeys([*(name for name in programs if name in used), *parts[::2]]):
        sound = programs.get(name, "").splitlines(keepends=True)
        own = [hunk for file, hunk in hunks if file == name]
        wrong[name] = "".join(_patched(sound, own, without="+"))
        fixed[name] = "".join(_patched(sound, own, without="-")).replace(MARK, "")
    return Example(command.removeprefix("$ ").strip(), wrong, fixed)


def _side(hunk: list[str], without: str) -> list[str]:
    return [f"{line[1:]}\n" for line in hunk if not line.startswith(without)]


def _patched(sound: list[str], hunks: list[list[str]], without: str) -> Iterator[str]:
    """Yield the lines of one side of a file. Its hunks must be in the order of the file."""
    done = 0
    for hunk in hunks:
        lines = [line.replace(MARK, "") for line in _side(hunk, without="-")]
        if done or (lines and lines[0] in sound):
            start = sound.index(lines[0], done)
            yield from sound[done:start]
            done = sound.index(lines[-1], start) + 1
        yield from _side(hunk, without)
    yield from sound[done:]
