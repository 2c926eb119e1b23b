"""Turns what a parser knows about an option into plain data, and leaves out what may be secret."""

from __future__ import annotations

import enum
import functools
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Iterator, Sequence

from faultlab.protocol.options import MASKED, Kind, Option, Parser
from faultlab.protocol.secret_names import is_secret_name

_LONGEST_HELP = 300
_MOST_CHOICES = 50
_SHORTEST_SECRET = 4
# Any other text may be a URL with a password, a header or a piece of JSON.
_NAME_OR_PATH = re.compile(r"[\w./~+=,${}-]{0,500}(:[\w./${}]*)*")
_KINDS: tuple[tuple[type, Kind], ...] = (
    (bool, "bool"),
    (enum.Enum, "text"),
    (int, "int"),
    (float, "float"),
    (str, "text"),
    (os.PathLike, "text"),
)


def described(
    parser: Parser,
    names: Sequence[str],
    value: object,
    *,
    kind: Kind | None = None,
    declared: object = None,
    choices: Iterable[object] | None = None,
    help: object = None,
    negation: str | None = None,
    before: str | None = None,
) -> Option:
    """Describe an option. Unless `kind` is given, it follows from the `declared` type or from the value."""
    name = next((name for name in names if name.startswith("--")), names[0])
    members = list(_members(declared))
    kinds = [found for member in members if isinstance(member, type) and (found := _kind_of(member))]
    named = [member for member in members if isinstance(member, str)]
    kind = kind or _most_general(kinds) or _kind_of(type(value)) or ("text" if value is None else "other")
    option = Option(name=name, parser=parser, kind=kind, value=_plain(value))
    if aliases := [alias for alias in names if alias != name]:
        option["aliases"] = aliases
    if negation:
        option["negation"] = negation
    if before and not _may_be_secret(before):
        option["before"] = before
    is_secret = any(map(is_secret_name, names)) and not isinstance(value, bool)
    if is_secret or _may_be_secret(option["value"]):
        option["value"] = None if value is None else MASKED
        return option
    if kinds and (keywords := named + ["True"] * ("bool" in kinds and kind != "bool")):
        option["keywords"] = keywords
    elif listed := named or [str(_plain(choice)) for choice in choices or ()]:
        option["choices"] = listed[:_MOST_CHOICES]
    if isinstance(help, str) and help and not _holds_a_secret_variable(help):
        option["help"] = " ".join(help.split())[:_LONGEST_HELP]
    return option


def _members(declared: object) -> Iterator[object]:
    """Yield the types in a union, and the words that a `Literal` or an enum names."""
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _members(argument)
    elif origin is typing.Annotated:
        yield from _members(arguments[0])
    elif origin is typing.Literal:
        yield from (str(argument) for argument in arguments if argument is not None)
    elif isinstance(declared, enum.EnumMeta):
        yield from declared.__members__
    elif isinstance(declared, type) and not origin:
        yield declared


def _kind_of(cls: type) -> Kind | None:
    return next((kind for base, kind in _KINDS if issubclass(cls, base)), None)


def _most_general(kinds: list[Kind]) -> Kind | None:
    order: tuple[Kind, ...] = ("int", "float", "text", "bool")  # A count that may also be "auto" is a count.
    return next((kind for kind in order if kind in kinds), None)


def _plain(value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str) else None


def _may_be_secret(value: object) -> bool:
    if not isinstance(value, str):
        return False
    if not _NAME_OR_PATH.fullmatch(value) or _holds_a_secret_variable(value):
        return True
    return any(map(is_secret_name, re.findall(r"([\w.-]+)[=:]", value)))


def _holds_a_secret_variable(text: str) -> bool:
    return any(secret in text for secret in _secret_variables())


@functools.cache
def _secret_variables() -> list[str]:
    values = (value for name, value in os.environ.items() if is_secret_name(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]
