"""The search of one test: a survey, a pause at each point, combinations, and the proof of what they find."""

from __future__ import annotations

import dataclasses
import enum
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal

from faultlab.search.examples import Examples
from faultlab.search.flakes import timeouts
from faultlab.search.flakes.runs import PLAIN, ExistingTest, Mode, Result, Runner, Schedule
from faultlab.search.flakes.schedules import LONGEST_PAUSE_S, Schedules
from faultlab.search.space.moves import changed
from faultlab.search.space.variants import Candidate

_REPEATS, _FEWEST_REPEATS, _REPEATING_S = 10, 5, 10.0  # slow runs are repeated fewer times
_TRIES_TO_PASS = 3
_COLD_TRIES, _MOST_UNCONFIRMED = 2, 2
_COLD_SLOWNESS = 4  # a hold must outlast the imports of a cold peer
_LONGEST_REAL_WAIT_S = 20.0
_SHORTEST_DELAY_S, _BISECTIONS = 0.005, 4
_LEAST_LIMIT_S, _COLD_LIMIT_S, _SLOWNESS = 30.0, 180.0, 5

Verdict = Literal["flaky", "failing", "own", "no ranks", "not searched", "no time", "searched", "broken"]


class Stage(enum.IntEnum):
    """What a search is to do next. Lower ones get the time first."""

    SURVEY = 0
    SYSTEMATIC = 1
    COMBINATIONS = 2


@dataclass
class Rate:
    failures: int = 0
    runs: int = 0

    def add(self, has_failed: bool) -> None:
        self.failures += has_failed
        self.runs += 1


@dataclass(eq=False)
class Suspect:
    """A schedule under which the test has failed."""

    schedule: Schedule
    result: Result
    rate: Rate = dataclasses.field(default_factory=lambda: Rate(1, 1))
    cold: bool | None = None  # whether it failed in new interpreters too
    delay_s: tuple[float, float] | None = None  # a plain delay there: one that passed, and one that failed

    @property
    def is_certain(self) -> bool:
        return self.rate.failures == self.rate.runs


