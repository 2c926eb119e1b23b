"""Caps a timeout that the program passes as an argument."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from faultlab.observe import tap
from faultlab.observe.observer import Observer, Timeout

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def cap_argument(
    observer: Observer, arguments: Arguments, position: int, default_s: float | None = None
) -> tuple[Timeout | None, Arguments]:
    """Return the timeout that applies after capping, and the arguments that set it."""
    given = tap.argument(*arguments, position, "timeout")
    asked_s = given.total_seconds() if isinstance(given, timedelta) else default_s
    if not asked_s:
        return None, arguments
    timeout = observer.capped(asked_s)
    if timeout.seconds < asked_s:
        arguments = tap.with_argument(*arguments, position, "timeout", timeout.duration)
    return timeout, arguments
