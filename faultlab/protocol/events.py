"""The line format of a history. docs/command-line.md lists every kind of event."""

from __future__ import annotations

import json
from typing import Any

HISTORY_VERSION = 1
UNREADABLE = "unreadable: "  # begins the text that stands for a value, or a part, that cannot be compared

Event = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":")).encode


def members(fields: Event) -> str:
    """`fields` as JSON members without braces, each with a comma before it. None is left out."""
    text = _encode({name: value for name, value in fields.items() if value is not None})[1:-1]
    return "," + text if text else ""


def line(kind: str, t_s: float, fields: Event) -> bytes:
    """One event. The text is ASCII, so that no name or message can break a line."""
    return f'{{"e":"{kind}","t":{t_s:.6f}{members(fields)}}}\n'.encode()
