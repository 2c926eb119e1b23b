"""Lets several processes, which may be on several hosts, make the runs of one question.

One process owns the question, and gives the only answer. Others join it as spare workers:

1. Each profiles the job for itself, and makes its own plan. The plans may differ, since they depend on
   timing and on what the job wrote. So an experiment is known by its scenario, and not by its position.
2. The owner offers its required experiments. Each process claims one just before it would run it.
3. A spare worker sends back a `Share`: the outcome of each run, and what the run showed.
4. The owner adopts those outcomes. It runs an experiment itself if that has shown a bug which is new to the
   owner, if further experiments follow from it, or if its outcome never came.

The owner thus accounts for each experiment of its own plan, and it alone groups, shrinks and confirms bugs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, TypedDict

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.audit.planner import Question
from faultlab.audit.questions import CLEAN
from faultlab.findings import Routine, Untested
from faultlab.runner.result import Run
from faultlab.scenario import dump
from faultlab.search.engine import Planner
from faultlab.search.experiments import Bug, Experiment, Outcome, Trial


class SharedBug(TypedDict):
    signature: str
    cause: str | None
    accepted_by: int | None  # This is a position in the scenario's `audit.accept`.
    is_failure: bool
    message: str
    reproducer: str


class SharedTrial(TypedDict):
    outcome: Outcome
    untested: tuple[str, str] | None
    dir: str | None
    bugs: list[int]  # These are positions in the share's `bugs`.


class Share(TypedDict):
    """What one spare worker has done. It is plain data, and its paths are those of `Team.export_path`."""

    worker: str
    trials: dict[str, SharedTrial]  # The keys are those that the worker has claimed.
    bugs: list[SharedBug]
    errors: list[str]
    warnings: list[str]


class Team(Protocol):
    """The way to the other processes that work on one question."""

    name: str  # This is the name of this process.
    root: str  # This is the project's folder, which may differ between hosts.

    def invite(self, job: AuditedJob) -> None:
        """Let spare workers join, and begin to profile the job."""

    def offer(self, keys: list[str]) -> None: ...

    def claim(self, key: str) -> bool:
        """Return whether the experiment was offered, and nobody else has claimed it."""

    def collect(self) -> list[Share]:
        """Withdraw the offer, and wait until each spare worker has sent its share or has ended."""

    def export_path(self, path: Path) -> str:
        """Return a name for a path below the folder of runs, which `import_path` understands anywhere."""

    def import_path(self, name: str) -> Path: ...


class _TeamAudit(Audit):
    def __init__(self, job: AuditedJob, question: str, team: Team, **options: Any) -> None:
        super().__init__(job, only=[question], **options)
        self._team, self._question = team, self._questions[question]

    def _key_of(self, experiment: Experiment) -> str:
        """Return a value that is equal in two processes if they would make the same run.

        The time limit is left out, because each process derives it from its own profile.
        """
        text = dump(self.job.scenario_for(experiment).replace(time_limit=1))
        return hashlib.sha256(text.replace(self._team.root, "").encode(errors="replace")).hexdigest()


class OwnedAudit(_TeamAudit):
    """The audit of one question, in the process that answers it."""

    def __init__(self, job: AuditedJob, question: str, team: Team, **options: Any) -> None:
        super().__init__(job, question, team, **options)
        self._shares: list[Share] = []
        self._adopted = 0

    @property
    def runs(self) -> int:
        return super().runs + self._adopted

    def untested(self) -> list[Untested]:
        return super().untested() + [Untested("failed-elsewhere", line) for line in self._failed_elsewhere()]

    def notes(self) -> list[str]:
        made = (f"{share['worker']} made {len(share['trials'])}" for share in self._shares if share["trials"])
        return super().notes() + ([Routine(f"of the runs, {listed}")] if (listed := ", ".join(made)) else [])

    def warnings(self) -> list[str]:
        others = (warning for share in self._shares for warning in share["warnings"])
        return list(dict.fromkeys([*super().warnings(), *others, *self._seen_only_elsewhere(failures=False)]))

    def experiments(self) -> Iterator[tuple[Planner, Experiment]]:
        keys: dict[Experiment, str] | None = None
        left_to_others: list[Experiment] = []
        for planner, experiment in super().experiments():
            if keys is None:  # The question has been planned by now.
                keys = self._offer()
            if experiment in keys and not self._team.claim(keys[experiment]):
                left_to_others.append(experiment)
            else:
                yield planner, experiment
        self._shares = self._team.collect()
        made = {key: share for share in self._shares for key in share["trials"]}
        for experiment, key in (keys or {}).items():
            is_owed = key in made or experiment in left_to_others
            if is_owed and not (key in made and self._adopt(experiment, made[key], key)):
                yield self._question, experiment

    def _profile(self) -> None:
        self.job.make_profile()
        profile = self.job.learned
        # If the job saves in a folder that all runs share, no two of its runs may overlap.
        if profile and not (self.job.blocker or profile.saved_outside or self._question.name == CLEAN):
            self._team.invite(self.job)
        super()._profile()

    def _offer(self) -> dict[Experiment, str]:
        """Offer all runs but the first, which the owner is about to make. Return their keys."""
        planned = (each for each in self._question.experiments or () if each not in self.job.profiling_runs)
        required = [each for each in planned if each.is_required and self._question.name != CLEAN]
        keys = {experiment: self._key_of(experiment) for experiment in required[1:]}
        self._team.offer(list(keys.values()))
        return keys

    def _adopt(self, experiment: Experiment, share: Share, key: str) -> bool:
        """Record another process's run of an experiment. Return False if it must be run here."""
        shared = share["trials"][key]
        bugs = [bug for index in shared["bugs"] if (bug := self._bug_like(share["bugs"][index]))]
        if len(bugs) < len(shared["bugs"]):
            return False
        for bug in bugs:
            bug.seen += 1
        folder = self._team.import_path(shared["dir"]) if shared["dir"] else None
        untested = Untested(*shared["untested"]) if shared["untested"] else None
        trial = Trial(self._question.name, experiment, shared["outcome"], folder, bugs, untested)
        self._question.add(trial)
        self.trials += [trial] if experiment.target else []
        self.counts[trial.outcome] += 1
        self._adopted += 1
        return True

    def _bug_like(self, shared: SharedBug) -> Bug | None:
        """Return the bug of this audit that has the same signature or cause, and is at least as severe."""
        index = shared["accepted_by"]
        entry = None if index is None else self.job.as_written.audit.accept[index]
        of_its_kind = (bug for bug in self._bugs if self._kinds[bug] == entry)
        same_cause = (bug for bug in of_its_kind if shared["cause"] and _cause_of(bug) == shared["cause"])
        bug = self._by_signature.get((shared["signature"], entry)) or next(same_cause, None)
        return bug if bug and bug.is_failure >= shared["is_failure"] else None

    def _seen_only_elsewhere(self, *, failures: bool) -> list[str]:
        return [
            f"{share['worker']} found a {'failure' if failures else 'warning'} that {self._team.name} did "
            f"not see: {bug['message']}; reproducer: {self._team.import_path(bug['reproducer'])}"
            for share in self._shares
            for bug in share["bugs"]
            if (bug["is_failure"] and bug["accepted_by"] is None) == failures and not self._bug_like(bug)
        ]

    def _failed_elsewhere(self) -> list[str]:
        broken = (f"faultlab broke on {s['worker']}: {error}" for s in self._shares for error in s["errors"])
        return [*self._seen_only_elsewhere(failures=True), *broken]

    def _gaps(self, question: Question) -> tuple[str, ...]:
        has_failed = question is self._question and self._failed_elsewhere()
        return (*super()._gaps(question), *(["a run on another worker did not pass"] if has_failed else []))


