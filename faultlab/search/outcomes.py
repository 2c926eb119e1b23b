"""What runs add up to: the outcome of one run or of several, and how often something fails."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from faultlab import checks
from faultlab.findings import Finding
from faultlab.runner.result import Run, Verdict
from faultlab.scenario import KnownBug

# "known" means that the scenario's known bug showed. "fixed" means that a strict known bug did not.
Outcome = Verdict | Literal["known", "fixed"]

WORST_LAST: tuple[Outcome, ...] = ("skip", "pass", "invalid", "known", "fixed", "fail", "error")
RUNS_FOR_A_RATE = 10

# A rate takes fewer runs if they are slow. Each pair gives enough runs, once so many seconds have passed.
_ENOUGH_SLOW_RUNS = ((5, 6.0), (3, 60.0))
_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations.


def worst(outcomes: list[Outcome]) -> Outcome:
    """Return the outcome of several cases. One case's known bug does not hide another's invalid run."""
    return max(outcomes, key=lambda outcome: WORST_LAST.index("pass" if outcome == "known" else outcome))


def outcome_of(run: Run) -> Outcome:
    """Return the run's verdict, or "known" if it fails as its `known_bug` says and in no other way.

    Such a run is still "invalid" if one of its faults did nothing, because the program may have broken
    before it reached the fault.
    """
    if run.verdict != "fail":
        return run.verdict
    for _, known_bug, findings in _known_bugs_and_findings(run):
        if findings and (not known_bug or checks.unexpected(known_bug, findings)):
            return "fail"
    shown = known_bugs_shown(run)
    if not shown:
        return "fail"
    launches = run.launches()[: max(shown)]
    return "known" if all(checks.took_place(scenario, launch) for scenario, launch in launches) else "invalid"


def known_bugs_shown(run: Run) -> dict[int, KnownBug]:
    """Return the known bugs that the run reproduced, by the number of their launch."""
    return {
        number: known_bug
        for number, known_bug, findings in _known_bugs_and_findings(run)
        if known_bug and checks.reproduces(known_bug, findings)
    }


def _known_bugs_and_findings(run: Run) -> Iterator[tuple[int, KnownBug | None, list[Finding]]]:
    for number, launch in enumerate(run.scenario.launches(), 1):
        yield number, launch.known_bug, [finding for finding in run.findings if finding.launch == number]


@dataclass
class Rate:
    """A count of runs, and of the failures among them."""

    failures: int = 0
    runs: int = 0

    @property
    def always_failed(self) -> bool:
        return self.failures == self.runs

    def add(self, has_failed: bool) -> None:
        self.failures += has_failed
        self.runs += 1

    def further_runs(self, most: int = RUNS_FOR_A_RATE) -> Iterator[None]:
        """Yield once for each run that the caller should add, up to `most` in all."""
        started_s = time.monotonic()
        for begun in range(self.runs, most):
            elapsed_s = time.monotonic() - started_s
            if any(begun >= runs and elapsed_s > seconds for runs, seconds in _ENOUGH_SLOW_RUNS):
                return
            yield


def interval(failures: int, runs: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which also holds for few runs and for rates near 0 or 1."""
    centre = failures + _Z**2 / 2
    spread = _Z * math.sqrt(failures * (runs - failures) / runs + _Z**2 / 4)
    return max(0.0, (centre - spread) / (runs + _Z**2)), min(1.0, (centre + spread) / (runs + _Z**2))


def bound(runs: int) -> float:
    """Return the failure rate at which this many runs in a row would all pass only 5% of the time."""
    return float(1 - 0.05 ** (1 / runs))


def describe_rate(failures: int, runs: int) -> str:
    if not failures:
        return f"0 of {runs:,} runs failed: the failure rate is below {percent(bound(runs))} (95% confidence)"
    low, high = map(percent, interval(failures, runs))
    return f"{failures:,} of {runs:,} runs failed: {percent(failures / runs)} (95% interval: {low} to {high})"


def percent(share: float) -> str:
    """Format a share, with more digits near 0% and 100%."""
    if 0.1 <= share < 0.99 or share > 0.9995:
        return f"{share:.0%}"
    return f"{share * 100:.{3 if share > 0.5 else 2}g}%"
