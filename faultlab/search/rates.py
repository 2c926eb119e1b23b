"""How often something fails, and how sure that figure is."""

from __future__ import annotations

import math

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
