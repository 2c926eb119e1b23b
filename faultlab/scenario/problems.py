"""How a mistake in a scenario is described.

Validation knows only the key that is wrong, and reports a `Flaw`. The loader looks up the line of that key,
which makes it a `Problem`, and raises all problems together as one `ScenarioError`. A message says what is
wrong and then, after a semicolon, what to do about it.
"""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from faultlab.scenario import limits
from faultlab.scenario.secrets import Secrets, in_text

# The keys and list indices that lead to a value, such as ("faults", 0, "rank").
KeyPath = tuple[int | str, ...]

_short = reprlib.Repr()
_short.maxstring = 80
_short.maxlevel = 2


class Flaw(NamedTuple):
    """A mistake whose key is known, but whose line has not been looked up yet."""

    path: KeyPath
    message: str
    in_key: bool = False  # Point at the key itself, not at its value.


@dataclass(frozen=True)
class Problem:
    """One thing to fix. Lines and columns count from 1, and are None for a scenario given in Python."""

    message: str
    file: Path | None = None
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        return f"{place}: {self.message}" if place else self.message


class ScenarioError(ValueError):
    """Raised for bad input. Its text lists every problem on a line of its own."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[: limits.PROBLEMS_SHOWN]]
        if len(self.problems) > len(lines):
            lines.append(f"... and {len(self.problems) - len(lines)} more")
        return "\n".join(lines)


def explain(flaw: Flaw) -> str:
    """Return the flaw as one printable line that starts with its key, as in `faults[0].rank: ...`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{str(step)[:40]}" for step in flaw.path)
    key = "".join(steps).removeprefix(".")
    text = f"{key}: {flaw.message}" if key else flaw.message
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """Return a short repr of `value` for a message. Text may be a command, so its secrets are masked."""
    if isinstance(value, str):
        return _short.repr(Secrets(in_text(str(value))).mask(str(value)))
    return _short.repr(value)


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """Return the choice of which `word` is most likely a misspelling, or None if no choice is close."""
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word)[:80].lower(), lowered, n=1)
    return lowered[matches[0]] if matches else None


def did_you_mean(word: object, choices: Iterable[str], *, otherwise: str) -> str:
    """Return a hint that suggests the nearest choice, or `otherwise` if no choice is close."""
    guess = nearest(word, choices)
    return f"did you mean {guess!r}?" if guess else otherwise


def unknown(noun: str, word: object, choices: Iterable[str]) -> str:
    """Return a message such as `unknown action 'kil'; did you mean 'kill'?`, or else list the choices."""
    choices = list(choices)
    listing = f"use one of {', '.join(choices[:40])}" if choices else "none is defined"
    return f"unknown {noun} {shown(word)}; {did_you_mean(word, choices, otherwise=listing)}"
