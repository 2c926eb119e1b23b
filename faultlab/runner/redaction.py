"""Removes from a run's files what should not be stored: secrets, and the bulk of long output.

Secrets are masked once the run's processes are gone, and before it is judged. Reports, pages and traces are
all made from these files, so none of them can show a secret. The files that the job wrote are left alone.
Output is trimmed only in runs that nobody needs to debug, so that many runs take little disk space.

Neither step may change a verdict. Numbers and the structure of the history are therefore never touched, and
text stays as it is wherever one of the scenario's patterns would otherwise lose its match.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from faultlab.c10d.errors import WATCHDOG_LOG
from faultlab.checks.analysis.endings import pattern_for
from faultlab.history import folders
from faultlab.history.model import History, Process
from faultlab.history.output import Output
from faultlab.history.reader import HISTORY_FILE
from faultlab.scenario import Scenario
from faultlab.scenario.masking import secrets_of
from faultlab.scenario.secrets import Found, Secrets, in_arguments, on_words

PAGE_BYTES = 64 << 10  # the most that a page shows of one stream
RESULT_BYTES = 1 << 20  # the most that `Rank.output` gives of one stream

_CHUNK_BYTES = 4 << 20
# This much of an unfinished line is masked again with the next chunk, so that no secret is cut in two.
_CARRIED_CHARACTERS = 16 << 10
_CODEC = ("utf-8", "surrogateescape")

# These fields of an event hold the job's own text. The others hold names, paths and digests.
_TEXT_FIELDS = {"argv", "command", "message", "traceback", "error", "value", "reason", "reasons", "holders"}


def _value_patterns(scenario: Scenario) -> list[str]:
    """Return the patterns whose first group, in a rank's output, becomes a value."""
    return list(dict.fromkeys(regex for launch in scenario.launches() for regex in launch.values.values()))


def _output_patterns(scenario: Scenario, process: Process) -> list[str]:
    """Return every pattern in the output of a process on which the verdict may depend."""
    asked = (rank.output for launch in scenario.launches() for rank in launch.expect.ranks.values())
    expected = [pattern_for(regex, process) for regex in asked if regex]
    if process.exit and process.exit.signal == "SIGABRT":  # The output tells whether the watchdog sent it.
        expected.append(WATCHDOG_LOG)
    return list(dict.fromkeys([*_value_patterns(scenario), *expected]))


def _error_patterns(scenario: Scenario, process: Process) -> list[str]:
    """Return every pattern that the checks may look for in the error message of a process."""
    asked = (rank.match for launch in scenario.launches() for rank in launch.expect.ranks.values())
    bugs = (launch.known_bug for launch in scenario.launches())
    known = [bug.match for bug in bugs if bug and bug.match]
    return [*(pattern_for(regex, process) for regex in asked if regex), *known]


def trim_output(scenario: Scenario, history: History, tail_bytes: int = PAGE_BYTES) -> None:
    """Keep the end of each stream, and the earlier lines by which the scenario judges the run."""
    for launch in history.launches:
        for process in launch.processes:
            process.output.trim(tail_bytes, _output_patterns(scenario, process))


def mask_run(scenario: Scenario, folder: Path, more: Iterable[Found] = ()) -> None:
    """Mask the files at the top of a run's folder. If that fails, they are deleted.

    `more` are secrets of the run that neither the scenario nor this process's environment shows.
    """
    with os.scandir(folder) as entries:
        files = [Path(entry) for entry in entries if entry.is_file(follow_symlinks=False)]
    pending = [path for path in files if path.name != folders.SCENARIO_FILE]
    secrets, processes = secrets_of(scenario), list(_process_events(folder / HISTORY_FILE))
    secrets.add(more)
    for event in processes:  # A script may give its children arguments that the scenario does not show.
        secrets.add(in_arguments(event.get("argv", ())))
    if not secrets:
        return
    pending = [path for path in pending if _may_hold(secrets, path)]
    all_processes = [_process(event) for event in processes]
    by_stem = {event["files"]: _process(event) for event in processes if "files" in event}
    try:
        while pending:
            path = pending[-1]
            if path.name == HISTORY_FILE:
                needed = {regex for process in all_processes for regex in _error_patterns(scenario, process)}
                folders.replace_file(path, _masked_history(secrets, path, needed))
            elif path.suffix in (".stdout", ".stderr") and path.stem in by_stem:
                _mask_output(secrets, path, scenario, by_stem[path.stem])
            else:
                folders.replace_file(path, _masked_text(secrets, path))
            pending.pop()
    finally:
        for path in pending:
            path.unlink(missing_ok=True)


