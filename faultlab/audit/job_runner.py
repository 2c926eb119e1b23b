"""Runs the job under audit, with given faults and expectations, and within limits that suit it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from faultlab.audit.fixed_ports import FixedPorts
from faultlab.audit.probes import Expectations
from faultlab.audit.profile import Profile
from faultlab.checks.analysis import endings
from faultlab.checks.analysis.gpus import SIMULATED
from faultlab.runner import machine
from faultlab.runner.case import Case
from faultlab.runner.programs import Function
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.check_table import TABLE
from faultlab.scenario.limits import DURATION_S
from faultlab.search.job import can_run_out

CHECK_OF = {key: check.name for check in TABLE for key in check.keys}

_FIRST_RUN_S = 24 * 3600.0  # of the program's time, which the virtual clock skips
_MOST_COLD_STARTS = 2  # that are named; they cost only time
_PATIENT_S = 90.0
_SPARE_S = 15.0
_STALL_S = 900.0  # on top of the timeouts, for a launcher's grace and a watchdog
_ON_REAL_TIME = "runs are on real time, so a long wait is judged by its timeout alone: "


class JobRunner:
    """Any thread may call `run`. The scenario's `time_limit` bounds the first run, in real time."""

    def __init__(
        self,
        scenario: Scenario,
        *,
        out: Path,
        seed: int,
        function: Function | None,
        scratch: Sequence[Path] = (),
    ) -> None:
        keys: dict[str, Any] = dict.fromkeys(
            ("faults", "expect", "known_bug", "then", "repeat", "description")
        )
        keys |= {"copy_cwd": True} if scenario.cwd and "${workdir}" not in scenario.cwd else {}
        self.scenario, self.seed = machine.on_fastest_clock(scenario.replace(**keys)), seed
        self.case = Case(self.scenario, out=out, function=function, scratch=scratch)
        # After a failure, any way out is acceptable, and torch's own abort is not the program's to fix.
        self.ignored = ["abort", "cleanup"]
        self.runs = 0
        self._time_limit_s = _FIRST_RUN_S if self._is_virtual else scenario.time_limit
        self._real_limit_s = scenario.time_limit
        self._notes: dict[str, None] = {}
        self._cold_starts: dict[str, None] = {}
        self._patience_s = self._cold_start_s = 0.0
        self._ports = FixedPorts()

    @property
    def _is_virtual(self) -> bool:
        return self.scenario.clock == "virtual" and not machine.no_virtual_clock()

    def notes(self) -> list[str]:
        notes = self.case.notes()
        if why := machine.no_virtual_clock():
            notes.append(_ON_REAL_TIME + why)
        notes += [SIMULATED] if self.scenario.gpus else []
        return [*notes, *self._notes, *list(self._cold_starts)[:_MOST_COLD_STARTS]]

    def adopt(self, note: str, **keys: Any) -> None:
        """Gives all later runs these keys, and says why."""
        self.scenario = self.scenario.replace(**keys)
        self._notes[note] = None

    def pick_limits(self, profile: Profile) -> None:
        watched = list(filter(endings.is_nccl_wait, profile.launch.waits))
        if watched:
            self.adopt(_ON_REAL_TIME + "the job uses a GPU", clock="real")
        took_s = 3 * profile.launch.end + _SPARE_S
        if any((wait.timeout_s or 0) < took_s for wait in watched):
            took_s += endings.WATCHDOG_DUMP_S  # the timeout is within reach, so its effect is to be seen too
        timeouts = (member.timeout_s for group in profile.launch.groups for member in group.members.values())
        waited_s = min(took_s + 2 * max(filter(can_run_out, timeouts), default=0) + _STALL_S, DURATION_S)
        self._time_limit_s = float(math.ceil(waited_s / 60) * 60 if self._is_virtual else math.ceil(took_s))
        self._real_limit_s = 3 * profile.run.seconds + _SPARE_S
        self._patience_s, self._cold_start_s = _PATIENT_S, 4 * profile.run.seconds

    def variant(self, expect: Expectations, **keys: Any) -> Scenario:
        asked = {key: value for key, value in expect.items() if CHECK_OF.get(key) not in self.ignored}
        return self.scenario.replace(
            expect=asked | {"ignore": self.ignored}, time_limit=self._time_limit_s, **keys
        )

    def run(self, variant: Scenario, *, cold: bool = False, **options: Any) -> Run:
        """A loop that polls makes time pass slowly, so only the first that never ends is waited for."""
        real_limit_s = self._real_limit_s + self._patience_s + (self._cold_start_s if cold else 0)
        options["real_limit_s"] = real_limit_s if self._is_virtual else None
        variant = variant.replace(start_method="cold") if cold else variant
        run = self._ports.in_turn(lambda: self.case.run(self.seed, variant=variant, **options))
        if self._patience_s and any(one.stuck and not one.stuck.early for one in run.history.launches):
            self._patience_s, self._real_limit_s = 0, self._real_limit_s / 3
        self.runs += 1
        self._notes |= dict.fromkeys(self._ports.notes())
        self._cold_starts |= dict.fromkeys(run.cold_starts)
        return run
