"""Reads a range of a file in chunks, so that a large file needs little memory.

Files are read with `pread`. Another rank may truncate a file meanwhile, which would be fatal with a mapping.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from faultlab.system import linux
from faultlab.training.recording import digests


class Span(io.RawIOBase):
    """A range of a file, or of bytes in memory, that can be read like a whole file."""

    def __init__(self, read_at: Callable[[int, int], bytes], start: int, size: int) -> None:
        self._read_at, self._start, self.size, self._position = read_at, start, size, 0
        self._data_ranges: Callable[[], Iterable[tuple[int, int]]] = lambda: [(0, size)]

    @classmethod
    def of_file(cls, fd: int) -> Span:
        span = cls(lambda size, start: os.pread(fd, size, start), 0, os.fstat(fd).st_size)
        span._data_ranges = lambda: linux.data_ranges(fd)
        return span

    @classmethod
    def of_bytes(cls, data: bytes) -> Span:
        return cls(lambda size, start: data[start : start + size], 0, len(data))

    def part(self, start: int, size: int) -> Span:
        if size < 0 or start + size > self.size:
            raise EOFError
        return Span(self._read_at, self._start + start, size)

    def after(self, start: int) -> Span:
        return self.part(start, self.size - start) if start else self

    def at(self, start: int, size: int) -> bytes:
        return self._read_at(max(0, min(size, self.size - start)), self._start + start)

    def chunks(self) -> Iterator[bytes]:
        return (self.at(start, digests.CHUNK_BYTES) for start in range(0, self.size, digests.CHUNK_BYTES))

    def chunks_without_zeros(self) -> Iterator[bytes]:
        """Yield the size, and the place and bytes of each chunk that is not all zeros. No hole is read."""
        yield b"%d" % self.size
        size = digests.CHUNK_BYTES
        starts = {at for start, end in self._data_ranges() for at in range(start - start % size, end, size)}
        for start in sorted(starts):
            if (chunk := self.at(start, size)) != bytes(len(chunk)):
                yield from (b" %d" % start, chunk)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(self.part(0, self.size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position