class SpareAudit(_TeamAudit):
    """Makes some of the runs of a question that another process owns."""

    def __init__(self, job: AuditedJob, question: str, team: Team) -> None:
        super().__init__(job, question, team)
        self._keys: dict[Experiment, str] = {}
        self._trials: dict[str, Trial] = {}

    def experiments(self) -> Iterator[tuple[Planner, Experiment]]:
        for planner, experiment in super().experiments():
            if planner is not self._question:
                if experiment in self.job.profiling_runs:  # It has failed with no fault.
                    yield planner, experiment
            elif self._team.claim(key := self._key_of(experiment)):
                self._keys[experiment] = key
                yield planner, experiment

    def record(self, planner: Planner, experiment: Experiment, run: Run) -> Trial:
        """If further experiments follow from a run, leave both it and them to the owner."""
        trial = super().record(planner, experiment, run)
        if experiment in self._keys and not self._follow_ups:
            self._trials[self._keys[experiment]] = trial
        self._follow_ups.clear()
        return trial

    def share(self) -> Share:
        bugs, export = self.bugs, self._team.export_path
        trials = {
            key: SharedTrial(
                outcome=trial.outcome,
                untested=(trial.untested.code, trial.untested.message) if trial.untested else None,
                dir=export(trial.dir) if trial.dir else None,
                bugs=[bugs.index(bug) for bug in trial.bugs],
            )
            for key, trial in self._trials.items()
        }
        entries = self.job.as_written.audit.accept
        shared_bugs = [
            SharedBug(
                signature=bug.symptom.signature,
                cause=_cause_of(bug),
                accepted_by=entries.index(entry) if (entry := self._kinds[bug]) else None,
                is_failure=bug.is_failure,
                message=bug.symptom.message,
                reproducer=export(bug.reproducer),
            )
            for bug in bugs
        ]
        name, blocker = self._team.name, self.job.blocker
        warnings = self.warnings() + ([f"{name} made none of the runs: {blocker.message}"] if blocker else [])
        return Share(worker=name, trials=trials, bugs=shared_bugs, errors=self.errors, warnings=warnings)


def _cause_of(bug: Bug) -> str | None:
    return str(bug.symptom.cause) if bug.symptom.cause else None