class FlakeSearch:
    """`step` until `stage` is None or the time is over, and then `conclude`."""

    def __init__(self, test: ExistingTest, runner: Runner) -> None:
        self.test, self._runner = test, runner
        self.stage: Stage | None = Stage.SURVEY
        self.verdict: Verdict = "no time"
        self.own: Result | None = None  # the run without faults whose outcome is the test's
        self.failure: Result | None = None  # the first that failed without faults
        self.fault_free = Rate()
        self.find: Suspect | None = None
        self.suspects: list[Suspect] = []
        self.schedules: Schedules | None = None
        self.planned = self.tried = self.missed = self.tripped = self.combined = 0
        self.reason = ""  # why it was not searched
        self.errors: list[str] = []  # of faultlab itself
        self.mode, self.proving_s = Mode(), 0.0
        self.examples = Examples(runner.out, f"flakes {test.request.file} {test.request.names}")
        self._earlier = [candidate.faults for candidate in self.examples.load()]
        self._results: list[Result] = []  # whose folders are still there
        self._has_passed = False
        self._limit_s = _COLD_LIMIT_S
        self._steps = self._search()

    @property
    def has_earlier_find(self) -> bool:
        return bool(self._earlier)

    @property
    def shown(self) -> Result | None:
        """The run that a failure's report is about."""
        return (
            self.find.result if self.find else self.failure if self.verdict in ("flaky", "failing") else None
        )

    def step(self, left_s: float) -> None:
        """A run, or the few that belong together."""
        if self.stage is Stage.SURVEY:
            self._limit_s = max(left_s, _COLD_LIMIT_S)
        self.stage = next(self._steps, None)
        self._tidy([self.failure, *(suspect.result for suspect in self.suspects)])

    def conclude(self, *, interrupted: bool = False) -> None:
        """Settles for the best schedule, if none is certain."""
        self.stage = None
        if self.verdict == "searched" and self._has_passed and not self.find:
            likeliest = sorted(self.suspects, key=lambda one: -one.rate.failures / one.rate.runs)
            for suspect in [one for one in likeliest if one.cold is None][:_MOST_UNCONFIRMED]:
                if interrupted:
                    self.find = self.find or (suspect if suspect.rate.failures > 1 else None)
                elif not self.find:
                    self._prove(suspect, as_a_last_resort=True)
        if self.find or (self.failure and self.verdict == "searched"):
            self.verdict = "flaky" if self._has_passed else "failing"
        if self.verdict == "flaky" and not (self.find or interrupted):
            self._measure_fault_free()
        self._tidy([self.shown])

    def _search(self) -> Iterator[Stage]:
        if not (survey := self._survey()):
            return
        self._limit_s = max(_LEAST_LIMIT_S, _SLOWNESS * survey.run.seconds)
        schedules = self.schedules = Schedules(survey, self._runner.seed)
        self.verdict, systematic = "searched", schedules.systematic()
        self.planned = len(systematic)
        for schedule in self._earlier:
            yield Stage.SURVEY
            self._try(schedule)
            if self.find:
                return
            if not any(suspect.schedule == schedule for suspect in self.suspects):
                self.examples.forget(Candidate(schedule))
        for schedule in systematic:
            yield Stage.SYSTEMATIC
            has_fired = yield from self._try_by_either_name(schedule)
            self.tried += has_fired
            self.missed += not has_fired
            if self.find:
                return
        for schedule in schedules.combinations() if self._has_passed else ():
            yield Stage.COMBINATIONS
            self.combined += self._try(schedule)
            if self.find:
                return

    # Without faults

    def _survey(self) -> Result | None:
        """The run that the schedules are made from. None if there is nothing to search."""
        result = self._run()
        if result.was_refused:
            self.mode = dataclasses.replace(self.mode, private="cwd and code")
            result = self._run()
        while result.outcome == "failed" and result.launch.ranks and self.fault_free.runs < _TRIES_TO_PASS:
            result = self._run()
        if result.outcome in ("failed", "not run") and result.run.verdict != "error":
            result = self._compare_with_plain(result)
        self.own = result
        if self.reason:
            self.verdict = "not searched"
        elif result.outcome == "not run":
            self.verdict, self.reason = (
                "broken" if result.run.verdict == "error" else "not searched",
                result.exception,
            )
        elif result.outcome == "unfinished":
            self.verdict, self.reason = "no time", result.exception
        elif result.outcome == "skipped" or (result.outcome == "failed" and not result.launch.ranks):
            self.verdict = "own"
        elif not result.launch.ranks:
            self.verdict = "no ranks"
        else:
            return result
        return None

    def _compare_with_plain(self, failed: Result) -> Result:
        """A test that has never passed may object to a fork, to the virtual clock or to the private copy."""
        plain = self._execute(
            PLAIN if failed.launch.clock.skipped_s < _LONGEST_REAL_WAIT_S else _VIRTUAL, survey=False
        )
        if plain.outcome != "passed":
            if plain.outcome == "failed":
                self.failure = self.failure or plain
                self.fault_free.add(True)
            return failed if plain.outcome == failed.outcome == "failed" else plain
        if plain.launch.ranks:
            failure, rate, first = self.failure, self.fault_free, self.mode
            for mode in (first, *_slower_modes(first)):
                if mode != first:
                    self.mode, self.failure, self.fault_free = mode, None, Rate()
                if (result := self._run()).outcome == "passed":
                    return result
            self.reason = (
                f"it passes only in its own folder; in a private copy: {(failure or failed).exception}"
            )
            self.fault_free = rate
        self.failure = None
        return plain

    def _measure_fault_free(self) -> None:
        for _ in _repeats(self.fault_free):
            if self._run().outcome not in ("passed", "failed"):
                return

    # With faults

    def _try_by_either_name(self, schedule: Schedule) -> Generator[Stage, None, bool]:
        assert self.schedules
        if self._try(schedule):
            return True
        if not (fault := self.schedules.by_position(schedule[0])):
            return False
        yield Stage.SYSTEMATIC
        return self._try((fault,))

    def _try(self, schedule: Schedule) -> bool:
        """Says whether it fired."""
        had_passed, result = self._has_passed, self._run(schedule)
        if self._fails(result):
            fired = sorted({firing.index for firing in result.launch.firings})
            self.suspects.append(Suspect(tuple(schedule[index] for index in fired), result))
        elif result.outcome == "failed" and result.launch.firings:
            self.tripped += 1
        # Until the test has passed once, a failure under a schedule says nothing about that schedule.
        new = self.suspects if not had_passed else [one for one in self.suspects if one.result is result]
        for suspect in new if self._has_passed else ():
            if not self.find and sum(one.cold is False for one in self.suspects) < _MOST_UNCONFIRMED:
                self._prove(suspect)
        return result.has_fired and result.outcome != "not run"

    def _fails(self, result: Result) -> bool:
        assert self.own
        has_failed = result.outcome in ("failed", "unfinished") and bool(result.launch.firings)
        return has_failed and not timeouts.is_tripped(result, self.own)

    def _prove(self, suspect: Suspect, *, as_a_last_resort: bool = False) -> None:
        """Makes it the find if it fails every time, and cold too. As a last resort, twice is enough."""
        for _ in _repeats(suspect.rate, suspect.result.run.seconds):
            if not (suspect.is_certain or as_a_last_resort):
                return
            suspect.rate.add(self._fails(self._run(suspect.schedule)))
        if suspect.rate.failures < 2 or not (suspect.is_certain or as_a_last_resort):
            return
        started_s = time.monotonic()
        if suspect.is_certain:
            self._shrink(suspect)
        self._confirm_cold(suspect)
        if suspect.cold:
            self.find = suspect
            self.examples.save(Candidate(suspect.schedule))
            self._measure_fault_free()
            if suspect.is_certain and len(suspect.schedule) == 1 and not self.fault_free.failures:
                self._measure_delay(suspect)
        self.proving_s += time.monotonic() - started_s

    def _shrink(self, suspect: Suspect) -> None:
        for fault in suspect.schedule:
            if not (fewer := tuple(other for other in suspect.schedule if other is not fault)):
                return
            rate, result = Rate(), suspect.result
            for _ in _repeats(rate):
                rate.add(self._fails(result := self._run(fewer)))
                if rate.failures < rate.runs:
                    break
            else:
                suspect.schedule, suspect.rate, suspect.result = fewer, rate, result

    def _confirm_cold(self, suspect: Suspect) -> None:
        """With real `spawn`; and on the real clock, unless the failure is a long wait."""
        is_long = suspect.result.launch.clock.skipped_s > _LONGEST_REAL_WAIT_S + _pauses_s(suspect.schedule)
        mode = dataclasses.replace(self.mode, warm=False, virtual_clock=self.mode.virtual_clock and is_long)
        schedule = suspect.schedule
        for _ in range(_COLD_TRIES + (not suspect.is_certain)):
            result = self._execute(mode, schedule)
            if self._fails(result):
                suspect.cold, suspect.schedule = True, schedule
                return
            if any(firing.ended_by == "duration" for firing in result.launch.firings):
                schedule = self._lengthened(schedule)
        suspect.cold = False

    def _lengthened(self, schedule: Schedule) -> Schedule:
        assert self.schedules
        arrivals = map(self.schedules.arrival_of, schedule)
        limits = [self.schedules.longest_s(arrival) if arrival else LONGEST_PAUSE_S for arrival in arrivals]
        return tuple(
            changed(fault, duration=min(fault.duration * _COLD_SLOWNESS, limit_s))
            if fault.effect.holds
            else fault
            for fault, limit_s in zip(schedule, limits, strict=True)
        )

    def _measure_delay(self, suspect: Suspect) -> None:
        """By bisection on a logarithmic scale, below the length of the pause that failed."""
        launch = suspect.result.launch
        paused_s = (launch.firings[0].until or launch.end) - launch.firings[0].t
        passing_s, failing_s = 0.0, max(paused_s, _SHORTEST_DELAY_S)
        for _ in range(_BISECTIONS if suspect.result.outcome == "failed" else 0):
            if failing_s < 2 * _SHORTEST_DELAY_S:
                break
            seconds = round(math.sqrt(max(passing_s, _SHORTEST_DELAY_S) * failing_s), 3)
            if self._fails(self._run((changed(suspect.schedule[0], do="delay", duration=seconds),))):
                failing_s = seconds
            else:
                passing_s = seconds
        suspect.delay_s = passing_s, failing_s

    # Runs

    def _run(self, schedule: Schedule = ()) -> Result:
        result = self._execute(self.mode, schedule)
        self._has_passed |= result.outcome == "passed"
        if result.outcome in ("passed", "failed") and not result.launch.firings:
            self.fault_free.add(result.outcome == "failed")
            if result.outcome == "failed":
                self.failure = self.failure or result
        return result

    def _execute(self, mode: Mode, schedule: Schedule = (), *, survey: bool = True) -> Result:
        limit_s = self._limit_s + _pauses_s(schedule) + (0 if mode.warm else _COLD_LIMIT_S)
        result = self._runner.run(self.test, mode, schedule, survey=survey, real_limit_s=limit_s)
        if result.run.verdict == "error":
            self.errors.append(result.exception)
        self._results.append(result)
        return result

    def _tidy(self, kept: list[Result | None]) -> None:
        for result in self._results:
            if result not in kept:
                self._runner.discard(result)
        self._results = [result for result in self._results if result in kept]


_VIRTUAL = dataclasses.replace(PLAIN, virtual_clock=True)


def _slower_modes(mode: Mode) -> list[Mode]:
    real = dataclasses.replace(mode, virtual_clock=False)
    whole = dataclasses.replace(real, private="cwd and code")
    return list(dict.fromkeys([real, whole, dataclasses.replace(real, warm=False)]))


def _pauses_s(schedule: Schedule) -> float:
    return float(sum(fault.duration for fault in schedule))


def _repeats(rate: Rate, spent_s: float = 0.0) -> Iterator[None]:
    """For as long as `rate` needs further runs."""
    started_s = time.monotonic() - spent_s
    while rate.runs < _REPEATS:
        elapsed_s = time.monotonic() - started_s
        if (rate.runs >= _FEWEST_REPEATS and elapsed_s > _REPEATING_S) or (
            rate.runs >= 3 and elapsed_s > 6 * _REPEATING_S
        ):
            return
        yield
