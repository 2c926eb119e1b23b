"""Reads the history in a run folder. It only parses JSON, so it is safe on a run from someone else.

The model is built from the events in order of time, but the file is not in that order: the harness copies a
batch of events from one process after another. Sorting them all would take too much memory. So a first pass
notes the earliest time in each block of lines, and a second pass merges the blocks, reading each one only
when the merge has reached that time.
"""

from __future__ import annotations

import contextlib
import gc
import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from math import inf
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from faultlab.history.model import Call, Form, History, Launch
from faultlab.history.upgrade import UpgradingAssembler
from faultlab.protocol.events import HISTORY_VERSION

HISTORY_FILE = "history.jsonl"
BASELINE_FOLDER = "baseline-{}"

Event = Any  # parsed JSON, whose type the assembler knows from its kind

_BLOCK_BYTES = 64 << 10  # The merge holds about one parsed block for each process.
_KEPT_BYTES = 8 << 20  # The first pass keeps this much parsed, so that a small file is parsed only once.

_time = itemgetter("t")


class HistoryError(ValueError):
    """A folder holds no history that this version can read."""


def read(folder: Path) -> History:
    """Return the history in `folder`, with the baselines that are stored beside it.

    A baseline is as large as the run, but the checks only count its calls. So it keeps only the first call of
    each form, which stands in for the later ones in `Process.calls`. A launch that records state is kept
    whole, because its steps and file operations are compared one by one.
    """
    was_enabled = gc.isenabled()
    gc.disable()  # Reading makes many objects and no garbage, and the collector would walk them repeatedly.
    try:
        # The baselines come first, so that only one whole history is in memory at a time.
        baselines = [_read_baseline(path) for path in sorted(folder.glob(BASELINE_FOLDER.format("*")))]
        history = _read_file(folder)
    finally:
        if was_enabled:
            gc.enable()
    history.baselines = baselines
    return history


def read_launches(folder: Path) -> list[Launch]:
    """Return the launches in `folder` alone. The last one may still be running."""
    return _read_file(folder).launches


def _read_baseline(folder: Path) -> History:
    history = _read_file(folder)
    for launch in history.launches:
        if launch.records_state:
            continue
        firsts: dict[Form, Call] = {}
        for call in launch.calls:
            if firsts.setdefault(call.form, call) is not call:
                call.waits = ()  # This breaks a cycle, so that the call and its waits are freed at once.
        launch.waits = [wait for wait in launch.waits if wait.call.waits]
        launch.calls = list(firsts.values())
        for process in launch.processes:
            process.calls = [firsts[call.form] for call in process.calls]
    return history


def _read_file(folder: Path) -> History:
    path = folder / HISTORY_FILE
    try:
        with path.open("rb") as file:
            _check_header(path, file.readline())
            indexes, cut_off = _index_launches(file)
            launches = [
                UpgradingAssembler(index.first, folder).assemble(index.processes, index.in_order())
                for index in indexes
            ]
    except OSError as error:
        raise HistoryError(f"{path}: {error.strerror}; give the folder of one run") from None
    except (LookupError, TypeError, OverflowError) as error:
        raise HistoryError(f"{path}: the history is damaged ({error!r}); run the scenario again") from None
    return History(launches, cut_off=cut_off)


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


class _Block(NamedTuple):
    earliest_s: float
    offset: int
    size: int


class _LaunchIndex:
    """Knows where in the file the events of one launch are."""

    def __init__(self, first: Event, file: BinaryIO) -> None:
        self.first = first  # the `launch` event
        self.processes: list[Event] = []  # the `process` events
        self._file = file
        self._blocks: list[_Block] = []
        self._kept: dict[int, list[Event]] = {}  # by the block's offset

    def add(self, events: list[Event], offset: int, size: int) -> None:
        if processes := [event for event in events if event["e"] == "process"]:
            self.processes = sorted(self.processes + processes, key=_time)
        self._blocks.append(_Block(min(map(_time, events)), offset, size))
        if offset < _KEPT_BYTES:
            self._kept[offset] = events

    def in_order(self) -> Iterator[Event]:
        """Yield the events after the first in order of time. Those with equal times keep the file's order."""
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


def _index_launches(file: BinaryIO) -> tuple[list[_LaunchIndex], bool]:
    """Index the rest of the file, up to the first damaged line. Also return whether there was such a line."""
    launches: list[_LaunchIndex] = []
    offset, cut_off = file.tell(), False
    while not cut_off and (lines := file.readlines(_BLOCK_BYTES)):
        events, cut_off = _parse(lines)
        starts = [index for index, event in enumerate(events) if event["e"] == "launch"]
        for start, end in pairwise([-1, *starts, len(events)]):
            if start >= 0:
                launches.append(_LaunchIndex(events[start], file))
                offset += len(lines[start])
            if size := sum(map(len, lines[start + 1 : end])):
                launches[-1].add(events[start + 1 : end], offset, size)
                offset += size
    return launches, cut_off


def _parse(lines: list[bytes]) -> tuple[list[Event], bool]:
    """Return the events up to the first damaged line, and whether there was such a line."""
    with contextlib.suppress(ValueError):
        events = json.loads(b"[" + b",".join(lines) + b"]")  # This is three times faster than line by line.
        if len(events) == len(lines):
            return events, False
    events = []
    for line in lines:
        try:
            events.append(json.loads(line))
        except ValueError:
            break
    return events, True
