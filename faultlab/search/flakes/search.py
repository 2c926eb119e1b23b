"""The search of one test: earlier finds, a pause at each point, and then further ones and combinations."""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Iterator
from typing import Literal

from faultlab.search.examples import Examples
from faultlab.search.experiments import Experiment
from faultlab.search.flakes.pauses import Schedules
from faultlab.search.flakes.proof import Proof, Suspect
from faultlab.search.flakes.runs import ExistingTest, Result, Runner, Schedule
from faultlab.search.flakes.survey import survey
from faultlab.search.flakes.trials import Trials

_LIKELIEST = 8  # pauses, which each test gets before any gets more
_MOST_UNCONFIRMED = 2  # each costs several cold runs
_LEAST_LIMIT_S, _SLOWNESS = 30.0, 5  # a run that takes so much longer than the survey hangs
_NOT_REPEATABLE = "it passed at first and then failed in every run, so it may leave something behind"

# "own": it skips, or fails before any rank starts. "failing": it has never passed.
# "refused": it needs something that the sandbox does not allow.
Verdict = Literal[
    "flaky", "failing", "own", "no ranks", "not searched", "refused", "no time", "searched", "broken"
]


class Stage(enum.IntEnum):
    """What a search is to do next. Lower ones get the time first."""

    SURVEY = 0
    LIKELIEST = 1
    SYSTEMATIC = 2
    COMBINATIONS = 3


