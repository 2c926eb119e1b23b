"""Shortens error messages, and escapes a program's text so that it cannot control the display."""

from __future__ import annotations

import re

from faultlab.checks.words import first_line

# Controls but for tab and newline, line separators, overrides of writing direction, surrogates,
# and the two non-characters that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NATIVE_FRAME = re.compile(
    r"frame #\d+: |Exception raised from .* \(most recent call first\):|<omitting \w+ frames>"
)
_BACKEND_ERRORS = (
    (re.compile(r"Connection (closed|reset) by peer|Broken pipe"), "connection closed"),
    (re.compile(r"Timed out waiting \d+ms|wait timeout after \d+ms"), "timed out"),
    (re.compile(r"Application timeout caused pair closure"), "closed by an earlier timeout"),
    (re.compile(r"Connect timeout"), "timed out connecting"),
    (re.compile(r"Connection refused"), "connection refused"),
    (re.compile(r"Failed to recv, got 0 bytes"), "store connection closed"),
)


def printable(text: str) -> str:
    """`text` with control characters and lone surrogates as visible escapes, and tabs as spaces."""
    return _UNPRINTABLE.sub(_escape, text.replace("\r\n", "\n")).expandtabs(4)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def one_line(text: str, limit: int = 200) -> str:
    """`text` made printable on one line of at most `limit` characters."""
    line = printable(text).replace("\n", "\\n")
    return line if len(line) <= limit else line[: limit - 1] + "…"


def is_native_frame(line: str) -> bool:
    """Whether `line` is part of the C++ backtrace that torch adds to its warnings and errors."""
    return bool(_NATIVE_FRAME.match(line))


def gist(message: str) -> str:
    """An error's message in a few words, without the ports and source paths that differ by rank."""
    for pattern, words in _BACKEND_ERRORS:
        if pattern.search(message):
            return words
    return one_line(first_line(message), 60)
