"""Collects the entries of one file: its tensors, its numbers, and whatever cannot be interpreted."""

from __future__ import annotations

import collections
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from faultlab.protocol.events import Format, NonFinite, Site
from faultlab.training.recording import casts, digests, sketches

_MOST_ENTRIES = 20_000  # Any further entries share one digest, which bounds the size of an event.
_THE_REST = "the rest"
_DAY_S = 86_400


@dataclass
class Content:
    """The fields of a `FileContent` event."""

    format: Format = "other"
    tensors: dict[str, str] = field(default_factory=dict)  # name -> "float32[4, 2] DIGEST"
    numbers: dict[str, str] = field(default_factory=dict)
    non_finite: dict[str, NonFinite] = field(default_factory=dict)  # only for tensors with several elements
    sketches: dict[str, list[float]] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    cast: Site | None = None  # Of several lines, this one cast the most elements.


def join(name: str, part: object) -> str:
    return f"{name}.{part}" if name else str(part)


def item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _is_time(number: float) -> bool:
    """Return whether a number is a timestamp within a day of now, in any unit from minutes to nanoseconds.

    Timestamps are left out, because two fault-free runs may agree on a rounded one by chance.
    """
    now_s = time.time()
    return number > 1e7 and any(
        (now_s - _DAY_S) * unit < number < (now_s + _DAY_S) * unit for unit in (1 / 60, 1, 1e3, 1e6, 1e9)
    )


class Entries:
    """Adds entries to `content`. Each method takes the dotted `name` of the value that it is given."""

    def __init__(self) -> None:
        self.content = Content()
        self._uses: collections.Counter[str] = collections.Counter()  # by name
        self._cast_elements: collections.Counter[Site] = collections.Counter()
        casts.catch_up()

    def number(self, name: str, value: float) -> None:
        """Add a number or a boolean. A whole number is the same entry as an int and as a float."""
        is_whole = isinstance(value, float) and value.is_integer()
        if not _is_time(value):
            self.text(name, repr(int(value) if is_whole else value))

    def text(self, name: str, text: str) -> None:
        """Add a value that is compared by its text."""
        self._add(self.content.numbers, name, text)

    def numbers(self, name: str, values: Sequence[float]) -> None:
        """Add many numbers as a single entry."""
        digest = digests.of_bytes(repr(list(values)).encode())
        name = self._add(self.content.numbers, name, f"{len(values)} numbers with digest {digest}")
        if any(isinstance(value, float) for value in values):
            sketcher = sketches.Sketcher()
            sketcher.add(numpy.array(values, numpy.float64))
            self._add_sketch(name, sketcher)

    def tensor(
        self,
        name: str,
        dtype: str,
        shape: Sequence[int],
        chunks: Iterable[Any],
        decode: Callable[[Any], Any] | None = None,
    ) -> None:
        """Add a tensor, from chunks of its elements in logical order.

        For a quantized tensor, `decode` returns the real numbers that each chunk in turn stands for.
        """
        sketcher, has_sketch = sketches.Sketcher(), bool(decode) or sketches.is_floating(dtype)

        def sketched() -> Iterator[Any]:
            for number, chunk in enumerate(chunks):
                if number == 0:
                    self._look_for_cast(dtype, math.prod(shape), chunk)
                sketcher.add(decode(chunk) if decode else sketches.decoded(chunk, dtype))
                yield chunk

        digest = digests.of_chunks(sketched() if has_sketch else chunks, dtype)
        name = self._add(self.content.tensors, name, f"{dtype}{list(shape)} {digest.text}")
        if digest.non_finite and math.prod(shape) > 1:
            self.content.non_finite[name] = digest.non_finite
        if has_sketch:
            self._add_sketch(name, sketcher)

    def unreadable(self, name: str, chunks: Iterable[Any] | None = None) -> None:
        """List an entry that cannot be interpreted, with a digest of its bytes if those are known."""
        name = name or "bytes"
        if chunks is not None:
            name = self._add(self.content.numbers, name, digests.of_chunks(chunks, "uint8").text)
        listed = self.content.unreadable
        if len(listed) < _MOST_ENTRIES and listed[-1:] != [name]:
            listed.append(name)

    def _look_for_cast(self, dtype: str, count: int, first_chunk: Any) -> None:
        if site := casts.site_of(dtype, count, first_chunk):
            self._cast_elements[site] += count
            self.content.cast = self._cast_elements.most_common(1)[0][0]

    def _add_sketch(self, name: str, sketcher: sketches.Sketcher) -> None:
        if name != _THE_REST and (sketch := sketcher.sketch()):
            self.content.sketches[name] = sketch

    def _add(self, entries: dict[str, str], name: str, text: str) -> str:
        """Add an entry, and return its name. The keys 1 and "1" of a dict would otherwise share one."""
        if len(entries) >= _MOST_ENTRIES:
            name, text = _THE_REST, digests.of_bytes((entries.get(_THE_REST, "") + text).encode())
        else:
            self._uses[name] += 1
            if self._uses[name] > 1:
                name = f"{name} #{self._uses[name]}"
        entries[name] = text
        return name