def mask_data(secrets: Secrets, data: Any, text_fields: Collection[str], *, is_text: bool = False) -> Any:
    """Mask the strings of JSON data. Those below `text_fields` are free text, and the others are names."""
    if isinstance(data, str):
        return secrets.mask(data, words=is_text)
    if isinstance(data, list):
        return [mask_data(secrets, item, text_fields, is_text=is_text) for item in data]
    if isinstance(data, dict):
        return {
            secrets.mask(key, words=False): mask_data(
                secrets, item, text_fields, is_text=is_text or key in text_fields
            )
            for key, item in data.items()
        }
    return data


@contextlib.contextmanager
def _content(path: Path) -> Iterator[bytes | mmap.mmap]:
    if not (path.is_file() and path.stat().st_size):
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _may_hold(secrets: Secrets, path: Path) -> bool:
    with _content(path) as content:
        return any(content.find(needle.encode()) >= 0 for needle in secrets.needles)


def _process_events(history: Path) -> Iterator[dict[str, Any]]:
    with _content(history) as content:
        end = 0
        while (start := content.find(b'\n{"e":"process"', end)) >= 0:
            if (end := content.find(b"\n", start + 1)) < 0:
                return
            yield json.loads(content[start:end])


def _process(event: dict[str, Any]) -> Process:
    return Process(
        id=event["p"], role=event["role"], name=event["name"], pid=event["pid"], rank=event.get("rank")
    )


def _masked_history(secrets: Secrets, path: Path, needed: Collection[str]) -> Iterator[bytes]:
    """Yield the masked lines. An uncaught error's message may have to match the `needed` patterns."""
    needles = [needle.encode() for needle in secrets.needles]
    with path.open("rb") as file:
        for line in file:
            if not any(needle in line for needle in needles):
                yield line
                continue
            try:
                event = json.loads(line)
            except ValueError:  # The history is cut off in this line.
                yield secrets.mask(line.decode(*_CODEC)).encode(*_CODEC)
                continue
            masked = _masked_event(secrets, event, needed)
            yield line if masked == event else json.dumps(masked, separators=(",", ":")).encode() + b"\n"


def _masked_event(secrets: Secrets, event: dict[str, Any], needed: Collection[str]) -> dict[str, Any]:
    if event.get("e") == "file":  # The checks look this event up by the scenario's glob, which it repeats.
        return event
    masked: dict[str, Any] = mask_data(secrets, event, _TEXT_FIELDS)
    if "argv" in event:
        masked["argv"] = on_words(secrets.mask, event["argv"])
    if event.get("e") == "uncaught":
        lost = [regex for regex in needed if not re.search(regex, masked["message"])]
        matches = (re.search(regex, event["message"]) for regex in lost)
        masked["message"] = _mask_around(secrets, event["message"], [match[0] for match in matches if match])
    return masked


def _mask_output(secrets: Secrets, path: Path, scenario: Scenario, process: Process) -> None:
    """Mask a stream. If a pattern then loses its match, mask the stream again around that match."""
    before = {regex: Output(path).last_match(regex) for regex in _output_patterns(scenario, process)}
    values, masked = _value_patterns(scenario), path.with_name(f".masked-{path.name}")

    def is_lost(regex: str, match: re.Match[str]) -> bool:
        after = Output(masked).last_match(regex)
        return not after or (regex in values and (after[1] or "") != secrets.mask(match[1] or ""))

    try:
        folders.replace_file(masked, _masked_text(secrets, path))
        if kept := [match[0] for regex, match in before.items() if match and is_lost(regex, match)]:
            folders.replace_file(masked, _masked_text(secrets, path, kept))
        masked.replace(path)
    finally:
        masked.unlink(missing_ok=True)


def _masked_text(secrets: Secrets, path: Path, kept: Iterable[str] = ()) -> Iterator[bytes]:
    carried = ""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES):
            text = _mask_around(secrets, carried + chunk.decode(*_CODEC), kept)
            carried = "" if text.endswith("\n") else text[-_CARRIED_CHARACTERS:]
            yield text[: len(text) - len(carried)].encode(*_CODEC)
    yield carried.encode(*_CODEC)


def _mask_around(secrets: Secrets, text: str, kept: Iterable[str]) -> str:
    """Mask `text`, apart from the pieces in `kept`."""
    pattern = "|".join(re.escape(piece) for piece in kept if piece)
    parts = re.split(f"({pattern})", text) if pattern else [text]
    return "".join(part if index % 2 else secrets.mask(part) for index, part in enumerate(parts))
