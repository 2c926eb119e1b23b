"""Decides where the runs of a long job stop.

The first run is stopped by its saves, unless the job ends soon after them. The number of saves is a poor
measure for later runs, in which the job may save on SIGTERM, or fail to save. So they all stop after the same
step, which is the one that follows the last of those saves in the first run.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from faultlab.audit.trials import Trials
from faultlab.runner.result import Run
from faultlab.training.model import Training
from faultlab.training.stops import save_turns
from faultlab.wording import counted

# The job can then be resumed from a save that has replaced an earlier one, and be compared at a later one.
_SAVES = 3


def keys_of_first_runs(saves: int | None) -> dict[str, Any]:
    """Return the scenario keys with which the job is run until `settled` is called. `saves` is `--saves`."""
    return {"stop_after": {"saves": saves} if saves else {"saves": _SAVES, "unless_short": True}}


def settled(job: Trials, first: Run, saves: int | None) -> Run:
    """Have the job adopt the stop of all later runs, or none if it is short. Return the run to profile."""
    stop, launches = job.scenario.stop_after, first.history.launches
    if not (stop and stop.saves):  # The user's scenario names a step.
        return first
    if not (launches and launches[0].stopped):
        job.scenario = job.scenario.replace(stop_after=None)
        return _with_stop_of(job, first)
    training = Training(launches[:1])
    turns = save_turns(training)
    turns = turns if len(turns) >= stop.saves else save_turns(training, any_kind=True)
    last = min(turns[: stop.saves][-1] + 1, training.turns) if turns else training.turns
    unit = "step" if training.rule.has_optimizer else "iteration"
    keys = {f"{unit}s": last} | ({"of_at_least": training.turns} if training.turns > last + 1 else {})
    note = (
        f"the job goes on after {counted(stop.saves, 'save')}, so every run was stopped after {unit} "
        f"{last:,}; --saves sets how far they go"
    )
    job.adopt(note, stop_after=keys)
    if last == training.turns:
        return _with_stop_of(job, first)
    job.discard(first)
    return job.run_without_faults()


def _with_stop_of(job: Trials, run: Run) -> Run:
    """Return a run that has gone just as far as later ones will, with their key for its reproducers."""
    return replace(run, scenario=run.scenario.replace(stop_after=job.scenario.stop_after))
