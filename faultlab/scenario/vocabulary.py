"""The words that a scenario chooses from, and how people may spell them."""

import re
import signal
import unicodedata
from collections.abc import Iterable
from typing import Literal

from faultlab.protocol import points
from faultlab.scenario.problems import shown, unknown

VERSION = 1

When = Literal["before", "during", "blocked", "after"]
Backend = Literal["gloo", "nccl"]
Store = Literal["tcp", "external", "file"]
StartMethod = Literal["warm", "cold"]
Clock = Literal["real", "virtual"]
Gpus = Literal["simulated"]
Cleanup = Literal["forced", "always"]
Caller = Literal["ranks", "launchers"]

TARGETS = ("self", "tree", "children", "launcher", "store")
ROLES = ("all", "victims", "survivors")

POINTS = tuple(name for name, point in points.POINTS.items() if not point.argument)
_PREFIXES = {name[:-1]: point.argument for name, point in points.POINTS.items() if point.argument}
_TORCH_NAMES = {alias: name for name, point in points.POINTS.items() for alias in point.torch_names}


def _squeezed(word: str) -> str:
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", word)).lower()


def respell(value: object, choices: Iterable[str]) -> str | None:
    """The choice that `value` is, apart from case and separators: `AllReduce` is `all_reduce`."""
    if not isinstance(value, str):
        return None
    if value in choices:
        return value
    word = _squeezed(value)
    return next((choice for choice in choices if _squeezed(choice) == word), None)


def choose(noun: str, value: object, choices: tuple[str, ...]) -> str:
    choice = respell(value, choices)
    if choice is None:
        raise ValueError(unknown(noun, value, choices))
    return choice


def point_name(value: object) -> str:
    """The canonical spelling of a point."""
    if point := respell(value, POINTS):
        return point
    if not isinstance(value, str):
        raise ValueError(f"{shown(value)} is not a point; write one name, as in all_reduce or 'point:NAME'")
    if value in _TORCH_NAMES:
        raise ValueError(f"unknown point {value!r}; did you mean {_TORCH_NAMES[value]!r}?")
    head, colon, tail = (part.strip() for part in value.partition(":"))
    if not colon:
        raise ValueError(unknown("point", value, [*POINTS, *map(":".join, _PREFIXES.items())]))
    prefix = choose("kind of point", head, tuple(_PREFIXES))
    is_name = "." in _PREFIXES[prefix]
    if not tail or (is_name and not ("." in tail and is_dotted_name(tail))):
        example = f" (the script's own: {prefix}:__main__.name)" if is_name else ""
        raise ValueError(f"{shown(value)} is incomplete; write {prefix}:{_PREFIXES[prefix]}{example}")
    return f"{prefix}:{tail}"


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def signal_name(value: object) -> str:
    """`sigterm`, `TERM`, 15 and `signal.SIGTERM` are all `SIGTERM`."""
    word = value.name if isinstance(value, signal.Signals) else str(value).strip().upper()
    for name, member in signal.Signals.__members__.items():
        if word in (name, name.removeprefix("SIG"), str(member.value)):
            return member.name
    raise ValueError(unknown("signal", value, signal.Signals.__members__))
