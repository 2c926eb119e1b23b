"""Finds values for the job's own options with which it saves within the time limit."""

from __future__ import annotations

from faultlab.audit.pace import is_too_long
from faultlab.audit.trials import Trials
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.training.model import Training
from faultlab.wording import counted, limit


def shortened(job: Trials, first: Run) -> Run | Untested:
    """Return a run that can be profiled, having made the job adopt its options, or else the refusal."""
    if not is_too_long(first):
        return first
    steps = counted(Training(first.history.launches).steps, "step")
    return Untested(
        "too-long",
        f"the job was cut off after {limit(round(first.seconds))} and {steps}: an audit runs it about "
        "a hundred times, so lower its steps to about ten, with a save every few. If it is only slow "
        "to start, raise --time-limit",
    )
