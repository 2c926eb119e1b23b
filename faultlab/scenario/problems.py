"""What is wrong with a scenario, and where."""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from faultlab.scenario import limits
from faultlab.scenario.secrets import Secrets, in_text

KeyPath = tuple[int | str, ...]

_short = reprlib.Repr()
_short.maxstring = 80
_short.maxlevel = 2


class Flaw(NamedTuple):
    """A problem that is known by its key and has no line yet."""

    path: KeyPath
    message: str
    in_key: bool = False


@dataclass(frozen=True)
class Problem:
    """One thing to fix. Lines and columns count from 1; a scenario given in Python has none."""

    message: str
    file: Path | None = None
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        return f"{place}: {self.message}" if place else self.message


class ScenarioError(ValueError):
    """Bad input. The text lists every problem, one a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[: limits.PROBLEMS_SHOWN]]
        if len(self.problems) > len(lines):
            lines.append(f"... and {len(self.problems) - len(lines)} more")
        return "\n".join(lines)


def explain(flaw: Flaw) -> str:
    """The message, led by its key: `faults[0].rank: ...`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{str(step)[:40]}" for step in flaw.path)
    key = "".join(steps).removeprefix(".")
    text = f"{key}: {flaw.message}" if key else flaw.message
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """A value, short enough for a message, and without the secrets that it may hold as a command."""
    if isinstance(value, str):
        return _short.repr(Secrets(in_text(str(value))).mask(str(value)))
    return _short.repr(value)


def nearest(word: object, choices: Iterable[str]) -> str | None:
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word)[:80].lower(), lowered, n=1)
    return lowered[matches[0]] if matches else None


def unknown(noun: str, word: object, choices: Iterable[str]) -> str:
    """`unknown action 'kil'; did you mean 'kill'?`, or the choices when none is close."""
    choices = list(choices)
    if guess := nearest(word, choices):
        return f"unknown {noun} {shown(word)}; did you mean {guess!r}?"
    remedy = f"use one of {', '.join(choices[:40])}" if choices else "none is defined"
    return f"unknown {noun} {shown(word)}; {remedy}"
