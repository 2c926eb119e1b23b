"""Durations as users give them."""

import math
from datetime import timedelta

Duration = float | timedelta


def seconds(name: str, duration: Duration, *, may_be_zero: bool = False) -> float:
    """Raises an error that names the argument, unless `duration` is a usable one."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {duration!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
        raise ValueError(
            f"{name} must be finite and {'at least' if may_be_zero else 'above'} 0, not {duration!r}"
        )
    return float(value)
