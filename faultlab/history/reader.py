"""Reads a run folder's history. It parses JSON and executes nothing."""

from __future__ import annotations

import contextlib
import gc
import json
from collections.abc import Iterator
from pathlib import Path

from faultlab.history.assemble import assemble_stream
from faultlab.history.event_file import launches_in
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
