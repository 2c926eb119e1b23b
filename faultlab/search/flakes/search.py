"""Searches one test: its earlier finds first, then all that `memory` says is left, and then combinations."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace

from faultlab.protocol.events import Site
from faultlab.protocol.existing_tests import Lines
from faultlab.runner.result import Run
from faultlab.search.engine import Budget, Planner, Search
from faultlab.search.examples import Examples
from faultlab.search.experiments import Bug, Experiment, Priority, Symptom, Trial
from faultlab.search.flakes import ports, seeds, source
from faultlab.search.flakes.job import PytestJob
from faultlab.search.flakes.leads import Clues
from faultlab.search.flakes.memory import Progress, torch_release
from faultlab.search.flakes.pauses import Pauses, key_of
from faultlab.search.flakes.proofs import ScheduleProof, SeedProof, counts_against
from faultlab.search.flakes.races import race_in
from faultlab.search.flakes.runs import Conditions, PytestExperiment, PytestRun, Schedule, pytest_run
from faultlab.search.flakes.suite import OutOfTime

_MOST_UNCONFIRMED = 2  # Each suspect that real spawn does not confirm has cost several cold runs.
# A failure on two names that `seeds` could not see escapes each of these runs half of the time.
_RUNS_WITH_SEEDS = 4
_PAUSES_BETWEEN_SEEDS = 12  # A run with new interpreters takes about as long as this many warm ones.
_FAILURES_OF_A_FLAKE = 3  # After this many the test is flaky, even if no time is left to prove the cause.
_TRIES_OF_A_FIND = 4  # An earlier find need not fail in every run. It is forgotten after this many passes.
_RUNS_TO_SETTLE = 50  # The proof of a suspect that does not always fail may take this many runs.
_NOT_REPEATABLE = "it passed at first and then failed in every run, so it may leave something behind"


class FlakePlanner(Planner):
    """Tries schedules of pauses and hash seeds on one test, until one of them is proved to make it fail.

    `progress` is what earlier searches have tried, and `clues` come from the record of a real failure. If
    several workers search the test, `share` is this one's number and how many they are.
    """

    name = "flakes"
    job: PytestJob
    pauses: Pauses  # This exists once the search has begun.

    def __init__(
        self, job: PytestJob, progress: Progress | None, clues: Clues | None, share: tuple[int, int]
    ) -> None:
        super().__init__(job)
        request = job.test.request
        self.examples = Examples(
            job.suite.out, f"flakes {os.path.relpath(request.file, request.root)} {request.names}"
        )
        self.earlier_finds = self.examples.load()
        is_current = progress and progress.is_current(job.test.rootdir)
        self.progress = (
            progress.model_copy(deep=True) if progress and is_current else Progress(test=job.test.keys.exact)
        )
        self.progress.failing_seeds = progress.failing_seeds if progress else ()
        self.proofs: list[ScheduleProof] = []  # There is one for each suspect.
        self.seed_proof: SeedProof | None = None
        self.timed_out = 0
        self._clues, self._share = clues, share
        self._unproved: list[ScheduleProof] = []
        self._pause_of: dict[Bug, str] = {}  # This holds the key of the single pause that raised a suspicion.
        self._settled: set[ScheduleProof] = set()
        self._latest: PytestRun | None = None  # This is the run of the last experiment.

    @property
    def find(self) -> ScheduleProof | None:
        """The proof of the schedule that is to blame, if one is."""
        to_blame = (proof for proof in self.proofs if proof.is_to_blame)
        return max(to_blame, key=lambda proof: (bool(proof.suspect.cold), proof.is_certain), default=None)

    @property
    def cut_short(self) -> ScheduleProof | None:
        """The proof of a schedule that has failed in each of its runs, if the time has ended before it."""
        unfinished = (proof for proof in self.proofs if proof.is_certain and proof.suspect.cold is None)
        return next(unfinished, None) if self._may_prove() else None

    @property
    def cause(self) -> ScheduleProof | None:
        """The find, or else a schedule whose proof was cut short, but whose run itself shows the cause.

        If a test fails in most plain runs, it takes dozens to show that a schedule adds to that.
        """
        proof = self.cut_short
        if not proof or proof.suspect.rate.runs < _FAILURES_OF_A_FLAKE or not self.job.has_recovered:
            return self.find
        race = race_in(pytest_run(proof.suspect.run), self.pauses)
        return proof if race and race.has_failed_call else None

    def plan(self) -> Iterator[Experiment]:
        if not (survey := self.job.survey):
            return
        self._note_code(survey.in_project(source.lines_in(survey.launch)))
        if self.job.blocker:
            self.progress.planned = set()
            return
        self.pauses = Pauses(survey, self.job.seed + self._share[0], self._clues)
        self._note_plan(survey)
        for experiment in self._experiments():
            if self.job.suite.left_s < _RUNS_TO_SETTLE * self.job.usual_s:
                self._settle()
            if self._is_over():
                return
            yield experiment

    def judge(self, experiment: Experiment, run: Run) -> Iterator[Symptom]:
        run = pytest_run(run)
        if run.conditions.hash_seeds and run.outcome == "failed" and self.job.has_passed:
            yield Symptom("failure", "hash seeds", run.exception)
        elif counts_against(self.job, run):
            yield Symptom("failure", " ".join(fault.describe() for fault in run.fired), run.exception)

    def learn(self, trial: Trial, run: Run) -> None:
        self._latest = run = pytest_run(run)
        if functions := run.functions:
            self._note_code(functions)
        if run.has_counted and isinstance(trial.experiment, PytestExperiment) and trial.experiment.pause:
            self.progress.tried.add(trial.experiment.pause)
            self.progress.missed.discard(trial.experiment.pause)
            self._pause_of |= dict.fromkeys(trial.bugs, trial.experiment.pause)
        if run.has_counted:
            self.progress.paused_ranks |= {firing.process.rank or 0 for firing in run.launch.firings}
        self._note_seeds(run)
        for bug in trial.bugs:
            if bug.run is run and run.conditions.hash_seeds:
                tried = run.conditions.hash_seeds
                alone = tried if len(tried) > 1 else (self.job.suite.hash_seed or 0,)
                self.seed_proof = SeedProof(self.job, bug, tried, [(seed,) for seed in alone])
                self.seed_proof.prove()
            elif bug.run is run:
                bug.experiment = Experiment.of(*run.fired)
                self.proofs.append(proof := ScheduleProof(self.job, self.pauses, bug))
                self._unproved.append(proof)
        if not trial.bugs and run.outcome == "failed" and run.launch.firings:
            self.timed_out += 1
        # Until the test has passed once, a failure under a schedule says nothing about that schedule.
        while self._unproved and self.job.has_passed and self._may_prove():
            self._unproved.pop(0).prove_certain(self.simpler)

    def finish(self) -> None:
        """Store what the next search is to try first. A pause that has always failed is left to be tried."""
        if proof := self.find or self.cut_short:
            self.examples.save(proof.suspect.experiment)
        self.progress.tried -= {self._pause_of.get(each.suspect) for each in self.proofs if each.is_certain}
        if self.seed_proof and not self.seed_proof.is_refuted:
            self.progress.failing_seeds = self.seed_proof.seeds
        if self.job.survey or self.job.failure:
            self._note_code([])
            if self.job.has_varying_id:
                self.progress.test = self.job.test.keys.varying
            self.progress.time = time.time()
            # A test that always fails waits for its turn, or a few of those would take every session's time.
            may_be_flaky = self.job.has_passed or not self.job.survey or self.seed_proof
            self.progress.has_failed = bool(may_be_flaky and (proof or self.seed_proof or self.job.failure))

    @property
    def passes_only_as_forks(self) -> bool:
        return bool(self.seed_proof and self.seed_proof.has_never_passed and not self.job.failure)

    def _is_over(self) -> bool:
        has_found_seeds = self.seed_proof and not self.seed_proof.is_refuted
        return bool(self.find or has_found_seeds or self.passes_only_as_forks)

    def _may_prove(self) -> bool:
        cannot_pass_again = self.job.fault_free.failures > 1 and not self.job.has_recovered
        unconfirmed = sum(proof.suspect.cold is False for proof in self.proofs)
        return not (self.find or cannot_pass_again) and unconfirmed < _MOST_UNCONFIRMED

    def _settle(self) -> None:
        """Give the likeliest suspects their runs, since no schedule has been found that always fails."""
        unsettled = [
            proof for proof in self.proofs if proof.suspect.cold is None and proof not in self._settled
        ]
        unsettled.sort(key=lambda proof: -proof.suspect.rate.failures / proof.suspect.rate.runs)
        for proof in unsettled[: max(0, _MOST_UNCONFIRMED - len(self._settled))]:
            if self.job.has_passed and self._may_prove():
                self._settled.add(proof)
                proof.prove_likely()
        # If the test has not passed yet, a pause is likelier to make it pass than another plain run is.
        if self.job.failure and self.job.has_passed and not self.find:
            self.job.measure_fault_free()

    def _note_code(self, lines: Lines) -> None:
        """Note that the test's own function has run, and those that hold these lines."""
        test = self.job.test
        self.progress.code |= source.digests_of([(test.request.file, test.line), *lines], test.rootdir)
        self.progress.torch = torch_release()

    def _note_plan(self, survey: PytestRun) -> None:
        progress, launch = self.progress, survey.launch
        progress.planned = set(map(key_of, self.pauses.systematic()))
        seen = {rank.rank or 0 for rank in launch.ranks}
        progress.ranks = seen | {rank for group in launch.groups for rank in group.ranks}
        progress.unseen_ranks = progress.ranks - seen
        progress.seeds_planned = 0 if self.job.suite.hash_seed is None else _RUNS_WITH_SEEDS
        progress.ports_planned = set(ports.to_take(survey))

    def _is_mine(self, name: object) -> bool:
        """Return whether this worker tries something. The workers' plans may differ, so its name decides."""
        number, workers = self._share
        return (name if isinstance(name, int) else zlib.crc32(str(name).encode())) % workers == number

    def _experiments(self) -> Iterator[Experiment]:
        """Yield the experiments. The engine runs each one before it asks for the next."""
        for earlier in self.earlier_finds if self._is_mine(0) else ():
            suspects = len(self.proofs)
            for _ in range(_TRIES_OF_A_FIND):
                yield Experiment(earlier.launches, priority=Priority.KNOWN)
                if len(self.proofs) > suspects:
                    break
            else:
                self.examples.forget(earlier)
        if self.progress.failing_seeds and self.progress.seeds_planned and self._is_mine(0):
            conditions = Conditions(hash_seeds=self.progress.failing_seeds)
            yield PytestExperiment(priority=Priority.KNOWN, conditions=conditions)
        self.progress.failing_seeds = ()
        with_seeds = self._runs_with_seeds()
        others = itertools.chain(
            itertools.islice(with_seeds, not self.progress.seeds_tried), self._taking_ports()
        )
        if self._clues and not self.progress.has_followed(self._clues):
            for schedule in self.pauses.from_record if self._is_mine(0) else ():
                yield from self._trying(schedule, Priority.KNOWN)
            self.progress.records.add(self._clues.digest)
        for count, schedule in enumerate(self._single_pauses(), 1):
            yield from self._trying(schedule, self.progress.priority)
            if self.progress.priority is not Priority.KNOWN:
                yield from others
            if count % _PAUSES_BETWEEN_SEEDS == 0:
                yield from itertools.islice(with_seeds, 1)
        yield from others
        yield from with_seeds
        self._settle()
        for schedule in self.pauses.further() if self.job.has_passed else ():
            yield Experiment.of(*schedule, priority=Priority.DEPTH)
            self.progress.further += self._has_counted()

    def _has_counted(self) -> bool:
        return bool(self._latest and self._latest.has_counted)

    def _single_pauses(self) -> Iterator[Schedule]:
        """Yield the single pauses that are left. The order changes once the test fails by chance."""
        progress, done = self.progress, set[str]()
        for for_close_race in (False, True):
            for schedule in self.pauses.systematic(for_close_race=for_close_race):
                by_chance = self.job.failure or not all(proof.is_certain for proof in self.proofs)
                if by_chance and not for_close_race:
                    break
                key = key_of(schedule)
                is_left = key not in progress.tried and key not in progress.missed
                if key not in done and self._is_mine(key) and is_left:
                    done.add(key)
                    yield schedule
        # Those that never fired in an earlier search get another try.
        if again := set(filter(self._is_mine, progress.missed - done)):
            yield from (schedule for schedule in self.pauses.systematic() if key_of(schedule) in again)

    def _trying(self, schedule: Schedule, priority: Priority) -> Iterator[Experiment]:
        """Yield the experiment for a pause and, if it never fires, for other ways to aim it."""
        progress = self.progress
        # The run that notes the functions is a little slower, and a failure in it is only a suspect.
        conditions = Conditions(notes_functions=not progress.tried)
        for fault in self.pauses.ways_to_aim(schedule[0]):
            yield PytestExperiment.of(fault, priority=priority, pause=key_of(schedule), conditions=conditions)
            if self._has_counted():
                return
            if self._latest and self._latest.has_fired:  # The run proved nothing, as after a refusal.
                break
        progress.missed.add(key_of(schedule))

    def _runs_with_seeds(self) -> Iterator[Experiment]:
        job, progress = self.job, self.progress
        assert job.survey
        earlier = set(progress.seeds_tried)
        choices = (chosen for chosen in seeds.choices(job.survey.launch, job.seed) if chosen not in earlier)
        for number in range(len(progress.seeds_tried), progress.seeds_planned):
            chosen = next(choices)
            fails_by_chance = job.failure and job.has_passed
            if self._is_mine(number + 1) and not (self.seed_proof or fails_by_chance):
                priority = Priority.EVERY_POINT if number else Priority.LIKELIEST
                yield PytestExperiment(priority=priority, conditions=Conditions(hash_seeds=chosen))

    def _taking_ports(self) -> Iterator[Experiment]:
        job, progress = self.job, self.progress
        assert job.survey
        for nth in sorted(progress.ports_planned - progress.ports_tried) if self._is_mine(0) else ():
            experiment = PytestExperiment(priority=Priority.LIKELIEST, conditions=Conditions(taken_port=nth))
            clashes: list[tuple[Site, int] | None] = []
            # The second run rules out a failure by chance, which a test that has one could still repeat.
            while len(clashes) < 2 and all(clashes) and not job.failure:
                yield experiment
                assert self._latest
                clashes.append(
                    ports.clash_in(self._latest, job.survey, Site(job.test.request.file, job.test.line))
                )
            if clashes and (clash := clashes[-1]):
                line = f"{os.path.relpath(clash[0].file, job.test.rootdir)}:{clash[0].line}"
                progress.ports.add(
                    ports.PortFinding("fixed-port" if clash[1] else "port-clash", line, clash[1], nth)
                )
            if clashes and self._has_counted():
                progress.ports_tried.add(nth)

    def _note_seeds(self, run: PytestRun) -> None:
        """Count a run that has passed with other seeds. If none had passed, the session's seed is suspect."""
        job, chosen = self.job, run.conditions.hash_seeds
        if not (chosen and run.is_clean):
            return
        self.progress.seeds_tried.add(chosen)
        if not job.has_passed:
            job.measure_fault_free()  # These runs are quick, and one pass among them clears that seed.
        if job.failure and not job.has_passed and job.suite.hash_seed:
            symptom, rate = Symptom("failure", "", job.failure.exception), replace(job.fault_free)
            suspect = Bug(0, self.name, symptom, Experiment(), job.failure, rate=rate)
            self.seed_proof = SeedProof(job, suspect, (job.suite.hash_seed,), [chosen])
            self.seed_proof.prove()


