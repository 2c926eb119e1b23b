"""Makes a planner of one module in `questions`, and keeps track of what that question has left to try."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from faultlab.audit import accepting, lines, questions, symptoms
from faultlab.audit.job import AuditedJob
from faultlab.audit.profile import FAULT_FREE
from faultlab.audit.questions import CLEAN
from faultlab.checks.file_blame import TORN_CHECKPOINT
from faultlab.findings import Untested
from faultlab.runner.case import drop_workdir
from faultlab.runner.redaction import trim_output
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.search.engine import Planner
from faultlab.search.experiments import COLD_RUN, Bug, Experiment, Priority, Symptom, Trial

# After this many, a question's likeliest experiments lose their place, or a checkpoint of many files would
# keep all other questions waiting.
_MOST_LIKELIEST = 3
_NOT_ATOMIC = (TORN_CHECKPOINT, "checkpoint-lost")
NOTHING_TO_ACT_ON = {"fault-not-fired", "fault-without-effect"}  # `Experiment.may_not_fire` excuses these.


class Question(Planner):
    job: AuditedJob

    def __init__(self, job: AuditedJob, name: str, *, is_asked: bool) -> None:
        super().__init__(job)
        self.name, self.is_asked = name, is_asked
        self.experiments: list[Experiment] | None = None  # This is None until the question has been planned.
        self.trials: list[Trial] = []
        self._tried: set[Experiment] = set()
        self._failed_families: set[Hashable] = set()
        self._fired: dict[Experiment, list[Experiment]] = {}  # These are the parts that took place, in order.
        self.cannot_pass: Untested | None = None
        self._module = questions.module_of(name)

    def plan(self) -> Iterator[Experiment]:
        profile, blocker = self.job.learned, self.job.blocker
        cold = self.job.profiling_runs.get(COLD_RUN)
        has_failed = (profile and blocker and profile.run.findings) or (cold and symptoms.is_fatal(cold))
        if self.name == CLEAN and has_failed:
            self.is_asked = True  # A job that fails with no fault is reported, whatever the user has asked.
        if not (profile and self.is_asked) or (blocker and self.name != CLEAN):
            return
        results = list(self._module.plan(profile))
        self.cannot_pass = next((result for result in results if isinstance(result, Untested)), None)
        experiments = _in_order([result for result in results if isinstance(result, Experiment)])
        self.planned = sum(e.is_required and e not in self.job.profiling_runs for e in experiments)
        if self.name == CLEAN:
            experiments += [*([COLD_RUN] if cold else []), *self.job.runs_left()]
        self.experiments = experiments
        yield from experiments

    def judge(self, experiment: Experiment, run: Run) -> Iterator[Symptom | Untested]:
        """Ignore a run that failed after a refusal. If no fault fired, the job notes a failure for `clean`.

        A second fault may not fire because the first has broken the job, so one fault is enough to judge.
        """
        assert self.job.learned
        if not self.is_asked:
            return
        has_fired = any(launch.firings for launch in run.history.launches)
        if (has_fired or not experiment.faults or self.name == CLEAN) and not run.refusal:
            for result in self._module.judge(self.job.learned, run):
                yield (
                    result if isinstance(result, Untested) else lines.with_line(self.job.learned, run, result)
                )
        gaps = self.job.gaps_in(run)
        yield from (g for g in gaps if not (experiment.parts and has_fired and g.code in NOTHING_TO_ACT_ON))

    def simpler(self, experiment: Experiment) -> Iterable[Experiment]:
        """Of several holds in one run, try the last that has fired, and then each half."""
        if not (parts := experiment.parts):
            return super().simpler(experiment)
        halves = parts[len(parts) // 2 :], parts[: len(parts) // 2]
        return map(Experiment.combining, filter(None, (self._fired.get(experiment, [])[-1:], *halves)))

    def follow_ups(self, trial: Trial, run: Run) -> list[Experiment]:
        """Add the question's own follow-ups, and the holds that a failed run of several has not reached."""
        fired = self._fired.get(trial.experiment, [])
        rest = [part for part in trial.experiment.parts if part not in fired]
        found = [Experiment.combining(rest)] if fired and rest and trial.outcome == "fail" else []
        if self.job.learned and (own := getattr(self._module, "follow_ups", None)) and not run.refusal:
            found += own(self.job.learned, trial.experiment, run)
        if found:
            self.experiments = [*(self.experiments or ()), *found]
            self.planned += len(found)
        return found

    def fits(self, symptom: Symptom) -> bool:
        """A failure with no fault belongs to `clean`, and a bad relaunch to `resume`, whatever ended the job.

        Of the ways in which one race can end, a half-written file says the most.
        """
        check = symptom.findings[0].check if symptom.findings else None
        if self.name == CLEAN:
            return check != "resume"
        return check == self.name or (self.name == "race" and symptom.code == TORN_CHECKPOINT)

    def learn(self, trial: Trial, run: Run) -> None:
        self.job.keep(run)  # The audit's page links to every run.
        if (parts := trial.experiment.parts) and run.history.launches:
            self._fired[trial.experiment] = [parts[each.index] for each in run.history.launches[0].firings]
        self.add(trial)

    def add(self, trial: Trial) -> None:
        """Count a trial towards the answer. Its run may have been made by another process."""
        self._tried.add(trial.experiment)
        # An accepted bug settles nothing, since the family's other members may show another.
        failures = (bug for bug in trial.bugs if bug.is_failure and not self.job.entry_accepting(bug.symptom))
        if any(bug.symptom.public_code in _NOT_ATOMIC for bug in failures):
            self._failed_families.add(trial.experiment.family)
        if self.name != CLEAN:
            self.trials.append(trial)

    def dispose(self, run: Run) -> None:
        drop_workdir(run)
        trim_output(run.scenario, run.history)

    def reproducer(self, bug: Bug) -> Scenario:
        scenario = symptoms.reproducer(bug.run, bug.symptom)
        return accepting.carried_into(scenario, self.job.as_written.audit.accept, bug.symptom)

    def notes(self) -> list[str]:
        """If `--only` leaves out `clean`, still mention what the fault-free runs have shown."""
        if self.name != CLEAN or self.is_asked:
            return []
        runs = filter(None, map(self.job.profiling_runs.get, (FAULT_FREE, COLD_RUN)))
        return [
            f"`clean` was not asked, and would fail: {f.message}" for run in runs for f in run.findings[:1]
        ]

    def untried(self) -> int:
        """Count the required experiments that have not been run."""
        untried = set(self.experiments or ()) - self._tried
        return sum(_points_of(each) for each in untried if each.is_required and not self.is_settled(each))

    def is_settled(self, experiment: Experiment) -> bool:
        """Return whether an experiment would only show again that its save is not atomic."""
        return experiment.family is not None and experiment.family in self._failed_families


def _in_order(experiments: list[Experiment]) -> list[Experiment]:
    """Sort by priority. Of experiments with the same faults, keep only the most urgent."""
    distinct: dict[object, Experiment] = {}
    for experiment in sorted(experiments, key=lambda experiment: experiment.priority):
        distinct.setdefault(experiment.identity, experiment)
    return [
        replace(experiment, priority=Priority.EVERY_POINT)
        if experiment.priority == Priority.LIKELIEST and index >= _MOST_LIKELIEST
        else experiment
        for index, experiment in enumerate(distinct.values())
    ]


def _points_of(experiment: Experiment) -> int:
    return len(experiment.parts) or 1
