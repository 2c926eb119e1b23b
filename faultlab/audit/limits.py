"""Derives the time limits of an audit's runs from its fault-free run.

A run has two. That on the program's time lets it wait out its timeouts, which the virtual clock skips. That
on real time ends a run whose waits cannot be skipped.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from faultlab.checks.analysis import nccl
from faultlab.history.model import Launch
from faultlab.runner.result import Run
from faultlab.scenario.limits import DURATION_S
from faultlab.search.job import can_run_out

FIRST_RUN_S = 24 * 3600.0  # This is the program's time.
_SPARE_S = 15.0
_STALL_S = 900.0  # This comes on top of the timeouts, for a launcher's grace period and for a watchdog.
# A loop that polls makes the virtual clock slow. The first run that seems endless gets this much real time.
_PATIENCE_S = 90.0


def program_limit_s(fault_free: Launch, *, skips_waits: bool) -> int:
    """Return the `time_limit` of later runs. On the virtual clock, it has room for two timeouts."""
    limit_s = 3 * fault_free.end + _SPARE_S
    within_reach = (wait for wait in fault_free.waits if wait.timeout_s and wait.timeout_s < limit_s)
    limit_s += max(map(nccl.reaction_s, within_reach), default=0)
    if not skips_waits:
        return math.ceil(limit_s)
    timeouts = (member.timeout_s for group in fault_free.groups for member in group.members.values())
    limit_s += 2 * max(filter(can_run_out, timeouts), default=0) + _STALL_S
    return math.ceil(min(limit_s, DURATION_S) / 60) * 60


@dataclass
class RealLimit:
    """The real time after which a launch on the virtual clock is given up."""

    usual_s: float
    patience_s: float = 0.0
    cold_start_s: float = 0.0
    least_s: float = 0.0  # A run that is not endless may need this much, beside another on a busy machine.

    @classmethod
    def after(cls, fault_free: Run) -> RealLimit:
        seconds = fault_free.seconds
        return cls(3 * seconds + _SPARE_S, _PATIENCE_S, 4 * seconds, least_s=3 * seconds)

    def seconds(self, *, is_unusually_cold: bool) -> float:
        return self.usual_s + self.patience_s + (self.cold_start_s if is_unusually_cold else 0)

    def learn(self, run: Run) -> None:
        """Once a run has seemed endless, give up on later ones sooner."""
        if self.patience_s and any(each.stuck and not each.stuck.early for each in run.history.launches):
            self.patience_s = 0
            self.usual_s = max(self.usual_s / 3, self.least_s)
