"""Finds the records that `pytest --fault-record` has kept of tests that failed or hung.

A record is a run folder with one launch. It holds no path that matters here, so it may have come from
another host.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from pathlib import Path

from faultlab.history import reader
from faultlab.history.folders import replace_file, safe_name
from faultlab.history.model import Launch

_RECORD_FILE = "record.json"  # It is written last, so a folder without it is unfinished.
_MIRRORS = "hosts/*/"  # xdist's controller keeps the runs of other hosts here.
_LONGEST_TITLE = 24  # in characters, of up to four bytes each: `safe_name` must not cut off the digest


def folder_name(test: str) -> str:
    """Return the name of the folder that holds a test's records. `safe_name` leaves it as it is."""
    digest = hashlib.sha256(test.encode(errors="backslashreplace")).hexdigest()[:12]
    title = test.partition("[")[0].rpartition("::")[2]
    return safe_name(f"record-{title[:_LONGEST_TITLE]}-{digest}")


def recorded_failures(out: Path) -> dict[str, Launch]:
    """Return the launch in the newest record of each test, unless that record is damaged.

    A test is named by the path of its file from pytest's root folder, and its names, all joined by `::`.
    """
    records = []
    for path in (path for place in ("", _MIRRORS) for path in out.glob(f"{place}record-*/*/{_RECORD_FILE}")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(path.read_bytes())
            records.append((float(record["time"]), path.parent, str(record["test"])))
    newest = {test: folder for _, folder, test in sorted(records)}
    return {test: launch for test, folder in newest.items() if (launch := _launch_in(folder))}


def _launch_in(folder: Path) -> Launch | None:
    try:
        history = reader.read(folder)
    except (ValueError, AttributeError, AssertionError):  # An event may be valid JSON, and yet make no sense.
        return None
    return history.launches[0] if history.launches and not history.cut_off else None


def finish(folder: Path, test: str) -> None:
    """Mark a run folder as a whole record. A copy of it may lose its files' dates, so it holds the time."""
    replace_file(folder / _RECORD_FILE, [json.dumps({"test": test, "time": time.time()}).encode(), b"\n"])
