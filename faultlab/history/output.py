"""A process's standard output and error, read in bounded memory however large they are."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_WINDOW_BYTES = 4 << 20
_OVERLAP_BYTES = 64 << 10  # a longer match can be missed where it straddles two windows


@dataclass(frozen=True)
class Output:
    """Two streams, each a file or the text itself."""

    stdout: Path | str = ""
    stderr: Path | str = ""

    def last_match(self, pattern: str) -> re.Match[str] | None:
        """The last match in stdout, or else in stderr. `^` and `$` match at every line."""
        regex = re.compile(pattern, re.MULTILINE)
        for stream in (self.stdout, self.stderr):
            for window in _windows_backwards(stream):
                last = None
                for last in regex.finditer(window):  # noqa: B007
                    pass
                if last:
                    return last
        return None

    def tails(self, limit_bytes: int = 4000) -> tuple[str, str]:
        """The end of stdout and of stderr, each with a first line that says so if it was cut."""
        return _tail(self.stdout, limit_bytes), _tail(self.stderr, limit_bytes)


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


def _windows_backwards(stream: Path | str) -> Iterator[str]:
    """Overlapping pieces, cut at line ends where there are any, so that no match is a clipped one."""
    end = _size(stream)
    while end > _WINDOW_BYTES:
        data = _read(stream, end - _WINDOW_BYTES, end)
        yield data[data.find(b"\n", 0, _OVERLAP_BYTES) + 1 :].decode(errors="replace")
        end += (data.find(b"\n", _OVERLAP_BYTES, 2 * _OVERLAP_BYTES) + 1 or _OVERLAP_BYTES) - _WINDOW_BYTES
    yield _read(stream, 0, end).decode(errors="replace")


def _tail(stream: Path | str, limit_bytes: int) -> str:
    size = _size(stream)
    start = max(0, size - limit_bytes)
    text = _read(stream, start, size).decode(errors="replace")
    return f"[{start:,} earlier bytes left out]\n{text}" if start else text
