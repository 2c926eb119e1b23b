"""The runs of one test's search, and what they show about the test without faults."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from faultlab.search.flakes.runs import ExistingTest, Mode, Result, Runner, Schedule

_COLD_LIMIT_S = 180.0
_REPEATS, _REPEATING_S = 10, 6.0
_SLOW_REPEATS, _SLOW_REPEATING_S, _FEWEST_REPEATS = 5, 60.0, 3


@dataclass
class Rate:
    failures: int = 0
    runs: int = 0

    def add(self, has_failed: bool) -> None:
        self.failures += has_failed
        self.runs += 1

    def repeats(self) -> Iterator[None]:
        """For as long as it needs further runs. Slow ones are repeated fewer times."""
        started_s = time.monotonic()
        while self.runs < _REPEATS:
            elapsed_s = time.monotonic() - started_s
            if self.runs >= _SLOW_REPEATS and elapsed_s > _REPEATING_S:
                return
            if self.runs >= _FEWEST_REPEATS and elapsed_s > _SLOW_REPEATING_S:
                return
            yield


class Trials:
    def __init__(self, test: ExistingTest, runner: Runner) -> None:
        self.limit_s = _COLD_LIMIT_S  # of real time, for a warm run without its pauses
        self.errors: list[str] = []  # of faultlab itself
        self.refusals: list[str] = []  # after which a run did not end well
        self._test, self._runner = test, runner
        self._results: list[Result] = []  # whose folders are still there
        self.begin(Mode())

    def begin(self, mode: Mode) -> None:
        """What the test did in another mode no longer counts."""
        self.mode = mode
        self.fault_free = Rate()
        self.failure: Result | None = None  # the first without faults
        self.has_passed = self.has_failed = False
        # Whether it has passed after a failure. Until then, it may just be unable to run a second time.
        self.has_recovered = False

    def run(self, schedule: Schedule = ()) -> Result:
        result = self.run_in(self.mode, schedule)
        self.has_recovered |= self.has_failed and result.outcome == "passed"
        self.has_passed |= result.outcome == "passed"
        self.has_failed |= result.outcome in ("failed", "unfinished")
        if not result.launch.firings:
            self.count_as_fault_free(result)
        return result

    def count_as_fault_free(self, result: Result) -> None:
        if result.outcome in ("passed", "failed"):
            self.fault_free.add(result.outcome == "failed")
        if result.outcome == "failed":
            self.failure = self.failure or result

    def measure_fault_free(self) -> None:
        for _ in self.fault_free.repeats():
            if self.run().outcome not in ("passed", "failed"):
                return

    def run_in(self, mode: Mode, schedule: Schedule = ()) -> Result:
        """It counts towards nothing."""
        limit_s = self.limit_s + pauses_s(schedule) + (0 if mode.warm else _COLD_LIMIT_S)
        result = self._runner.run(self._test, mode, schedule, real_limit_s=limit_s)
        if result.run.verdict == "error":
            self.errors.append(result.exception)
        if result.outcome == "refused" and self.has_passed:
            self.refusals.append(result.exception)
        self._results.append(result)
        return result

    def keep_only(self, kept: list[Result | None]) -> None:
        for result in self._results:
            if result not in kept:
                self._runner.discard(result)
        self._results = [result for result in self._results if result in kept]


def pauses_s(schedule: Schedule) -> float:
    return float(sum(fault.duration for fault in schedule))
