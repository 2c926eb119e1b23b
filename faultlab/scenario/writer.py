"""Writes a model as the short YAML that a person would write for it.

`to_data` undoes what validation did: it keeps only the keys that were set, gives durations their units, joins
a command's words into a line, and escapes text that looks like a placeholder. ruamel's emitter then writes
the data. A property test checks that the reader gets back what was written.
"""

import io
import math
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.tag import Tag

from faultlab.protocol.actions import KEYS
from faultlab.scenario import limits
from faultlab.scenario.base import Model
from faultlab.scenario.placeholders import RUN_TIME_KEYS, escape, key_of
from faultlab.scenario.problems import KeyPath
from faultlab.scenario.vocabulary import format_duration

_DURATION_KEYS = {
    *("comm_timeout", "time_limit", "later", "within", "unblocked_within", "abort_within", "leak_grace"),
    "for",
    *(key.name for key in KEYS.values() if key.type in ("duration", "period")),
}
# For these keys, a list of one item is written without its brackets.
_ONE_OR_LIST_KEYS = {"command", "rank", "peers", "exit", "raises"}
# The entries of these keys each get a line. Everything else is written inline, within {...} or [...].
_BLOCK_KEYS = {"expect", "ranks", "values", "services", "env", "faults", "command", "then", "audit", "accept"}

# Text that no version of YAML takes for a number, a boolean or null, and that therefore needs no quotes.
_PLAIN_TEXT = re.compile(
    r"(?!(?i:true|false|null|yes|no|on|off)$)([A-Za-z_/]|\d[\d.]*m?s$)([\w./ =-]*[\w./])?"
)
# Unlike `shlex.quote`, this leaves placeholders without quotes.
_PLAIN_WORD = re.compile(r"[\w@%+=:,./${}-]+")


def to_data(value: Any, path: KeyPath = ()) -> Any:
    """Return a model, or the part of a scenario at `path`, as the plain data that a file would hold."""
    key = key_of(path)
    if isinstance(value, Model):
        return {name: _field_to_data(name, item, (*path, name)) for name, item in value.given_keys().items()}
    if isinstance(value, dict):
        return {
            escape(name) if isinstance(name, str) else name: to_data(item, (*path, name))
            for name, item in value.items()
        }
    if isinstance(value, tuple | list):
        items = [to_data(item, (*path, index)) for index, item in enumerate(value)]
        is_command = key in ("run", "args", "command", "services") and value and isinstance(value[0], str)
        return _command_line(items) if is_command else items
    if isinstance(value, str):
        return value if key in RUN_TIME_KEYS else escape(value)
    return value


def _field_to_data(name: str, value: object, path: KeyPath) -> object:
    if name in _DURATION_KEYS and isinstance(value, float):
        return format_duration(value)
    data = to_data(value, path)
    if name in ("resumes", "sandbox") and not data:
        return isinstance(value, Model)  # `true` stands for a model with no keys set.
    is_single = name in _ONE_OR_LIST_KEYS and isinstance(data, list) and len(data) == 1
    return data[0] if is_single and not isinstance(data[0], list) else data


def _command_line(words: list[str]) -> str | list[str]:
    """Join the words into a line, unless the line could not be split into the same words again."""
    line = " ".join(word if _PLAIN_WORD.fullmatch(word) else shlex.quote(word) for word in words)
    return words if "\\\n" in line or len(line) > limits.COMMAND_CHARACTERS else line


def document(data: dict[str, Any]) -> str:
    """Return a scenario's data as the text of a file."""
    return _emit(_events(data, is_block=True))


def one_line(data: dict[str, Any]) -> str:
    """Return the data as `{key: value, ...}`."""
    return _emit(_events(data)).rstrip("\n")


def _events(value: object, key: object = None, *, is_block: bool = False) -> Iterator[events.Event]:
    """Yield the emitter's events for the value of `key`. With `is_block`, each entry gets its own line."""
    if isinstance(value, dict):
        yield events.MappingStartEvent(None, None, True, flow_style=not is_block)
        for name, item in value.items():
            yield _scalar_event(name)
            yield from _events(item, name, is_block=is_block and name in _BLOCK_KEYS)
        yield events.MappingEndEvent()
    elif isinstance(value, list):
        yield events.SequenceStartEvent(None, None, True, flow_style=not is_block)
        for item in value:
            yield from _events(item, is_block=is_block and key == "then")
        yield events.SequenceEndEvent()
    else:
        yield _scalar_event(value)


def _scalar_event(value: object) -> events.ScalarEvent:
    style = None
    if isinstance(value, str):
        text = str(value)
        if not _PLAIN_TEXT.fullmatch(text):
            style = "'" if text.isprintable() else '"'
    elif isinstance(value, float) and not math.isfinite(value):
        text = repr(value).replace("inf", ".inf").replace("nan", ".nan")
    else:
        text = "null" if value is None else repr(value).lower()
    # The tag is never written, but ruamel needs an object there for empty text.
    return events.ScalarEvent(None, Tag(), (True, True, True), text, style=style)


def _emit(content: Iterable[events.Event]) -> str:
    """Run ruamel's emitter. Every run stores a scenario, and `YAML.dump` would take over twice as long."""
    yaml = YAML(typ="safe", pure=True)
    yaml.width = sys.maxsize
    yaml.indent(mapping=2, sequence=4, offset=2)
    start = [events.StreamStartEvent(), events.DocumentStartEvent()]
    end = [events.DocumentEndEvent(), events.StreamEndEvent()]
    stream = io.StringIO()
    yaml.emit([*start, *content, *end], stream)
    return stream.getvalue()
