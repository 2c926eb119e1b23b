"""Gives the events of a history file in order of time, without holding them all in memory.

The file is not in that order: it takes the events of one process after another, in pieces. So a first pass
notes where each block of lines begins in time, and a second reads a block when the merge has come that far.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

Event = Any  # as parsed: `assemble` knows each kind's type from its name

_BLOCK_BYTES = 64 << 10
_KEPT_BYTES = 8 << 20  # this much of a file is parsed only once

_time = itemgetter("t")


class _Block(NamedTuple):
    earliest_s: float
    offset: int
    size: int


@dataclass
class LaunchEvents:
    first: Event  # the `launch` event
    _file: BinaryIO
    processes: list[Event] = field(default_factory=list)  # the `process` events
    _blocks: list[_Block] = field(default_factory=list)
    _kept: dict[int, list[Event]] = field(default_factory=dict)  # by the block's offset

    def add(self, events: list[Event], offset: int, size: int) -> None:
        if processes := [event for event in events if event["e"] == "process"]:
            self.processes = sorted(self.processes + processes, key=_time)
        self._blocks.append(_Block(min(map(_time, events)), offset, size))
        if offset < _KEPT_BYTES:
            self._kept[offset] = events

    def in_order(self) -> Iterator[Event]:
        """All but the first. Events of the same moment keep the order of the file."""
        loaded: dict[int, list[Event]] = {}
        for block, following in pairwise([*sorted(self._blocks), _Block(inf, 0, 0)]):
            loaded[block.offset] = sorted(self._load(block), key=_time)
            due: list[Event] = []
            for offset, events in sorted(loaded.items()):
                count = bisect_left(events, following.earliest_s, key=_time)
                due += events[:count]
                del events[:count]
                if not events:
                    del loaded[offset]
            due.sort(key=_time)
            yield from due

    def _load(self, block: _Block) -> list[Event]:
        if block.offset in self._kept:
            return self._kept.pop(block.offset)
        self._file.seek(block.offset)
        return _parse(self._file.read(block.size).splitlines())[0]


def launches_in(file: BinaryIO) -> tuple[list[LaunchEvents], bool]:
    """Those in the rest of the file, up to the first line that is not whole, and whether there is one."""
    launches: list[LaunchEvents] = []
    offset, cut_off = file.tell(), False
    while not cut_off and (lines := file.readlines(_BLOCK_BYTES)):
        events, cut_off = _parse(lines)
        starts = [index for index, event in enumerate(events) if event["e"] == "launch"]
        for start, end in pairwise([-1, *starts, len(events)]):
            if start >= 0:
                launches.append(LaunchEvents(events[start], file))
                offset += len(lines[start])
            if size := sum(map(len, lines[start + 1 : end])):
                launches[-1].add(events[start + 1 : end], offset, size)
                offset += size
    return launches, cut_off


def _parse(lines: list[bytes]) -> tuple[list[Event], bool]:
    """The events up to the first line that is not whole, and whether there was such a line."""
    try:
        events = json.loads(b"[" + b",".join(lines) + b"]")  # three times faster than by line
        if len(events) == len(lines):
            return events, False
    except ValueError:
        pass
    events = []
    for line in lines:
        try:
            events.append(json.loads(line))
        except ValueError:
            break
    return events, True
