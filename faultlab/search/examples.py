"""Stores the schedules that made a program fail in a Hypothesis example database, for later searches."""

from __future__ import annotations

import json
from pathlib import Path

from hypothesis.database import DirectoryBasedExampleDatabase

from faultlab.scenario import parse_fault
from faultlab.search.experiments import Experiment

FOLDER = ".hypothesis/examples"  # This lies below the folder of runs.

_VERSION = 1


class Examples:
    """The stored schedules of one case. If one cannot be read or written, the search warns and goes on."""

    def __init__(self, out: Path, name: str) -> None:
        self.warnings: list[str] = []
        self._path = out / FOLDER
        self._database = DirectoryBasedExampleDatabase(self._path)
        self._key = f"faultlab hunt {name}".encode(errors="replace")

    def load(self) -> list[Experiment]:
        experiments, skipped = [], 0
        for entry in sorted(self._database.fetch(self._key)):
            try:
                experiments.append(_decoded(entry))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                skipped += 1
        if skipped:
            self._warn(f"has {skipped} damaged or newer entries for this case, which were skipped")
        return experiments

    def save(self, experiment: Experiment) -> None:
        entry = _encoded(experiment)
        self._database.save(self._key, entry)
        if entry not in self._database.fetch(self._key):  # Hypothesis does not report a failed write.
            self._warn("cannot be written")

    def forget(self, experiment: Experiment) -> None:
        self._database.delete(self._key, _encoded(experiment))

    def _warn(self, problem: str) -> None:
        warning = f"the example database {self._path} {problem}; delete it to start afresh"
        if warning not in self.warnings:
            self.warnings.append(warning)


def _encoded(experiment: Experiment) -> bytes:
    (launch,) = experiment.launches
    faults = [fault.describe() for fault in launch.faults]
    return json.dumps({"version": _VERSION, "faults": faults, "ranks": launch.ranks}).encode()


def _decoded(entry: bytes) -> Experiment:
    fields = json.loads(entry)
    faults = [parse_fault(text) for text in fields["faults"]]
    are_aimed = all((isinstance(fault.rank, tuple) or fault.rank == "all") and fault.at for fault in faults)
    if fields["version"] != _VERSION or not are_aimed or not isinstance(fields["ranks"], int | None):
        raise ValueError("this is not an entry of the current version")
    return Experiment.of(*faults, ranks=fields["ranks"])
