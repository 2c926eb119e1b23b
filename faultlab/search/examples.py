"""The schedules that failed in earlier hunts, in a Hypothesis example database."""

from __future__ import annotations

import json
from pathlib import Path

from hypothesis.database import DirectoryBasedExampleDatabase

from faultlab.scenario import Fault, parse_fault
from faultlab.search.space.variants import Candidate

FOLDER = ".hypothesis/examples"  # below the folder of runs

_VERSION = 1


class Examples:
    """Those of one case. What cannot be read or written gives a warning, and the hunt goes on without it."""

    def __init__(self, out: Path, name: str) -> None:
        self.warnings: list[str] = []
        self._path = out / FOLDER
        self._database = DirectoryBasedExampleDatabase(self._path)
        self._key = f"faultlab hunt {name}".encode(errors="replace")

    def load(self) -> list[Candidate]:
        candidates, skipped = [], 0
        for entry in sorted(self._database.fetch(self._key)):
            try:
                candidates.append(_decoded(entry))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                skipped += 1
        if skipped:
            self._warn(f"has {skipped} damaged or newer entries for this case, which were skipped")
        return candidates

    def save(self, candidate: Candidate) -> None:
        self._database.save(self._key, entry := _encoded(candidate))
        if entry not in self._database.fetch(self._key):  # it keeps its errors to itself
            self._warn("cannot be written")

    def forget(self, candidate: Candidate) -> None:
        self._database.delete(self._key, _encoded(candidate))

    def _warn(self, trouble: str) -> None:
        warning = f"the example database {self._path} {trouble}; delete it to start afresh"
        self.warnings += [warning] * (warning not in self.warnings)


def _encoded(candidate: Candidate) -> bytes:
    faults = [fault.describe() for fault in candidate.faults]
    return json.dumps({"version": _VERSION, "faults": faults, "ranks": candidate.ranks}).encode()


def _decoded(entry: bytes) -> Candidate:
    fields = json.loads(entry)
    faults: tuple[Fault, ...] = tuple(map(parse_fault, fields["faults"]))
    aimed = all(isinstance(fault.rank, tuple) and fault.at for fault in faults)
    if fields["version"] != _VERSION or not aimed or not isinstance(fields["ranks"], int | None):
        raise ValueError("not an entry of this version")
    return Candidate(faults, ranks=fields["ranks"])
