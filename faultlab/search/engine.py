"""The search engine. Repeats, sweeps, hunts, audits and the flake hunter all use this one loop.

1. **Profile.** The job runs the program without faults, once from a cold start, and settles how to run it.
2. **Plan.** Each planner proposes experiments. They are merged by priority, and the planners take turns.
3. **Run.** Several experiments run at a time, for as long as the budget lasts.
4. **Judge.** The planner reads each run once. Symptoms that have the same signature, or the same code and
   line to change, become one bug. A new bug gets its reproducer at once.
5. **Confirm.** Each failure is shrunk, repeated, and tried from a cold start. Failures that were found
   in one run share those runs.

Experiments are taken from a planner only when a worker is free, so a plan can depend on earlier runs. Only
the runs themselves happen in other threads.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from faultlab.findings import Untested
from faultlab.grouping import grouped
from faultlab.harness.processes import process_tree
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.masking import dump_masked
from faultlab.search.confirming import Confirmation
from faultlab.search.experiments import (
    RUNS_FOR_A_RATE,
    Bug,
    Experiment,
    Outcome,
    Priority,
    Symptom,
    Trial,
    outcome_of,
)
from faultlab.search.job import MOST_EXAMPLES, Job

T = TypeVar("T")
S = TypeVar("S", bound="Search")

_MOST_CONFIRMED = 10  # Each confirmation costs a cold start, and nobody fixes more bugs than this at once.
_LONG_HANG_S = 45.0  # A hang that takes this much real time to show is not repeated.
_FEWEST_REPEATS, _MOST_REPEATS = 10, 50  # These bound the `repeat` of an unreliable reproducer.
# Each cold start draws new hash seeds, and two ranks agree on the order of two names in every other run.
_REPEATS_WITH_NEW_SEEDS = 5


class Planner:
    """Chooses the experiments of a search, and judges their runs. Only `plan` and `judge` are required."""

    name = ""
    planned = 0  # This is the number of required experiments, if the planner knows it.

    def __init__(self, job: Job) -> None:
        self.job = job

    def plan(self) -> Iterator[Experiment]:
        """Yield experiments in order of priority. The job has been profiled."""
        raise NotImplementedError

    def judge(self, experiment: Experiment, run: Run) -> Iterable[Symptom | Untested]:
        """Yield what is wrong in the run, or why it proves nothing. This must have no side effects."""
        raise NotImplementedError

    def fits(self, symptom: Symptom) -> bool:
        """Return whether a bug with this symptom belongs here, even if an earlier planner shows it too."""
        return False

    def learn(self, trial: Trial, run: Run) -> None:
        """Take note of a judged run."""

    def follow_ups(self, trial: Trial, run: Run) -> Iterable[Experiment]:
        """Return the experiments that could be planned only from this run."""
        return ()

    def dispose(self, run: Run) -> None:
        """Free the disk space of a run that represents no bug."""
        self.job.discard(run)

    def simpler(self, experiment: Experiment) -> Iterable[Experiment]:
        """Yield the experiments to which this one might be shrunk, the simplest first."""
        return (fewer for fewer in experiment.with_one_fault_fewer() if fewer.faults)

    def reproducer(self, bug: Bug) -> Scenario:
        return bug.run.scenario

    def remember(self, bug: Bug) -> None:
        """Store a bug for later searches. This is called when it is found, and again when it is shrunk."""

    def untested(self) -> Iterable[Untested]:
        """Yield what keeps the search from passing, apart from its bugs."""
        return ()

    def notes(self) -> list[str]:
        return []

    def warnings(self) -> list[str]:
        return []


@dataclass(frozen=True)
class Budget:
    """Says when a search starts no more experiments. Shrinking and confirming come on top."""

    seconds: float = math.inf
    depth_seconds: float = math.inf  # Experiments that are not required end after this time.
    runs: float = math.inf
    includes_profiling: bool = False  # Otherwise the time counts from the first experiment.
    errors_in_a_row: float = 10  # If faultlab breaks in this many runs, it will break in the rest too.
    runs_to_confirm: int = RUNS_FOR_A_RATE  # This includes the first run. With 0, nothing is confirmed.
    cold_launches_to_confirm: float = math.inf  # After this many, further failures are only repeated warm.
    hits_to_shrink: int | None = None  # This is `hits_in_a_row` of `Confirmation.shrink`.

    def seconds_for(self, experiment: Experiment) -> float:
        return self.seconds if experiment.is_required else min(self.seconds, self.depth_seconds)


class Search:
    """One search of one job. What it has found can be read at any moment, as after an interruption.

    Reproducers are written into `folder`, if one is given.
    """

    def __init__(
        self,
        job: Job,
        planners: Sequence[Planner],
        budget: Budget,
        *,
        jobs: int = 1,
        folder: Path | None = None,
    ) -> None:
        self.job, self.planners, self.name = job, planners, job.scenario.name
        self.counts: Counter[Outcome] = Counter()  # This leaves out profiling and confirming.
        self.trials: list[Trial] = []  # Only experiments that have a target on the map are kept.
        self.invalid_runs: list[str] = []  # These describe the first few runs that proved nothing.
        self.interrupted = False
        self.seconds = 0.0
        # After each run, this is told what is being done, and which share of that is done.
        self.on_progress: Callable[[str, float | None], object] = lambda *_: None
        self.on_bug: Callable[[Bug], object] = lambda _: None
        self.on_trial: Callable[[Trial, Run], object] = lambda *_: None
        self._budget, self._jobs, self._folder = budget, jobs, folder
        self._planned: Iterator[tuple[Planner, Experiment]] | None = None
        self._follow_ups: deque[tuple[Planner, Experiment]] = deque()
        self._bugs: list[Bug] = []
        self._by_signature: dict[tuple[str, Hashable], Bug] = {}  # See `_key`.
        self._kinds: dict[Bug, Hashable] = {}
        self._budget_from_s: float | None = None
        self._required_done = self._errors_in_a_row = 0
        self._runs_before, self._errors_before = job.runs, len(job.errors)  # Searches may share a job.

    @property
    def folder(self) -> Path:
        assert self._folder, "this search writes no files of its own"
        return self._folder

    @property
    def bugs(self) -> list[Bug]:
        """The bugs so far: failures before warnings, and then in the order of the planners."""
        names = [planner.name for planner in self.planners]
        return sorted(self._bugs, key=lambda bug: (not bug.is_failure, names.index(bug.planner)))

    @property
    def runs(self) -> int:
        """The number of runs so far, including those for profiling and confirming."""
        return self.job.runs - self._runs_before

    @property
    def errors(self) -> list[str]:
        return self.job.errors[self._errors_before :]

    @property
    def outcome(self) -> Outcome:
        if self.errors:
            return "error"
        if any(bug.is_failure for bug in self._bugs):
            return "fail"
        if self.job.blocker and self.job.blocker.code == "skip":
            return "skip"
        has_proved_something = self.counts["pass"] or self.counts["known"]
        return "pass" if has_proved_something and not self.untested() else "invalid"

    def untested(self) -> list[Untested]:
        """Return the reasons why the search is incomplete."""
        reasons = self.job.untested()
        reasons += [reason for planner in self.planners for reason in planner.untested()]
        if self._has_given_up:
            message = f"the search stopped, as faultlab broke in {self._errors_in_a_row} runs in a row"
            reasons.append(Untested("errors", message))
        if self.interrupted:
            reasons.append(Untested("interrupted", "interrupted; this is what was found so far"))
        return reasons

    def notes(self) -> list[str]:
        notes = self.job.notes() + (self.job.ports.notes() if self._jobs > 1 else [])
        return notes + [note for planner in self.planners for note in planner.notes()]

    def warnings(self) -> list[str]:
        """Return what a report must show in full, such as what the sandbox has refused."""
        return self.job.case.warnings() + [line for planner in self.planners for line in planner.warnings()]

    def run(self, *, confirm: bool = True) -> None:
        """Go through all phases. This raises only KeyboardInterrupt, or OSError if it cannot write files."""
        started_s = time.monotonic()
        if self._budget.includes_profiling:
            self._budget_from_s = started_s
        try:
            self.on_progress("the fault-free runs", None)
            self._profile()
            self._explore()
            while self._follow_ups:  # These came from the last runs.
                self._explore()
            if confirm and self._budget.runs_to_confirm and not self.job.blocker:
                self._confirm()
        except KeyboardInterrupt:
            self.interrupted = True
            raise
        finally:
            self.job.finish()
            self.seconds = time.monotonic() - started_s

    def _profile(self) -> None:
        self.job.profile(self._jobs)

    def _explore(self) -> None:
        with contextlib.closing(explore([self], self.job.runs_at_once(self._jobs))) as trials:
            for _, trial, _ in trials:
                self._show_progress(trial.experiment)

    def to_run(self) -> Iterator[tuple[Planner, Experiment]]:
        """Yield the experiments that have not been begun. One that follows up on a run goes first."""
        self._planned = self._planned or self.experiments()
        while entry := self._follow_ups.popleft() if self._follow_ups else next(self._planned, None):
            yield entry

    def experiments(self) -> Iterator[tuple[Planner, Experiment]]:
        """Yield the experiments of all planners in the order in which they run, while the budget lasts."""
        merged = heapq.merge(*map(_in_turns, self.planners), key=lambda entry: entry[0])
        begun = 0
        for _, planner, experiment in merged:
            if experiment not in self.job.profiling_runs:
                has_time = self._elapsed_s() < self._budget.seconds_for(experiment)
                if not has_time or begun >= self._budget.runs or self._has_given_up:
                    return
                begun += 1
            yield planner, experiment

    def run_of(self, experiment: Experiment) -> Run:
        """Run an experiment, unless profiling has already done so. Any thread may call this."""
        return self.job.profiling_runs.get(experiment) or self.job.run(experiment)

    def record(self, planner: Planner, experiment: Experiment, run: Run) -> Trial:
        """Have the planner judge a run, and add the result to the search."""
        results = list(planner.judge(experiment, run))
        symptoms = [result for result in results if isinstance(result, Symptom)]
        if experiment.own_hash_seeds:
            symptoms = list(map(self.job.explained, symptoms))
        untested = next((result for result in results if isinstance(result, Untested)), None)
        bugs = self._add_bugs(planner, symptoms, experiment, run)
        outcome = _outcome(run, symptoms, untested)
        trial = Trial(planner.name, experiment, outcome, run.dir, bugs, untested)
        if experiment.target:
            self.trials.append(trial)
        if experiment not in self.job.profiling_runs:
            self._count(trial, run)
        planner.learn(trial, run)
        for follow_up in planner.follow_ups(trial, run):
            if self._elapsed_s() < self._budget.seconds:
                self._follow_ups.append((planner, follow_up))
        self._dispose_if_unused(planner, run)
        if bugs or not any(bug.run is run for bug in self._bugs):  # Two planners may judge one run.
            self.on_trial(trial, run)
        return trial

    @property
    def _has_given_up(self) -> bool:
        return self._errors_in_a_row >= self._budget.errors_in_a_row

    def _elapsed_s(self) -> float:
        if self._budget_from_s is None:
            self._budget_from_s = time.monotonic()
        return time.monotonic() - self._budget_from_s

    def _count(self, trial: Trial, run: Run) -> None:
        self.counts[trial.outcome] += 1
        self._required_done += trial.experiment.is_required
        if not self._has_given_up:
            self._errors_in_a_row = self._errors_in_a_row + 1 if trial.outcome == "error" else 0
        if trial.outcome == "invalid" and trial.untested and len(self.invalid_runs) < MOST_EXAMPLES:
            self.invalid_runs.append(f"{trial.untested.message} ({run.dir})")
            self.job.keep(run)

    def _dispose_if_unused(self, planner: Planner, run: Run) -> None:
        in_use = [*self.job.profiling_runs.values(), *(bug.run for bug in self._bugs)]
        if run not in in_use:
            planner.dispose(run)

    def _show_progress(self, experiment: Experiment) -> None:
        planned = sum(planner.planned for planner in self.planners)
        if experiment.is_required and planned:
            self.on_progress("trying each point", min(1.0, self._required_done / planned))
        elif experiment not in self.job.profiling_runs:
            by_time = self._elapsed_s() / self._budget.seconds_for(experiment)
            by_runs = self.counts.total() / self._budget.runs
            self.on_progress("trying more faults", min(1.0, max(by_time, by_runs)))

    def _planner_of(self, bug: Bug) -> Planner:
        return next(planner for planner in self.planners if planner.name == bug.planner)

    def _precedence(self, planner: Planner, symptom: Symptom) -> tuple[bool, bool, int, bool]:
        """Return a key by which the symptom that best represents a bug sorts first."""
        position = self.planners.index(planner)
        return symptom.severity != "failure", not planner.fits(symptom), position, symptom.hint is None

    def _kind_of(self, symptom: Symptom) -> Hashable:
        """Return a value that must be equal for two symptoms if they are to be one bug."""
        return None

    def _key(self, symptom: Symptom) -> tuple[str, Hashable]:
        return symptom.signature, self._kind_of(symptom)

    def _add_bugs(
        self, planner: Planner, symptoms: Sequence[Symptom], experiment: Experiment, run: Run
    ) -> list[Bug]:
        """Count the symptoms of one run, and return their bugs.

        A symptom joins the bug that has its signature, or else one that has its cause. But what one run shows
        side by side stays apart, as when one line of a program forgets to save two things.
        """
        distinct: dict[tuple[str, Hashable], Symptom] = {}
        for symptom in sorted(symptoms, key=lambda symptom: symptom.severity != "failure"):
            distinct.setdefault(self._key(symptom), symptom)
        known = {key: self._by_signature.get(key) for key in distinct}
        bugs: list[Bug] = []
        for key, symptom in distinct.items():
            of_its_kind = (bug for bug in self._bugs if self._kinds[bug] == key[1])
            others = (bug for bug in of_its_kind if bug not in (*bugs, *known.values()))
            alike = (bug for bug in others if symptom.cause and bug.symptom.cause == symptom.cause)
            bugs.append(self._add_bug(known[key] or next(alike, None), planner, symptom, experiment, run))
        return list(dict.fromkeys(bugs))

    def _add_bug(
        self, bug: Bug | None, planner: Planner, symptom: Symptom, experiment: Experiment, run: Run
    ) -> Bug:
        """Add a symptom to its bug, or make a new one. The order in which runs end does not decide whose."""
        if bug is None:
            bug = Bug(len(self._bugs) + 1, planner.name, symptom, experiment, run)
            self._kinds[bug] = self._kind_of(symptom)
            self._bugs.append(bug)
            is_news = True
        else:
            bug.seen += 1
            if self._precedence(planner, symptom) >= self._precedence(self._planner_of(bug), bug.symptom):
                return bug
            is_news = symptom.severity != bug.symptom.severity
            replaced = bug.run
            bug.planner, bug.symptom, bug.experiment, bug.run = planner.name, symptom, experiment, run
            self._dispose_if_unused(planner, replaced)
        self._by_signature[self._key(symptom)] = bug
        if is_news and self._folder:
            paths = (self._folder / f"{symptom.severity}-{number}.yaml" for number in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            bug.reproducer = bug.reproducer.rename(path) if bug.seen > 1 else path
        self._write_reproducer(bug)
        planner.remember(bug)
        if is_news:
            self.on_bug(bug)
        return bug

    def _bugs_to_confirm(self) -> list[Bug]:
        return [bug for bug in self.bugs if bug.is_failure]

    def _confirm(self) -> None:
        failures = self._bugs_to_confirm()[:_MOST_CONFIRMED]
        confirmations = [self._shrink(bug) for bug in failures if not _hangs_for_long(bug.run)]
        most_runs = self._budget.runs_to_confirm
        together = grouped(confirmations, lambda confirmation: confirmation.bug.run)

        def tasks() -> Iterator[Callable[[], list[Bug]]]:
            launches = 0
            for first, *others in together:  # The cold runs take longest, so they begin first.
                run = first.bug.run
                if run.scenario.start_method == "warm" and launches < self._budget.cold_launches_to_confirm:
                    launches += len(run.history.launches)
                    yield functools.partial(first.try_cold, others)
            for first, *others in together:
                for _ in first.bug.rate.further_runs(most_runs):
                    yield functools.partial(first.repeat, others)

        with contextlib.closing(as_finished(tasks(), self.job.runs_at_once(self._jobs))) as confirmed:
            for done, bugs in enumerate(confirmed, 1):
                for bug in bugs:
                    self._write_reproducer(bug)
                self.on_progress("confirming", done / (most_runs * len(together)))

    def _shrink(self, bug: Bug) -> Confirmation:
        planner, signature, found_in = self._planner_of(bug), bug.symptom.signature, bug.run
        confirmation = Confirmation(self.job, bug, functools.partial(_shows, planner, signature))
        try:
            on_run = functools.partial(self.on_progress, "shrinking", None)
            confirmation.shrink(planner.simpler, on_run, hits_in_a_row=self._budget.hits_to_shrink)
        finally:
            if bug.run is not found_in:
                results = planner.judge(bug.experiment, bug.run)
                bug.symptom = replace(_failures_with(signature, results)[0], signature=signature)
                self._publish(bug)
                planner.remember(bug)
        return confirmation

    def _publish(self, bug: Bug) -> None:
        """Write the reproducer of a bug whose run was not a planned one, and pass that run to `on_trial`."""
        self._write_reproducer(bug)
        self.on_trial(Trial(bug.planner, bug.experiment, "fail", bug.run.dir, [bug], None), bug.run)

    def _write_reproducer(self, bug: Bug) -> None:
        if not self._folder:
            return
        scenario = self._planner_of(bug).reproducer(bug)
        keys: dict[str, Any] = {"seed": bug.run.seed, "repeat": None, "description": None, "tags": None}
        keys["audit"] = None
        if not bug.rate.always_failed:  # It is repeated often enough to fail 19 times in 20.
            needed = math.log(0.05) / math.log(1 - (bug.rate.failures + 0.5) / (bug.rate.runs + 1))
            keys["repeat"] = min(_MOST_REPEATS, max(_FEWEST_REPEATS, math.ceil(needed)))
        elif bug.experiment.own_hash_seeds:
            keys["repeat"] = _REPEATS_WITH_NEW_SEEDS
        if scenario.run or scenario.command:  # For a marked test, empty keys override those of the marker.
            keys |= {} if scenario.faults else {"faults": None}
            keys |= {} if scenario.expect.model_fields_set else {"expect": None}
        if bug.cold is False:  # By default, a single run of a command starts cold.
            keys["start_method"] = "warm"
        remarks = (bug.symptom.message, f"Reproducer: {bug.describe_confirmation()}")
        text = dump_masked(scenario.replace(**keys), remarks, movable_from=self._folder)
        bug.reproducer.write_text(text, "utf-8")


def explore(searches: Sequence[S], jobs: int) -> Generator[tuple[S, Trial, Run], None, None]:
    """Run and judge the experiments of one search after another, up to `jobs` at a time."""

    def run(search: S, planner: Planner, experiment: Experiment) -> tuple[S, Planner, Experiment, Run]:
        return search, planner, experiment, search.run_of(experiment)

    tasks = (functools.partial(run, search, *planned) for search in searches for planned in search.to_run())
    with contextlib.closing(as_finished(tasks, jobs)) as results:
        for search, planner, experiment, finished in results:
            yield search, search.record(planner, experiment, finished), finished


def as_finished(tasks: Iterable[Callable[[], T]], jobs: int) -> Generator[T, None, None]:
    """Run up to `jobs` tasks at a time, and yield their results. Closing this ends the runs in progress.

    Threads are enough here, because they only wait for other processes.
    """
    if jobs <= 1:
        yield from (task() for task in tasks)
        return
    waiting = iter(tasks)
    running: set[Future[T]] = set()
    with ThreadPoolExecutor(jobs, "faultlab") as executor:
        try:
            while True:
                for task in itertools.islice(waiting, jobs - len(running)):
                    running.add(executor.submit(task))
                if not running:
                    return
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in finished)
        finally:
            while running:  # One interruption is not enough, as a task may be just about to start its run.
                process_tree.interrupt_all()
                running = wait(running, timeout=0.1).not_done


def _in_turns(planner: Planner) -> Iterator[tuple[tuple[Priority, int], Planner, Experiment]]:
    """Add a sort key by which the planners take turns, so that each finds its first bug early."""
    turns: Counter[bool] = Counter()
    for experiment in planner.plan():
        yield (experiment.priority, turns[experiment.is_required]), planner, experiment
        turns[experiment.is_required] += 1


def _outcome(run: Run, symptoms: Iterable[Symptom], untested: Untested | None) -> Outcome:
    if run.verdict in ("error", "skip"):
        return run.verdict
    if any(symptom.severity == "failure" for symptom in symptoms):
        return "fail"
    if untested:
        return "invalid"
    return "known" if outcome_of(run) == "known" else "pass"


def _shows(planner: Planner, signature: str, experiment: Experiment, run: Run) -> bool | None:
    results = list(planner.judge(experiment, run))
    if _failures_with(signature, results):
        return True
    return None if any(isinstance(result, Untested) for result in results) else False


def _failures_with(signature: str, results: Iterable[Symptom | Untested]) -> list[Symptom]:
    """A warning does not count, or shrinking could turn a failure into one."""
    symptoms = (result for result in results if isinstance(result, Symptom))
    return [symptom for symptom in symptoms if symptom.severity == "failure" and symptom.shows(signature)]


def _hangs_for_long(run: Run) -> bool:
    return any(
        launch.stuck and not launch.clock.cut_short and launch.stuck.t - launch.clock.skipped > _LONG_HANG_S
        for launch in run.history.launches
    )
