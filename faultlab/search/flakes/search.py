"""Searches one test: its earlier finds first, then a pause at each point, and then combinations of pauses.

A schedule under which the test fails is only a *suspect*, since the test may have failed by chance. It
becomes the test's *find* at once if it fails in every repeat, and with real spawn, while the test can still
pass without it. If the time ends with no such schedule, the search settles for the likeliest suspect.

The tests of a session take `Turns` within one span of time.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence

from faultlab.runner.result import Run
from faultlab.search.arrivals import changed
from faultlab.search.confirming import Confirmation
from faultlab.search.engine import Budget, Planner, Search
from faultlab.search.examples import Examples
from faultlab.search.experiments import Bug, Experiment, Priority, Symptom, Trial
from faultlab.search.flakes.job import PytestJob, Suite
from faultlab.search.flakes.pauses import Pauses, has_used_up_a_timeout
from faultlab.search.flakes.runs import PytestRun, Schedule

_LIKELIEST = 8  # Each test gets this many pauses before any test gets more.
_MOST_UNCONFIRMED = 2  # Each suspect that real spawn does not confirm has cost several cold runs.
_COLD_TRIES = 2
_COLD_SLOWNESS = 4  # A hold must outlast the imports and the shutdown of a cold peer.
_SHORTEST_DELAY_S, _BISECTIONS = 0.005, 4
_CHANCE = 0.01  # A schedule with no effect may look certain with at most this probability.
_MOST_REPEATS = 20
_FREE_RUNS = 2  # The first runs of a session start the warm parents, and teach them the suite's imports.
_SHARE_FOR_SURVEYS = 0.5  # After this share of the time, surveyed tests get their likeliest pauses first.
_NOT_REPEATABLE = "it passed at first and then failed in every run, so it may leave something behind"


def pytest_run(run: Run) -> PytestRun:
    assert isinstance(run, PytestRun), "a PytestJob makes no other kind of run"
    return run


class FlakePlanner(Planner):
    """Tries schedules of pauses on one test, until one of them is proved to make it fail."""

    name = "flakes"
    job: PytestJob
    pauses: Pauses  # This exists once the search has begun.

    def __init__(self, job: PytestJob) -> None:
        super().__init__(job)
        request = job.test.request
        self.examples = Examples(
            job.suite.out, f"flakes {os.path.relpath(request.file, request.root)} {request.names}"
        )
        self.earlier_finds = self.examples.load()
        self.suspects: list[Bug] = []
        self.find: Bug | None = None
        self.delay_s: tuple[float, float] | None = None  # At the find, one delay passed and the other failed.
        self.tried = self.missed = 0  # These count the single pauses that fired, and those that did not.
        self.combined = self.timed_out = 0
        self.proving_s = 0.0
        self._unproved: list[Bug] = []
        self._has_fired = False  # This says whether the last experiment's faults fired.

    def plan(self) -> Iterator[Experiment]:
        if self.job.survey and not self.job.blocker:
            self.pauses = Pauses(self.job.survey, self.job.seed)
            self.planned = len(self.pauses.systematic())
            for experiment in self._experiments():
                if self.find or self.job.why_only_cold:
                    return
                yield experiment

    def judge(self, experiment: Experiment, run: Run) -> Iterator[Symptom]:
        if self._fails(experiment, run):
            fired = " ".join(fault.describe() for fault in pytest_run(run).fired)
            yield Symptom("failure", fired, pytest_run(run).exception)

    def learn(self, trial: Trial, run: Run) -> None:
        run = pytest_run(run)
        self._has_fired = run.has_fired and run.outcome not in ("not run", "refused")
        for bug in trial.bugs:
            if bug.run is run:
                bug.experiment = Experiment.of(*run.fired)
                self.suspects.append(bug)
                self._unproved.append(bug)
        if not trial.bugs and run.outcome == "failed" and run.launch.firings:
            self.timed_out += 1
        # Until the test has passed once, a failure under a schedule says nothing about that schedule.
        while self._unproved and self.job.has_passed and self._may_prove():
            started_s, suspect = time.monotonic(), self._unproved.pop(0)
            if self._is_certain(suspect):
                self._found(suspect)
            if suspect.cold is not None:
                self.proving_s += time.monotonic() - started_s

    def settle(self, *, may_run: bool) -> None:
        """Take the likeliest suspect as the find, if it fails more often than the test does by itself."""
        if self.job.failure and may_run:
            self.job.measure_fault_free()
        suspects = [suspect for suspect in self.suspects if suspect.cold is not False]
        suspects.sort(key=lambda suspect: -suspect.rate.failures / suspect.rate.runs)
        for suspect in suspects[:_MOST_UNCONFIRMED]:
            if self._is_likely(suspect) if may_run else suspect.rate.failures > 1:
                self._found(suspect)
                return

    def _experiments(self) -> Iterator[Experiment]:
        """Yield the experiments. The engine runs each one before it asks for the next."""
        for earlier in self.earlier_finds:
            yield Experiment(earlier.launches, priority=Priority.KNOWN)
            if not self.suspects:
                self.examples.forget(earlier)
        for schedule in self._single_pauses():
            priority = Priority.LIKELIEST if self.tried + self.missed < _LIKELIEST else Priority.EVERY_POINT
            # The slow cold run follows the likeliest pauses. No search is complete without it.
            is_due = self.tried + self.missed == min(_LIKELIEST, self.planned) - 1
            if is_due and self.job.rests_on_forks and not self.job.failure:
                yield Experiment(priority=priority, own_hash_seeds=True)
            yield Experiment.of(*schedule, priority=priority)
            if not self._has_fired and (fault := self.pauses.by_position(schedule[0])):
                yield Experiment.of(fault, priority=priority)
            self.tried += self._has_fired
            self.missed += not self._has_fired
        for schedule in self.pauses.further() if self.job.has_passed else ():
            yield Experiment.of(*schedule, priority=Priority.DEPTH)
            self.combined += self._has_fired

    def _single_pauses(self) -> Iterator[Schedule]:
        """Yield each single pause once. The order changes as soon as the test is seen to fail by chance."""
        done = set[str]()
        for for_close_race in (False, True):
            for schedule in self.pauses.systematic(for_close_race=for_close_race):
                by_chance = self.job.failure or not all(bug.rate.always_failed for bug in self.suspects)
                if by_chance and not for_close_race:
                    break
                if (key := schedule[0].describe()) not in done:
                    done.add(key)
                    yield schedule

    def _fails(self, experiment: Experiment, run: Run) -> bool:
        """Return whether a run counts against the test."""
        assert self.job.survey
        run = pytest_run(run)
        has_failed = run.outcome in ("failed", "unfinished") and bool(run.launch.firings)
        return has_failed and not has_used_up_a_timeout(run, self.job.survey)

    def _found(self, suspect: Bug) -> None:
        self.find = suspect
        self.examples.save(suspect.experiment)

    def _may_prove(self) -> bool:
        cannot_pass_again = self.job.fault_free.failures > 1 and not self.job.has_recovered
        unconfirmed = sum(suspect.cold is False for suspect in self.suspects)
        return not (self.find or cannot_pass_again) and unconfirmed < _MOST_UNCONFIRMED

    def _is_certain(self, suspect: Bug) -> bool:
        """Return whether a suspect fails every time, and with real spawn, while the test can still pass."""
        confirmation = Confirmation(self.job, suspect, self._fails)
        for _ in suspect.rate.further_runs():
            if suspect.rate.always_failed:
                confirmation.repeat()
        if not self._beats_chance(confirmation):
            return False
        self.job.measure_fault_free()
        if not (self.job.has_recovered and self._beats_chance(confirmation)):
            return False
        confirmation.shrink(self.simpler, hits_in_a_row=suspect.rate.runs)
        if not self._fails_cold(suspect, _COLD_TRIES):
            return False
        if len(suspect.experiment.faults) == 1 and not self.job.fault_free.failures:
            self.delay_s = self._measure_delay(suspect)
        return True

    def _is_likely(self, suspect: Bug) -> bool:
        """Return whether a suspect fails again, more often than no schedule does, and with real spawn."""
        rate, without = suspect.rate, self.job.fault_free
        confirmation = Confirmation(self.job, suspect, self._fails)
        for _ in rate.further_runs():
            confirmation.repeat()
        if rate.failures < 2:
            return False
        self.job.measure_fault_free()
        is_worse = rate.failures * without.runs > without.failures * rate.runs
        return is_worse and self.job.has_recovered and self._fails_cold(suspect, _COLD_TRIES + 1)

    def _beats_chance(self, confirmation: Confirmation) -> bool:
        """Return whether the suspect always fails. That takes more runs if the test often fails anyway."""
        rate, without = confirmation.bug.rate, self.job.fault_free
        share = without.failures / (without.runs + 1)
        needed = min(_MOST_REPEATS, 1 + math.ceil(math.log(_CHANCE) / math.log(share))) if share else 0
        while rate.always_failed and rate.runs < needed:
            confirmation.repeat()
        return rate.always_failed

    def _fails_cold(self, suspect: Bug, tries: int) -> bool:
        """Try a suspect with real spawn. If a pause ends before the slower peers get there, lengthen it."""
        experiment = suspect.experiment
        for _ in range(tries):
            run = self.job.repeat(experiment, suspect.run, cold=True)
            self.job.discard(run)
            if self._fails(experiment, run):
                suspect.cold, suspect.experiment = True, experiment
                return True
            if any(firing.ended_by == "duration" for firing in run.launch.firings):
                longer = (self.pauses.longer(fault, _COLD_SLOWNESS) for fault in experiment.faults)
                experiment = Experiment.of(*longer)
        suspect.cold = False
        return False

    def _measure_delay(self, suspect: Bug) -> tuple[float, float]:
        """Find a plain delay that passes and one that fails, by bisection on a logarithmic scale."""
        failed, (fault,) = pytest_run(suspect.run), suspect.experiment.faults
        firing = failed.launch.firings[0]
        passing_s, failing_s = 0.0, min((firing.until or failed.launch.end) - firing.t, fault.duration)
        for _ in range(_BISECTIONS if failed.outcome == "failed" else 0):
            if failing_s < 2 * _SHORTEST_DELAY_S:
                break
            seconds = round(math.sqrt(max(passing_s, _SHORTEST_DELAY_S) * failing_s), 3)
            experiment = Experiment.of(changed(fault, do="delay", duration=seconds))
            run = self.job.run(experiment)
            self.job.discard(run)
            if self._fails(experiment, run):
                failing_s = seconds
            else:
                passing_s = seconds
        return passing_s, failing_s


class FlakeSearch(Search):
    """The search of one test. It goes one run at a time, so that the tests of a session can take turns.

    Call `step` until `next_priority` is None or the time is over, and then call `conclude`.
    """

    job: PytestJob

    def __init__(self, job: PytestJob) -> None:
        self.planner = FlakePlanner(job)
        super().__init__(job, [self.planner], Budget())
        self.next_priority: Priority | None = Priority.KNOWN
        # This is "flaky", "failing" (the test has never passed), "searched", or the code of a blocker.
        self.verdict = "no time"
        self.reason = ""  # This says why the test was not searched.
        self._steps = self._run_by_run()

    @property
    def shown(self) -> PytestRun | None:
        """The run that the report of a failure is about."""
        if self.verdict not in ("flaky", "failing"):
            return None
        return pytest_run(self.planner.find.run) if self.planner.find else self.job.failure

    def step(self, left_s: float) -> None:
        """Make one run, or the few that belong together."""
        if not self.job.survey:
            self.job.limit_s = max(left_s, self.job.limit_s)
        self.next_priority = next(self._steps, None)

    def conclude(self, *, interrupted: bool = False) -> None:
        """Decide the verdict. After an interruption, this makes no further run."""
        self.next_priority, job, planner = None, self.job, self.planner
        if job.why_only_cold:
            if not interrupted:
                job.measure_fault_free()
        elif self.verdict == "searched" and job.has_passed and not planner.find:
            planner.settle(may_run=not interrupted)
        if self.verdict == "searched" and (planner.find or job.failure):
            if not job.has_passed:
                self.verdict = "failing"
            elif planner.find or job.has_recovered or interrupted:
                self.verdict = "flaky"
            elif job.failure:
                self.verdict, self.reason = "not searched", f"{_NOT_REPEATABLE}: {job.failure.exception}"
        job.keep_only(self.shown)

    def _run_by_run(self) -> Iterator[Priority]:
        self.job.profile(1)
        self.verdict, self.reason = self.job.blocker or ("searched", "")
        for planner, experiment in self.experiments():
            yield experiment.priority
            self.record(planner, experiment, self.run_of(experiment))


class Turns:
    """Shares the time of `--fault-flakes` among the tests of a session.

    The test whose next run is most urgent goes next, and of several the one that has had the least time.
    Starting the warm parents and proving a find come on top, so that neither takes other tests' time.
    """

    def __init__(self, seconds: float, suite: Suite) -> None:
        self._left_s, self._suite = seconds, suite

    def spend(self, searches: Sequence[FlakeSearch], share: float = 1.0) -> Iterator[FlakeSearch]:
        """Give these searches a share of the time that is left, and yield each one as it ends.

        Points that have not been tried yet may take twice the share, as they find more than combinations do.
        """
        granted_s = self._left_s * share
        most_s = min(self._left_s, 2 * granted_s)
        spent_s = dict.fromkeys(sorted(searches, key=lambda search: not search.planner.earlier_finds), 0.0)
        total_s = surveys_s = 0.0

        def turn(search: FlakeSearch) -> tuple[float, float]:
            assert search.next_priority is not None
            urgency: float = search.next_priority
            if urgency == Priority.KNOWN and search.planner.earlier_finds:
                urgency = -1
            elif urgency == Priority.KNOWN and surveys_s > _SHARE_FOR_SURVEYS * granted_s:
                urgency = Priority.LIKELIEST + 0.5
            return urgency, spent_s[search]

        while spent_s:
            search = min(spent_s, key=turn)
            priority = search.next_priority
            if total_s >= (granted_s if priority is Priority.DEPTH else most_s):
                break
            seconds = self._step(search)
            spent_s[search] += seconds
            total_s += seconds
            if priority is Priority.KNOWN:
                surveys_s += seconds
            if search.next_priority is None:
                del spent_s[search]
                search.conclude()
                yield search
        for search in spent_s:
            search.conclude()
            yield search

    def _step(self, search: FlakeSearch) -> float:
        """Let a search take one step, and return the time that is charged for it."""
        is_free = self._suite.runs < _FREE_RUNS
        started_s, proving_s = time.monotonic(), search.planner.proving_s
        search.step(self._left_s)
        seconds = 0.0 if is_free else time.monotonic() - started_s - (search.planner.proving_s - proving_s)
        self._left_s -= seconds
        return seconds
