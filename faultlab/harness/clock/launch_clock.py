"""Records what the clock has skipped in a launch, and why any wait took real time."""

from __future__ import annotations

import math
import time
from collections import defaultdict

from faultlab.harness.clock import controller
from faultlab.harness.journal import Journal
from faultlab.harness.processes.process_table import ProcessTable
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.harness.spec import LaunchSpec
from faultlab.protocol import events

# Of real time. A shorter obstacle is mostly a process or a connection that is just ending.
_NOTICEABLE_S = 0.5


class LaunchClock:
    def __init__(self, spec: LaunchSpec, tree: ProcessTree, journal: Journal) -> None:
        self.is_cut_short = False
        self._spec, self._clock, self._journal = spec, tree.loop.clock, journal
        journal.now = self._clock.now
        self._obstacles = self._clock.controller.obstacles if self._clock.controller else {}
        self._obstacles.clear()
        self._skipped_before_s, self._real_deadline_s = self._clock.skipped_s, math.inf

    def start(self) -> None:
        self._real_deadline_s = time.monotonic() + (self._spec.real_limit_s or math.inf)

    def is_too_slow(self) -> bool:
        """Once it is, the launch is to be ended and not judged."""
        self.is_cut_short = time.monotonic() > self._real_deadline_s
        return self.is_cut_short

    def record(self, processes: ProcessTable) -> None:
        if self._clock.controller:
            self._clock.controller.rest()
        if self._spec.virtual_clock or self.is_cut_short:
            skipped_s = round(self._clock.skipped_s - self._skipped_before_s, 6)
            reasons = self._reasons(processes)
            self._journal.emit(events.Clock, skipped=skipped_s, reasons=reasons, cut_short=self.is_cut_short)

    def _reasons(self, processes: ProcessTable) -> list[str]:
        if not self._spec.virtual_clock:
            return ["the clock is real"]
        if reason := controller.unavailable():
            return [reason]
        names = {child.pid: child.name for child in processes.all}
        by_reason = defaultdict[str, float](float)
        for obstacle, seconds in self._obstacles.items():
            by_reason[f"{names.get(obstacle.pid, obstacle.name)} {obstacle.reason}"] += seconds
        reasons = [reason for reason, seconds in by_reason.items() if seconds >= _NOTICEABLE_S]
        if self.is_cut_short and not reasons:
            return ["a thread kept running, or woke too often"]
        return reasons
