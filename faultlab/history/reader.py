"""Reads a run folder's history. It parses JSON and executes nothing.

Gives the events of a history file in order of time, without holding them all in memory.

The file is not in that order: it takes the events of one process after another, in pieces. So a first pass
notes where each block of lines begins in time, and a second reads a block when the merge has come that far.
"""

from __future__ import annotations

import contextlib
import gc
import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from faultlab.history.assemble import assemble_stream
from faultlab.history.model import Call, Form, History
from faultlab.protocol.events import HISTORY_VERSION

HISTORY_FILE = "history.jsonl"
BASELINE_FOLDER = "baseline-{}"


class HistoryError(ValueError):
    """A folder holds no history that this version can read."""


def read(folder: Path) -> History:
    """The history in `folder`, with the baselines stored beside it.

    A baseline is as large as the run, and its calls are only counted. So its launches keep only the first
    call of each form, with its waits. In a process's `calls`, that one stands in for each of the later ones.
    A launch that records state is kept whole, as its steps and file operations are compared one by one.
    """
    with _without_collecting():
        paths = sorted(folder.glob(BASELINE_FOLDER.format("*")))
        baselines = [_for_counting(_read_one(path)) for path in paths]  # first, so that no two are whole
        history = _read_one(folder)
    history.baselines = baselines
    return history


def _for_counting(history: History) -> History:
    for launch in (launch for launch in history.launches if not launch.records_state):
        firsts: dict[Form, Call] = {}
        for call in launch.calls:
            if firsts.setdefault(call.form, call) is not call:
                call.waits = ()  # breaks the cycle, so that both are freed at once
        launch.waits = [wait for wait in launch.waits if wait.call.waits]
        launch.calls = list(firsts.values())
        for process in launch.processes:
            process.calls = [firsts[call.form] for call in process.calls]
    return history


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Reading makes many objects and no garbage, and the collector would walk them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _read_one(folder: Path) -> History:
    path = folder / HISTORY_FILE
    try:
        with path.open("rb") as file:
            _check_header(path, file.readline())
            launches, cut_off = launches_in(file)
            assembled = [
                assemble_stream(one.first, one.processes, one.in_order(), folder) for one in launches
            ]
    except OSError as error:
        raise HistoryError(f"{path}: {error.strerror}; give the folder of one run") from None
    except (LookupError, TypeError, OverflowError) as error:
        raise HistoryError(f"{path}: the history is damaged ({error!r}); run the scenario again") from None
    return History(assembled, cut_off=cut_off)


def _check_header(path: Path, line: bytes) -> None:
    try:
        version = int(json.loads(line)["version"])
    except (ValueError, LookupError, TypeError):
        raise HistoryError(f"{path}:1: not a faultlab history; give the folder of one run") from None
    if version > HISTORY_VERSION:
        raise HistoryError(
            f"{path}:1: this history has format version {version}, and this faultlab reads "
            f"up to {HISTORY_VERSION}; upgrade faultlab"
        )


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
