"""Searches and shortens a process's standard output and error in bounded memory, however large they are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from faultlab.history.folders import replace_file

_WINDOW_BYTES = 4 << 20  # At most this much of a stream is in memory at once.
_OVERLAP_BYTES = 64 << 10  # A longer match can be missed if it straddles two windows.
_TRIMMED = b"[faultlab left out %d bytes of this output]\n"  # the first line of a file that was trimmed
_TRIMMED_LINE = re.compile(rb"\[faultlab left out (\d+) bytes of this output\]\n")
_GAP = b"[...]\n"


@dataclass(frozen=True)
class Output:
    """The two output streams of a process. Each is either a file or the text itself."""

    stdout: Path | str = ""
    stderr: Path | str = ""

    def last_match(self, pattern: str) -> re.Match[str] | None:
        """Return the last match in stdout, or else in stderr. `^` and `$` match at every line."""
        found = _last_match(self.stdout, pattern) or _last_match(self.stderr, pattern)
        return found[1] if found else None

    def tails(self, limit_bytes: int = 4000) -> tuple[str, str]:
        """Return the ends of stdout and stderr. If one was cut, its first line says by how much."""
        return _tail(self.stdout, limit_bytes), _tail(self.stderr, limit_bytes)

    def trim(self, tail_bytes: int, patterns: Sequence[str]) -> None:
        """Shorten each file to its end, plus any earlier lines that hold the last match of a pattern.

        A file stays whole if any of the patterns would find something else in the shorter one.
        """
        for stream in (self.stdout, self.stderr):
            if isinstance(stream, Path) and _size(stream) > tail_bytes + _OVERLAP_BYTES:
                _trim(stream, tail_bytes, patterns)


def _last_match(stream: Path | str, pattern: str) -> tuple[int, re.Match[str]] | None:
    """Return the last match, with the offset in bytes of the window that it was found in."""
    regex = re.compile(pattern, re.MULTILINE)
    for offset, window in _windows_backwards(stream):
        last = None
        for last in regex.finditer(window):  # noqa: B007
            pass
        if last:
            return offset, last
    return None


def _trim(path: Path, tail_bytes: int, patterns: Sequence[str]) -> None:
    size = _size(path)
    tail = _read(path, size - tail_bytes, size)
    last = {pattern: found for pattern in patterns if (found := _last_match(path, pattern))}
    earlier = [found for pattern, found in last.items() if not _is_last_match(found[1], tail, pattern)]
    earlier.sort(key=lambda found: (found[0], found[1].start()))
    kept = b"".join(lines + _GAP for lines in dict.fromkeys(_lines_of(match) for _, match in earlier)) + tail
    content = _TRIMMED % (size + _left_out(path) - len(kept)) + kept
    matches = {pattern: last[pattern][1] if pattern in last else None for pattern in patterns}
    matches_alike = all(_is_last_match(match, content, pattern) for pattern, match in matches.items())
    if len(content) < size and matches_alike:
        replace_file(path, [content])


def _is_last_match(match: re.Match[str] | None, content: bytes, pattern: str) -> bool:
    """Return whether searching `content` finds the same text as `match`, or likewise finds nothing."""
    found = _last_match(content.decode(errors="replace"), pattern)
    if match and found:
        return (match[0], match.groups()) == (found[1][0], found[1].groups())
    return not (match or found)


def _lines_of(match: re.Match[str]) -> bytes:
    """Return the lines that hold a match. Very long lines are cut."""
    text = match.string
    start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
    start, end = max(start, match.start() - _OVERLAP_BYTES), len(text) if end < 0 else end
    return text[start : min(end, match.end() + _OVERLAP_BYTES)].encode() + b"\n"


def _left_out(stream: Path | str) -> int:
    """Return by how many bytes trimming has made the stream shorter."""
    header = _TRIMMED_LINE.match(_read(stream, 0, min(100, _size(stream))))
    return int(header[1]) - header.end() if header else 0


def _size(stream: Path | str) -> int:
    if isinstance(stream, str):
        return len(stream.encode(errors="replace"))
    return stream.stat().st_size if stream.is_file() else 0


def _read(stream: Path | str, start: int, end: int) -> bytes:
    if isinstance(stream, str):
        return stream.encode(errors="replace")[start:end]
    if start == end:
        return b""
    with stream.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _windows_backwards(stream: Path | str) -> Iterator[tuple[int, str]]:
    """Yield overlapping pieces with their offsets. They are cut at line ends, so that no match is clipped."""
    end = _size(stream)
    while end > _WINDOW_BYTES:
        data = _read(stream, end - _WINDOW_BYTES, end)
        yield end - _WINDOW_BYTES, data[data.find(b"\n", 0, _OVERLAP_BYTES) + 1 :].decode(errors="replace")
        end += (data.find(b"\n", _OVERLAP_BYTES, 2 * _OVERLAP_BYTES) + 1 or _OVERLAP_BYTES) - _WINDOW_BYTES
    yield 0, _read(stream, 0, end).decode(errors="replace")


def _tail(stream: Path | str, limit_bytes: int) -> str:
    size = _size(stream)
    start = max(0, size - limit_bytes)
    text = _read(stream, start, size).decode(errors="replace")
    return f"[{start + _left_out(stream):,} earlier bytes left out]\n{text}" if start else text
