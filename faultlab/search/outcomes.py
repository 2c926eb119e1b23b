"""How often something fails, and how sure that figure is."""

from __future__ import annotations

import math
from typing import Literal

from faultlab import checks
from faultlab.findings import Finding
from faultlab.runner.result import Run, Verdict
from faultlab.scenario import KnownBug

_Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def interval(failures: int, runs: int) -> tuple[float, float]:
    """Wilson's 95% interval. Unlike the textbook one, it holds for few runs and for rates near 0 or 1."""
    centre = failures + _Z**2 / 2
    spread = _Z * math.sqrt(failures * (runs - failures) / runs + _Z**2 / 4)
    return max(0.0, (centre - spread) / (runs + _Z**2)), min(1.0, (centre + spread) / (runs + _Z**2))


def bound(runs: int) -> float:
    """The rate at which so many runs in a row would all pass only 5 times in 100."""
    return float(1 - 0.05 ** (1 / runs))


def describe_rate(failures: int, runs: int) -> str:
    if not failures:
        return f"0 of {runs:,} runs failed: the failure rate is below {percent(bound(runs))} (95% confidence)"
    low, high = map(percent, interval(failures, runs))
    return f"{failures:,} of {runs:,} runs failed: {percent(failures / runs)} (95% interval: {low} to {high})"


def percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if 0.1 <= share < 0.99 or share > 0.9995
        else f"{share * 100:.{3 if share > 0.5 else 2}g}%"
    )


# "known": the known bug showed. "fixed": it did not, and the scenario is strict about that.
Outcome = Verdict | Literal["known", "fixed"]

_WORST_LAST: tuple[Outcome, ...] = ("skip", "pass", "invalid", "known", "fixed", "fail", "error")


def worst(outcomes: list[Outcome]) -> Outcome:
    """Of several cases. One case's known bug does not make up for another's invalid run."""
    return max(outcomes, key=lambda outcome: _WORST_LAST.index("pass" if outcome == "known" else outcome))


def outcome_of(run: Run) -> Outcome:
    """The verdict, or "known" for a run that fails as its `known_bug` says and in no other way.

    That too is "invalid" if a fault did nothing, as the program may have broken before it got there.
    """
    if run.verdict != "fail":
        return run.verdict
    if any(found and (not bug or checks.unexpected(bug, found)) for bug, found in _by_launch(run).values()):
        return "fail"
    if not (shown := _showing(run)):
        return "fail"
    launches = run._launches()[: max(shown)]
    return "known" if all(checks.took_place(its, launch) for its, launch in launches) else "invalid"


def _by_launch(run: Run) -> dict[int, tuple[KnownBug | None, list[Finding]]]:
    return {
        number: (launch.known_bug, [finding for finding in run.findings if finding.launch == number])
        for number, launch in enumerate(run.scenario.launches(), 1)
    }


def _showing(run: Run) -> dict[int, KnownBug]:
    """The known bugs that showed, by launch."""
    return {
        number: bug
        for number, (bug, found) in _by_launch(run).items()
        if bug and checks.reproduces(bug, found)
    }
