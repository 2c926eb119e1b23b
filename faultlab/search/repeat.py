"""Runs a case as it was written, once or many times. This is what `faultlab run` and a pytest test do."""

from __future__ import annotations

import math
from collections.abc import Iterator

from faultlab.findings import Untested
from faultlab.runner.case import Case, choose_seed
from faultlab.runner.result import Run
from faultlab.search import hash_seeds, renames
from faultlab.search.engine import Budget, Planner, Search
from faultlab.search.experiments import (
    WORST_LAST,
    Experiment,
    Outcome,
    Symptom,
    Trial,
    known_bugs_shown,
    outcome_of,
)
from faultlab.search.job import Job


class _RepeatedJob(Job):
    """Runs a scenario as it was written, but follows a fault's file to its temporary name."""

    def run(self, experiment: Experiment) -> Run:
        run = super().run(experiment)
        moved = set[tuple[int, int]]()
        while (move := renames.next_move(run)) and (move.launch, move.index) not in moved:
            moved.add((move.launch, move.index))
            again = self._start(move.applied_to(run.scenario), experiment.seed, survey=experiment.survey)
            if move.has_missed(again):
                self.discard(again)
                break
            self.discard(run)
            run = again
            if move.describe() not in self._notes:
                self._notes.append(move.describe())
        return run


class Repeat(Planner):
    """Plans the same run again and again, with seeds that count up.

    If all others have passed, the last of several runs is the cold one that `hash_seeds` describes.
    """

    def __init__(self, job: Job, runs: int, *, prune: bool, survey: bool) -> None:
        super().__init__(job)
        self.planned, self._prunes, self._survey = runs, prune, survey
        self.deciding: Run | None = None
        known_bugs = (launch.known_bug for launch in job.scenario.launches())
        self.yet_to_show = [known_bug for known_bug in known_bugs if known_bug and known_bug.strict]

    def plan(self) -> Iterator[Experiment]:
        for index in range(self.planned):
            is_cold = 0 < index == self.planned - 1 and self._rests_on_forks()
            yield Experiment(seed=self.job.seed + index, survey=self._survey, own_hash_seeds=is_cold)

    def _rests_on_forks(self) -> bool:
        """Return whether the case is about to pass although no run had a hash seed for each rank."""
        may_pass = not self.yet_to_show and (not self.deciding or outcome_of(self.deciding) == "pass")
        return may_pass and hash_seeds.needs_cold_run(self.job.scenario)

    def judge(self, experiment: Experiment, run: Run) -> Iterator[Symptom | Untested]:
        """Report the first finding. A known bug is counted too, but only as a warning."""
        outcome = outcome_of(run)
        if run.findings:
            yield Symptom.of(run.findings[0], severity="failure" if outcome == "fail" else "warning")
        if outcome == "invalid":
            yield Untested("invalid", " ".join(run.reasons))

    def learn(self, trial: Trial, run: Run) -> None:
        if trial.outcome == "known":
            shown = known_bugs_shown(run).values()
            self.yet_to_show = [known_bug for known_bug in self.yet_to_show if known_bug not in shown]
        if not self.deciding or WORST_LAST.index(trial.outcome) > WORST_LAST.index(outcome_of(self.deciding)):
            self.deciding = run
        if run is self.deciding or trial.outcome != "pass" or not self._prunes:
            self.job.keep(run)
        else:
            trial.dir = None


class Tally(Search):
    """The runs of one case. Call `run` to make them, or pass several tallies to `engine.explore`.

    With `prune`, the folders of passing runs are deleted, apart from the first one.
    """

    def __init__(
        self,
        case: Case,
        runs: int | None = None,
        seed: int | None = None,
        *,
        jobs: int = 1,
        prune: bool = True,
        survey: bool = False,
    ) -> None:
        self.case, self.planned = case, runs or case.scenario.repeat
        case.is_single = self.planned == 1
        job = _RepeatedJob(case, choose_seed(seed, case.scenario.seed))
        self._repeat = Repeat(job, self.planned, prune=prune, survey=survey)
        super().__init__(job, [self._repeat], Budget(errors_in_a_row=math.inf, runs_to_confirm=0), jobs=jobs)

    @property
    def is_finished(self) -> bool:
        return self.counts.total() == self.planned

    @property
    def deciding(self) -> Run:
        """The first of the worst runs, which the report shows."""
        assert self._repeat.deciding, "there has been no run"
        return self._repeat.deciding

    @property
    def outcome(self) -> Outcome:
        outcome = outcome_of(self.deciding)
        return "fixed" if outcome in ("pass", "known") and self._repeat.yet_to_show else outcome
