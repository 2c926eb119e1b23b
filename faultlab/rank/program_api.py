"""The functions that a program under test may call. Outside a run, they do nothing."""

from __future__ import annotations

from typing import Any

from faultlab.observe import tap
from faultlab.protocol import events
from faultlab.rank.recording.values import plain


def point(name: str) -> None:
    """Mark a place that a fault can name as `at: point:NAME`."""
    if tap.observer:
        tap.observer.reach(f"point:{name}")


def record(name: str, value: Any) -> None:
    """Record a value for `expect.values`, `agree` and `same_as_baseline`. The last one of a name counts."""
    if tap.observer:
        tap.observer.emit(events.Value, name=str(name), value=plain(value))
