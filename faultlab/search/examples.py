"""What searches use of Hypothesis: strategies that draw faults, and a database of schedules that failed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.database import DirectoryBasedExampleDatabase

from faultlab.scenario import parse_fault
from faultlab.search.arrivals import HARMLESS_ACTIONS, Arrival, Injection, loops, moments
from faultlab.search.experiments import Experiment

T = TypeVar("T")

# The longest delay loses the most races, and the shorter ones change the order of delayed ranks.
_DELAY_SHARES = (1.0, 1.0, 1.0, 0.4, 0.1)
FOLDER = ".hypothesis/examples"  # This lies below the folder of runs.
_VERSION = 1


def injections(
    arrivals: Sequence[Arrival], actions: Sequence[str], delay_s: float
) -> st.SearchStrategy[Injection]:
    """Return a strategy for one injection, which is empty if no action fits any arrival.

    It draws a source line first, so that a long loop does not crowd out the code that runs once.
    """
    lines = loops(arrivals)
    choices = [
        (do, fitting) for do in actions if (fitting := [line for line in lines if moments(do, line[0].at)])
    ]
    delays = [max(0.001, round(delay_s * share, 3)) for share in _DELAY_SHARES]

    @st.composite
    def injection(draw: st.DrawFn) -> Injection:
        def one_of(items: Sequence[T]) -> T:
            return items[draw(st.integers(0, len(items) - 1))]  # `sampled_from` would hash every item.

        do, fitting = one_of(choices)
        line = one_of(fitting)
        # Bugs gather at the ends of a loop, so each end gets a third of the draws.
        arrival = line[min(max(0, draw(st.integers(0, 3 * len(line) - 1)) - len(line)), len(line) - 1)]
        return Injection(
            do,
            one_of(moments(do, arrival.at)),
            arrival,
            one_of(delays) if do in HARMLESS_ACTIONS else delay_s,
        )

    return injection() if choices else st.nothing()


def several(
    injection: st.SearchStrategy[Injection], least: int, most: int
) -> st.SearchStrategy[list[Injection]]:
    """Return a strategy for lists of injections, no two of which share a process and a moment."""
    return st.lists(
        injection, min_size=least, max_size=most, unique_by=lambda drawn: (drawn.arrival, drawn.when)
    )


def sample(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Draw up to `count` different values. A seed gives the same ones under any Hypothesis profile."""
    drawn: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def keep(value: T) -> None:
        drawn.append(value)

    keep()
    return drawn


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
    are_aimed = all(isinstance(fault.rank, tuple) and fault.at for fault in faults)
    if fields["version"] != _VERSION or not are_aimed or not isinstance(fields["ranks"], int | None):
        raise ValueError("this is not an entry of the current version")
    return Experiment.of(*faults, ranks=fields["ranks"])
