"""What the steps that prepare a job for its audit can do with that job."""

from __future__ import annotations

from typing import Any, Protocol

from faultlab.runner.result import Run
from faultlab.runner.specs import Until
from faultlab.scenario import Scenario
from faultlab.search.experiments import Experiment


class Trials(Protocol):
    """`AuditedJob` is the one implementation. Tests script the runs instead."""

    scenario: Scenario
    time_limit_s: float  # the real time that the user allows the first run

    def run_without_faults(self, *, until: Until | None = None, **keys: Any) -> Run:
        """Make a run that could become the profile, with other values for some scenario keys."""

    def run_trial(self, experiment: Experiment, **keys: Any) -> Run:
        """Run an experiment with all its launches."""

    def adopt(self, note: str, **keys: Any) -> None:
        """Give all later runs these scenario keys, and tell the user why."""

    def discard(self, run: Run) -> None:
        """Delete the folder of a run that is of no further interest."""