class FlakeSearch:
    """`step` until `stage` is None or the time is over, and then `conclude`."""

    schedules: Schedules  # these two exist once the verdict has been "searched"
    _proof: Proof

    def __init__(self, test: ExistingTest, runner: Runner) -> None:
        self.test, self.trials = test, Trials(test, runner)
        self.sandbox = runner.sandbox
        self.stage: Stage | None = Stage.SURVEY
        self.verdict: Verdict = "no time"
        self.reason = ""  # why it was not searched
        self.own: Result | None = None  # the run without faults whose outcome is the test's
        self.find: Suspect | None = None
        self.suspects: list[Suspect] = []
        self.planned = self.tried = self.missed = self.tripped = self.combined = 0
        self.proving_s = 0.0
        file = os.path.relpath(test.request.file, test.request.root)
        self.examples = Examples(runner.out, f"flakes {file} {test.request.names}")
        self._earlier = [candidate.faults for candidate in self.examples.load()]
        self._unproved: list[Suspect] = []
        self._steps = self._search(runner.seed)

    @property
    def has_earlier_find(self) -> bool:
        return bool(self._earlier)

    @property
    def shown(self) -> Result | None:
        """The run that a failure's report is about."""
        if self.verdict not in ("flaky", "failing"):
            return None
        return self.find.result if self.find else self.trials.failure

    def step(self, left_s: float) -> None:
        """A run, or the few that belong together."""
        if not self.own:
            self.trials.limit_s = max(left_s, self.trials.limit_s)
        self.stage = next(self._steps, None)
        self.trials.keep_only([self.trials.failure, *(suspect.result for suspect in self.suspects)])

    def conclude(self, *, interrupted: bool = False) -> None:
        """Settles for the likeliest schedule, if none is certain. After an interruption it runs nothing."""
        self.stage, trials = None, self.trials
        if self.verdict == "searched" and trials.has_passed and not self.find:
            self._settle(interrupted)
        if self.verdict == "searched" and (self.find or trials.failure):
            if self.find or trials.has_recovered or interrupted:
                self.verdict = "flaky" if trials.has_passed else "failing"
            elif trials.has_passed:
                assert trials.failure
                self.verdict, self.reason = "not searched", f"{_NOT_REPEATABLE}: {trials.failure.exception}"
            else:
                self.verdict = "failing"
        trials.keep_only([self.shown])

    def _settle(self, interrupted: bool) -> None:
        if self.trials.failure and not interrupted:
            self.trials.measure_fault_free()
        untried = [suspect for suspect in self.suspects if suspect.cold is not False]
        untried.sort(key=lambda suspect: -suspect.rate.failures / suspect.rate.runs)
        for suspect in untried[:_MOST_UNCONFIRMED]:
            if suspect.rate.failures > 1 if interrupted else self._proof.is_likely(suspect):
                self._found(suspect)
                return

    def _search(self, seed: int) -> Iterator[Stage]:
        own, self.reason = survey(self.trials)
        self.own, self.verdict = own, _verdict_of(own, self.reason)
        if self.verdict != "searched":
            if own.outcome in ("not run", "unfinished", "refused"):
                self.reason = self.reason or own.exception
            return
        self.trials.limit_s = max(_LEAST_LIMIT_S, _SLOWNESS * own.run.seconds)
        self.schedules = Schedules(own, seed)
        self._proof = Proof(self.trials, own, self.schedules)
        for stage in self._tries():
            if self.find:
                return
            yield stage

    def _tries(self) -> Iterator[Stage]:
        self.planned = len(self.schedules.systematic())
        for schedule in self._earlier:
            yield Stage.SURVEY
            self._try(schedule)
            if not self.suspects:
                self.examples.forget(Experiment.of(*schedule))
        for schedule in self._systematic():
            yield (stage := Stage.LIKELIEST if self.tried + self.missed < _LIKELIEST else Stage.SYSTEMATIC)
            has_fired = self._try(schedule)
            if not has_fired and (fault := self.schedules.by_position(schedule[0])):
                yield stage
                has_fired = self._try((fault,))
            self.tried += has_fired
            self.missed += not has_fired
        for schedule in self.schedules.further() if self.trials.has_passed else ():
            yield Stage.COMBINATIONS
            self.combined += self._try(schedule)

    def _systematic(self) -> Iterator[Schedule]:
        """The order changes once the test is seen to fail by chance."""
        done = set[str]()
        for from_the_start in (False, True):
            for schedule in self.schedules.systematic(from_the_start=from_the_start):
                by_chance = self.trials.failure or not all(suspect.is_certain for suspect in self.suspects)
                if by_chance and not from_the_start:
                    break
                if (key := schedule[0].describe()) not in done:
                    done.add(key)
                    yield schedule

    def _try(self, schedule: Schedule) -> bool:
        """Says whether it fired."""
        result = self.trials.run(schedule)
        if self._proof.fails(result):
            fired = sorted({firing.index for firing in result.launch.firings})
            self.suspects.append(suspect := Suspect(tuple(schedule[index] for index in fired), result))
            self._unproved.append(suspect)
        elif result.outcome == "failed" and result.launch.firings:
            self.tripped += 1
        # Until the test has passed once, a failure under a schedule says nothing about that schedule.
        while self._unproved and self.trials.has_passed and self._may_prove():
            started_s, suspect = time.monotonic(), self._unproved.pop(0)
            if self._proof.is_certain(suspect):
                self._found(suspect)
            if suspect.cold is not None:
                self.proving_s += time.monotonic() - started_s
        return result.has_fired and result.outcome not in ("not run", "refused")

    def _may_prove(self) -> bool:
        is_stuck = self.trials.fault_free.failures > 1 and not self.trials.has_recovered
        unconfirmed = sum(suspect.cold is False for suspect in self.suspects)
        return not (self.find or is_stuck) and unconfirmed < _MOST_UNCONFIRMED

    def _found(self, suspect: Suspect) -> None:
        self.find = suspect
        self.examples.save(Experiment.of(*suspect.schedule))


def _verdict_of(own: Result, obstacle: str) -> Verdict:
    if own.run.verdict == "error":
        return "broken"
    if own.outcome == "refused":
        return "refused"
    if obstacle or own.outcome == "not run":
        return "not searched"
    if own.outcome == "unfinished":
        return "no time"
    if own.outcome == "skipped" or (own.outcome == "failed" and not own.launch.ranks):
        return "own"
    return "searched" if own.launch.ranks else "no ranks"
