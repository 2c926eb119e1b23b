"""Decides where the runs of a long job stop."""

from __future__ import annotations

from typing import Any

from faultlab.audit.trials import Trials
from faultlab.runner.result import Run


def keys_of_first_runs(saves: int | None) -> dict[str, Any]:
    """Return the scenario keys with which the job is run until `settled` is called. `saves` is `--saves`."""
    return {}


def settled(job: Trials, first: Run, saves: int | None) -> Run:
    """Have the job adopt the stop of all later runs, or none if it is short. Return the run to profile."""
    return first