class FlakeSearch(Search):
    """The search of one test. It goes one run at a time, so that the tests of a session can take turns.

    Call `step` until `next_priority` is None or the time is over, and then call `conclude`.
    """

    job: PytestJob

    def __init__(
        self,
        job: PytestJob,
        progress: Progress | None = None,
        clues: Clues | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        self.planner = FlakePlanner(job, progress, clues, share)
        super().__init__(job, [self.planner], Budget())
        self.next_priority: Priority | None = Priority.KNOWN
        # This is the code of a blocker, or one of the verdicts that `_verdict` returns.
        self.verdict = "no time"
        self.reason = ""  # This says why the test was not searched.
        self._steps = self._run_by_run()

    @property
    def shown(self) -> PytestRun | None:
        """The run that the report of a failure is about."""
        if self.verdict not in ("flaky", "failing"):
            return None
        planner = self.planner
        proof = planner.cause or planner.seed_proof or (None if self.job.failure else planner.cut_short)
        return pytest_run(proof.suspect.run) if proof else self.job.failure

    def step(self) -> None:
        """Make one run, or the few that belong together."""
        self.next_priority = None
        with contextlib.suppress(OutOfTime):
            self.next_priority = next(self._steps, None)

    def conclude(self) -> None:
        """Decide the verdict from the runs so far."""
        self.next_priority = None
        self.planner.finish()
        if self.verdict == "searched":
            self.verdict, self.reason = self._verdict()
        elif self.job.failure and not self.job.survey:  # It may only object to a fork.
            self.verdict, self.reason = "unproved", self.job.failure.exception
        if self.verdict == "flaky" and self.shown:
            self.planner.progress.flaky = self.shown.exception.encode(errors="replace").decode()
        self.job.keep_only(self.shown)

    def _verdict(self) -> tuple[str, str]:
        job, planner = self.job, self.planner
        if planner.passes_only_as_forks:
            return "failing", ""
        if planner.find or planner.seed_proof or (job.failure and job.has_recovered):
            return "flaky", ""
        if job.failure and not job.has_passed:
            return "failing", ""
        if job.failure and job.fault_free.failures > 1:
            return "not searched", f"{_NOT_REPEATABLE}: {job.failure.exception}"
        if job.failure:
            return "unproved", job.failure.exception
        if proof := planner.cut_short:
            is_flaky = job.has_recovered and proof.suspect.rate.runs >= _FAILURES_OF_A_FLAKE
            return ("flaky", "") if is_flaky else ("unproved", proof.suspect.symptom.message)
        return "unexplained" if planner.proofs else "searched", ""

    def _run_by_run(self) -> Iterator[Priority]:
        self.job.profile(1)
        self.verdict, self.reason = self.job.blocker or ("searched", "")
        for planner, experiment in self.experiments():
            yield experiment.priority
            self.record(planner, experiment, self.run_of(experiment))
