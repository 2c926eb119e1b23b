"""Decides whether a schedule, or a choice of hash seeds, is to blame for a test's failure.

An experiment under which the test fails is only a *suspect*, since the test may have failed by chance. Runs
with the suspect and without it take turns, and the suspect becomes a *find* once Fisher's exact test puts the
difference beyond chance. The run that raised the suspicion is left out of that test: among many schedules,
some are bound to coincide with a failure. The deadline may end a proof at any run, so each result is stored
as soon as it is known.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable

from faultlab.runner.result import Run
from faultlab.search.arrivals import changed
from faultlab.search.confirming import Confirmation
from faultlab.search.experiments import Bug, Experiment, Rate
from faultlab.search.flakes.job import PytestJob
from faultlab.search.flakes.pauses import Pauses, has_used_up_a_timeout
from faultlab.search.flakes.runs import Conditions, PytestExperiment, pytest_run
from faultlab.search.flakes.seeds import Seeds

# The first suspect may be blamed by chance with this probability. A test that fails anyway has many suspects,
# so the bound falls with the square of a suspect's number.
_CHANCE = 0.01
_LOOKS = 5  # A suspect that does not always fail is tested after each run, so its bound is this much lower.
_HOPELESS = 0.3  # After the first runs, a suspect whose effect is this likely to be chance gets no more.
_MOST_RUNS = 30  # with the suspect, and likewise without it
_COLD_TRIES = 2
_COLD_SLOWNESS = 4  # A hold must outlast the imports and the shutdown of a cold peer.
_SHORTEST_DELAY_S, _BISECTIONS = 0.005, 4


def chance_of(suspect: Rate, without: Rate) -> float:
    """Return how likely it is that a suspect with no effect gets this many of the failures, or more."""
    failures, runs = suspect.failures - 1, suspect.runs - 1
    all_failures, passes = failures + without.failures, runs + without.runs - failures - without.failures
    ways = sum(math.comb(all_failures, k) * math.comb(passes, runs - k) for k in range(failures, runs + 1))
    return ways / math.comb(runs + without.runs, runs)


class ScheduleProof:
    """The further runs that one suspect of a schedule gets."""

    def __init__(self, job: PytestJob, pauses: Pauses, suspect: Bug) -> None:
        self.suspect = suspect
        self.delay_s: tuple[float, float] | None = None  # One plain delay passed, and the other failed.
        self.unfired = 0  # In this many runs a pause never fired. They count as runs without the schedule.
        self._job, self._pauses, self._random = job, pauses, random.Random(f"{job.seed} {suspect.number}")

    @property
    def is_to_blame(self) -> bool:
        """Whether the effect is beyond chance, the test can still pass, and real spawn has not differed."""
        rate = self.suspect.rate
        bound = _CHANCE / self.suspect.number**2 / (1 if rate.always_failed else _LOOKS)
        is_beyond_chance = chance_of(rate, self._job.fault_free) <= bound
        return is_beyond_chance and self._job.has_recovered and self.suspect.cold is not False

    @property
    def is_certain(self) -> bool:
        return self.suspect.rate.always_failed and not self.unfired

    def prove_certain(self, simpler: Callable[[Experiment], Iterable[Experiment]]) -> None:
        """Test whether the schedule fails every time. Most suspects cost only a run or two."""
        self._compare(lambda: self.is_certain)
        if not (self.is_to_blame and self.is_certain):
            return
        confirmation = Confirmation(self._job, self.suspect, lambda _, run: counts_against(self._job, run))
        confirmation.shrink(simpler, hits_in_a_row=self.suspect.rate.runs)
        self._try_cold(_COLD_TRIES)
        if self.suspect.cold and len(self.suspect.experiment.faults) == 1 and not self._job.failure:
            self._measure_delay()

    def prove_likely(self) -> None:
        """Test whether the schedule fails more often than the test does by itself."""
        self._compare(lambda: self.unfired < _MOST_RUNS)
        if self.is_to_blame:
            self._try_cold(_COLD_TRIES + 1)

    def _compare(self, is_worth_more: Callable[[], bool]) -> None:
        job, rate = self._job, self.suspect.rate

        def add_runs() -> bool:
            # The order is drawn, because a test that leaves something behind may fail in every other run.
            is_due = rate.failures > 1 and job.fault_free.runs <= rate.runs
            goes_first = is_due and self._random.random() < 0.5
            if goes_first:
                job.run_fault_free()
            self._repeat()
            if is_due and not goes_first and is_worth_more():
                job.run_fault_free()
            return is_worth_more()

        if not all(add_runs() for _ in rate.further_runs()):
            if not job.failure:  # The suspect may have failed by chance, which this is the quickest to show.
                job.run_fault_free()
            return
        while rate.runs < _MOST_RUNS and rate.failures > 1 and not self.is_to_blame:
            is_hopeless = chance_of(rate, job.fault_free) > _HOPELESS and not rate.always_failed
            if is_hopeless or not job.has_recovered or not add_runs():
                return

    def _repeat(self) -> None:
        run = self._job.run(self.suspect.experiment)
        self._job.discard(run)
        if run.has_fired:
            self.suspect.rate.add(counts_against(self._job, run))
        else:
            self.unfired += 1

    def _try_cold(self, tries: int) -> None:
        """Try the suspect with real spawn. If a pause ends before the slower peers get there, lengthen it."""
        experiment = self.suspect.experiment
        for _ in range(tries):
            run = self._job.repeat(experiment, self.suspect.run, cold=True)
            self._job.discard(run)
            if counts_against(self._job, run):
                self.suspect.cold, self.suspect.experiment = True, experiment
                return
            if any(firing.ended_by == "duration" for firing in run.launch.firings):
                longer = (self._pauses.longer(fault, _COLD_SLOWNESS) for fault in experiment.faults)
                experiment = Experiment.of(*longer)
        self.suspect.cold = False

    def _measure_delay(self) -> None:
        """Find a plain delay that passes and one that fails, by bisection on a logarithmic scale."""
        failed, (fault,) = pytest_run(self.suspect.run), self.suspect.experiment.faults
        if fault.rank == "all":  # A delay on all ranks would keep them as far apart as they were.
            return
        firing = failed.launch.firings[0]
        passing_s, failing_s = 0.0, min((firing.until or failed.launch.end) - firing.t, fault.duration)
        for _ in range(_BISECTIONS if failed.outcome == "failed" else 0):
            if failing_s < 2 * _SHORTEST_DELAY_S:
                break
            seconds = round(math.sqrt(max(passing_s, _SHORTEST_DELAY_S) * failing_s), 3)
            run = self._job.run(Experiment.of(changed(fault, do="delay", duration=seconds)))
            self._job.discard(run)
            if counts_against(self._job, run):
                failing_s = seconds
            else:
                passing_s = seconds
        self.delay_s = passing_s, failing_s


def counts_against(job: PytestJob, run: Run) -> bool:
    """Return whether a run has failed under a pause, and not because the pause used up a timeout."""
    assert job.survey
    run = pytest_run(run)
    has_failed = run.outcome in ("failed", "unfinished") and bool(run.launch.firings)
    return has_failed and not has_used_up_a_timeout(run, job.survey)


class SeedProof:
    """The further runs of a test that has failed with some hash seeds, and no fault."""

    def __init__(self, job: PytestJob, suspect: Bug, seeds: Seeds, others: list[Seeds]) -> None:
        """`others` are the seeds with which the test may pass, with the likeliest first."""
        self.suspect, self.seeds = suspect, seeds
        self.control, self.control_seeds = Rate(), others[0]
        self._job, self._others = job, others

    @property
    def is_refuted(self) -> bool:
        """Whether the test has passed with the same seeds, or has failed with all others too."""
        return not self.suspect.rate.always_failed or bool(self.control.failures)

    @property
    def has_never_passed(self) -> bool:
        """Whether the test has failed with real spawn in every run, with all seeds that were to be tried."""
        has_tried_all = self.control_seeds == self._others[-1] and self.control.runs > 0
        return has_tried_all and self.control.always_failed and self.suspect.rate.always_failed

    @property
    def is_to_blame(self) -> bool:
        return not self.is_refuted and chance_of(self.suspect.rate, self.control) <= _CHANCE

    def prove(self) -> None:
        for seeds in self._others:
            has_failed = self._fails_with(seeds)
            self.control_seeds, self.control = seeds, Rate(has_failed, 1)
            if not has_failed:
                break
        draw = random.Random(self._job.seed).random
        while not (self.is_refuted or self.is_to_blame):
            if self.control.runs < self.suspect.rate.runs + (draw() < 0.5):
                self.control.add(self._fails_with(self.control_seeds))
            else:
                self.suspect.rate.add(self._fails_with(self.seeds))

    def _fails_with(self, seeds: Seeds) -> bool:
        run = self._job.run(PytestExperiment(conditions=Conditions(hash_seeds=seeds)))
        self._job.discard(run)
        return not run.is_clean
