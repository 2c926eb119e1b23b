"""A scenario as short YAML.

Every run stores one. ruamel's emitter takes several milliseconds for that, and is not needed for the few
shapes here: a property test checks that the reader gets back what was written.
"""

from __future__ import annotations

import math
import re
import shlex
from typing import TYPE_CHECKING, Any

from faultlab.protocol.actions import KEYS
from faultlab.scenario import limits
from faultlab.scenario.base import Model
from faultlab.scenario.placeholders import RUN_TIME_KEYS, escape, key_of
from faultlab.scenario.problems import KeyPath
from faultlab.scenario.units import format_duration

if TYPE_CHECKING:
    from faultlab.scenario.model import Scenario

_DURATIONS = {
    *("comm_timeout", "time_limit", "later", "within", "unblocked_within", "abort_within", "leak_grace"),
    *(key.name for key in KEYS.values() if key.type in ("duration", "period")),
}
_ONE_OR_LIST = {"command", "rank", "peers", "exit", "raises"}
_BLOCKS = {"expect", "ranks", "values", "services", "env"}
_PLAIN = re.compile(r"(?!(?i:true|false|null|yes|no|on|off)$)([A-Za-z_/]|\d[\d.]*m?s$)([\w./ =-]*[\w./])?")
_UNQUOTED_WORD = re.compile(r"[\w@%+=:,./${}-]+")


def dump(scenario: Scenario) -> str:
    """YAML that loads as an equal scenario from any folder."""
    data = {"version": scenario.version, "name": escape(scenario.name)} | to_data(scenario)
    if names := [name for name in scenario._origin.unused_names if name.contradicts]:
        data["matrix"] = {name.name: [name.value] for name in names}  # so that a replay is invalid too
    return "".join(f"{line}\n" for line in _block(data))


def to_data(value: Any, path: KeyPath = ()) -> Any:
    """A model, or the part of a scenario at `path`, as the data that a person would write for it."""
    key = key_of(path)
    if isinstance(value, Model):
        return {name: _field(name, item, (*path, name)) for name, item in value._given().items()}
    if isinstance(value, dict):
        return {_key(name): to_data(item, (*path, name)) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [to_data(item, (*path, index)) for index, item in enumerate(value)]
        is_words = key in ("run", "args", "command", "services") and value and isinstance(value[0], str)
        return _line(items) if is_words else items
    if isinstance(value, str):
        return value if key in RUN_TIME_KEYS else escape(value)
    return value


def _key(name: object) -> object:
    return escape(name) if isinstance(name, str) else name


def _field(name: str, value: object, path: KeyPath) -> object:
    if name in _DURATIONS and isinstance(value, float):
        return format_duration(value)
    data = to_data(value, path)
    if name == "resumes":
        return data or value is not None
    if name == "sandbox":
        return data or value is not False
    is_one = name in _ONE_OR_LIST and isinstance(data, list) and len(data) == 1
    return data[0] if is_one and not isinstance(data[0], list) else data


def _line(words: list[str]) -> str | list[str]:
    line = " ".join(word if _UNQUOTED_WORD.fullmatch(word) else shlex.quote(word) for word in words)
    return words if "\\\n" in line or len(line) > limits.COMMAND_CHARACTERS else line


def _block(data: dict[Any, Any]) -> list[str]:
    lines = []
    for key, value in data.items():
        head = f"{flow(key)}:"
        if key in _BLOCKS and isinstance(value, dict) and value:
            lines += [head, *(f"  {line}" for line in _block(value))]
        elif key in ("faults", "command", "then") and isinstance(value, list) and value:
            lines.append(head)
            for item in value:
                first, *rest = (
                    _block(item) if key == "then" and isinstance(item, dict) and item else [flow(item)]
                )
                lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        else:
            lines.append(f"{head} {flow(value)}")
    return lines


def flow(value: object) -> str:
    """Plain data as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", ".inf").replace("nan", ".nan")
    return "null" if value is None else repr(value).lower()


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in escaped) + '"'
