"""Shortens error messages, and escapes a program's text so that it cannot control the display."""

from __future__ import annotations

import re

from faultlab.c10d.errors import short_name
from faultlab.wording import first_line

# Controls but for tab and newline, line separators, overrides of writing direction, surrogates,
# and the two non-characters that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with control characters and lone surrogates as visible escapes, and tabs as spaces."""
    return _UNPRINTABLE.sub(_escape, text.replace("\r\n", "\n")).expandtabs(4)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def one_line(text: str, limit: int = 200) -> str:
    """`text` made printable on one line of at most `limit` characters."""
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= limit else line[: limit - 1] + "…"


def gist(message: str) -> str:
    """An error's message in a few words, without the ports and source paths that differ by rank."""
    return short_name(message) or one_line(first_line(message), 60)
