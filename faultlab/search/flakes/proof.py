"""Whether a schedule under which a test has failed really makes it fail, and how small a delay does."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from faultlab.search.arrivals import changed
from faultlab.search.flakes import pauses
from faultlab.search.flakes.pauses import LONGEST_PAUSE_S, Schedules
from faultlab.search.flakes.runs import Result, Schedule
from faultlab.search.flakes.trials import Rate, Trials

_COLD_TRIES = 2
_COLD_SLOWNESS = 4  # a hold must outlast the imports and the shutdown of a cold peer
_SHORTEST_DELAY_S, _BISECTIONS = 0.005, 4
_CHANCE, _MOST_REPEATS = 0.01, 20  # that a schedule with no effect looks certain; and the runs spent on that


@dataclass(eq=False)
class Suspect:
    """A schedule under which the test has failed."""

    schedule: Schedule
    result: Result
    rate: Rate = field(default_factory=lambda: Rate(1, 1))
    cold: bool | None = None  # whether it failed in new interpreters too
    delay_s: tuple[float, float] | None = None  # a plain delay there: one that passed, and one that failed

    @property
    def is_certain(self) -> bool:
        return self.rate.failures == self.rate.runs


class Proof:
    def __init__(self, trials: Trials, survey: Result, schedules: Schedules) -> None:
        self._trials, self._survey, self._schedules = trials, survey, schedules

    def fails(self, result: Result) -> bool:
        """Whether a run counts against the test."""
        has_failed = result.outcome in ("failed", "unfinished") and bool(result.launch.firings)
        return has_failed and not pauses.is_tripped(result, self._survey)

    def is_certain(self, suspect: Suspect) -> bool:
        """Whether it fails every time and with real spawn, while the test can still pass."""
        trials = self._trials
        if not self._always_fails(suspect):
            return False
        trials.measure_fault_free()
        if not (trials.has_recovered and self._beats_chance(suspect)):
            return False
        self._shrink(suspect)
        if not self._fails_cold(suspect, _COLD_TRIES):
            return False
        if len(suspect.schedule) == 1 and not trials.fault_free.failures:
            self._measure_delay(suspect)
        return True

    def is_likely(self, suspect: Suspect) -> bool:
        """Whether it fails a second time, more often than no schedule does, and with real spawn."""
        rate, without = suspect.rate, self._trials.fault_free
        for _ in rate.repeats():
            rate.add(self.fails(self._trials.run(suspect.schedule)))
        if rate.failures < 2:
            return False
        self._trials.measure_fault_free()
        is_worse = rate.failures * without.runs > without.failures * rate.runs
        return is_worse and self._trials.has_recovered and self._fails_cold(suspect, _COLD_TRIES + 1)

    def _always_fails(self, suspect: Suspect) -> bool:
        for _ in suspect.rate.repeats():
            if not suspect.is_certain:
                break
            suspect.rate.add(self.fails(self._trials.run(suspect.schedule)))
        return self._beats_chance(suspect)

    def _beats_chance(self, suspect: Suspect) -> bool:
        """A test that often fails anyway needs a longer row of failures."""
        without = self._trials.fault_free
        share = without.failures / (without.runs + 1)
        least = min(_MOST_REPEATS, 1 + math.ceil(math.log(_CHANCE) / math.log(share))) if share else 0
        while suspect.is_certain and suspect.rate.runs < least:
            suspect.rate.add(self.fails(self._trials.run(suspect.schedule)))
        return suspect.is_certain

    def _shrink(self, suspect: Suspect) -> None:
        for fault in suspect.schedule:
            fewer = tuple(other for other in suspect.schedule if other is not fault)
            if not (fewer and self.fails(result := self._trials.run(fewer))):
                continue
            if self._always_fails(smaller := Suspect(fewer, result)):
                suspect.schedule, suspect.rate, suspect.result = fewer, smaller.rate, result

    def _fails_cold(self, suspect: Suspect, tries: int) -> bool:
        """On the real clock too, unless the failure is a long wait."""
        mode, schedule = self._trials.mode, suspect.schedule
        mode = replace(mode, warm=False, virtual_clock=mode.virtual_clock and suspect.result.has_waited_long)
        for _ in range(tries):
            result = self._trials.run_in(mode, schedule)
            if self.fails(result):
                suspect.cold, suspect.schedule = True, schedule
                return True
            if any(firing.ended_by == "duration" for firing in result.launch.firings):
                schedule = self._lengthened(schedule)
        suspect.cold = False
        return False

    def _lengthened(self, schedule: Schedule) -> Schedule:
        faults = []
        for fault in schedule:
            arrival = self._schedules.arrival_of(fault)
            longest_s = self._schedules.longest_s(arrival) if arrival else LONGEST_PAUSE_S
            faults.append(changed(fault, duration=min(fault.duration * _COLD_SLOWNESS, longest_s)))
        return tuple(faults)

    def _measure_delay(self, suspect: Suspect) -> None:
        """By bisection on a logarithmic scale, below the length of the pause that failed."""
        launch, (fault,) = suspect.result.launch, suspect.schedule
        firing = launch.firings[0]
        passing_s, failing_s = 0.0, min((firing.until or launch.end) - firing.t, fault.duration)
        for _ in range(_BISECTIONS if suspect.result.outcome == "failed" else 0):
            if failing_s < 2 * _SHORTEST_DELAY_S:
                break
            seconds = round(math.sqrt(max(passing_s, _SHORTEST_DELAY_S) * failing_s), 3)
            if self.fails(self._trials.run((changed(fault, do="delay", duration=seconds),))):
                failing_s = seconds
            else:
                passing_s = seconds
        suspect.delay_s = passing_s, failing_s
