"""Reads a run folder's history. It parses JSON and executes nothing."""

from __future__ import annotations

import contextlib
import gc
import json
from collections.abc import Iterator
from pathlib import Path

from faultlab.history.assemble import assemble
from faultlab.history.model import History
from faultlab.protocol.events import HISTORY_VERSION, Event

HISTORY_FILE = "history.jsonl"
BASELINE_FOLDER = "baseline-{}"


class HistoryError(ValueError):
    """A folder holds no history that this version can read."""


def read(folder: Path) -> History:
    """The history in `folder`, with the baselines stored beside it."""
    with _without_collecting():
        history = _read_one(folder)
        history.baselines = [_read_one(path) for path in sorted(folder.glob(BASELINE_FOLDER.format("*")))]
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
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise HistoryError(f"{path}: {error.strerror}; give the folder of one run") from None
    _check_header(path, lines[0] if lines else b"")
    events, cut_off = _parse(lines[1:])
    launches: list[list[Event]] = []
    try:
        for event in events:
            if event["e"] == "launch":
                launches.append([])
            launches[-1].append(event)
        return History([assemble(launch, folder) for launch in launches], cut_off=cut_off)
    except (LookupError, TypeError) as error:
        raise HistoryError(f"{path}: the history is damaged ({error!r}); run the scenario again") from None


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


def _parse(lines: list[bytes]) -> tuple[list[Event], bool]:
    """The events up to the first line that is not whole, and whether there was such a line."""
    try:
        return json.loads(b"[" + b",".join(lines) + b"]"), False  # three times faster than by line
    except ValueError:
        events = []
        for line in lines:
            try:
                events.append(json.loads(line))
            except ValueError:
                break
        return events, True
