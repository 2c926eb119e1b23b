"""Reads from a launch how fast the job trains, and how far it has come."""

from __future__ import annotations

from faultlab.runner.result import Run


def is_too_long(run: Run) -> bool:
    """Return whether the job was still at work, and not just waiting, when faultlab stopped it."""
    launch = next(iter(run.history.launches), None)
    if not (launch and launch.stuck) or launch.stuck.early:
        return False
    has_just_called = bool(launch.calls) and launch.calls[-1].t > 0.9 * launch.stuck.t
    return has_just_called or launch.clock.cut_short or launch.clock.skipped < launch.stuck.t / 2
