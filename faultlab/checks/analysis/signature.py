"""What stays the same about a failure from run to run, and from one world size to another."""

from __future__ import annotations

import re

from faultlab.c10d.errors import is_lost_connection, is_timeout
from faultlab.checks.analysis.checkpoint_errors import inner_errors
from faultlab.history.model import Error
from faultlab.wording import first_line

_PATH = re.compile(r"(?<![\w.])/[^\s'\"]+")
_NUMBERS = re.compile(r"0x[0-9a-f]+|\b(?=[a-f]*\d)[0-9a-f]{8,}\b|-?\d+(?:\.\d+)*(?:e[-+]?\d+)?")
_BRACED = re.compile(r"\{.*\}")
_SEVERAL = re.compile(r"N(?:[,\s]+N)+")


def scrubbed(text: str) -> str:
    """Without paths, data in braces, and ports, pids, times, ranks or any other number."""
    line = _BRACED.sub("{}", first_line(text))
    return _SEVERAL.sub("N", _NUMBERS.sub("N", _PATH.sub("PATH", line)))


def kind_of(error: Error) -> str:
    if inner := inner_errors(error):
        return f"{error.type}: " + ", ".join(sorted(set(map(kind_of, inner))))
    if error.origin == "communication":
        if is_lost_connection(error.message):
            return "connection lost"
        if is_timeout(error.message):
            return "timed out"
    return f"{error.type}: {scrubbed(error.message)}"
