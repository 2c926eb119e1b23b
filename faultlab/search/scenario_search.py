"""What sweeps and hunts share. Both add faults to a user's scenario, and judge each run by the usual checks.

A search runs the program with its own timeouts. The virtual clock makes the waiting cost no real time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from faultlab.checks.analysis.gpus import SIMULATED
from faultlab.findings import Untested
from faultlab.history.folders import new_run_folder
from faultlab.history.model import History
from faultlab.runner import machine
from faultlab.runner.case import Case, drop_workdir
from faultlab.runner.result import Run
from faultlab.scenario import Fault, Scenario, ScenarioError, protected
from faultlab.scenario.limits import DURATION_S
from faultlab.search import hash_seeds
from faultlab.search.arrivals import LONGEST_DELAY_S, Arrival, Scope, arrivals_of, moments, was_reached
from faultlab.search.engine import Planner
from faultlab.search.expectations import Expectations, have_victims_survived
from faultlab.search.experiments import Experiment, Priority, Symptom, Trial, outcome_of
from faultlab.search.job import Job, can_run_out
from faultlab.wording import counted, first_few, listed

_TIMEOUTS_IN_A_ROW = 6  # Connecting alone can take five timeouts.
_LEAST_REAL_LIMIT_S = 15.0
_SHORT_WAIT_S = 2.0  # A failure with less waiting than this is also confirmed on the real clock.
_MOST_FILES_NAMED = 5


class ScenarioJob(Job):
    """A user's scenario under a sweep or a hunt. Each run has a private copy, and by default the sandbox."""

    def __init__(self, kind: str, case: Case, scope: Scope, seed: int) -> None:
        self.folder = new_run_folder(case.out, f"{kind}-{case.scenario.name}")
        scenario = protected(case.scenario)
        if scenario == case.scenario:
            super().__init__(case.anew(self.folder), seed)
        else:
            super().__init__(Case(scenario, out=self.folder, function=case.function), seed)
        self.expectations = Expectations(machine.on_fastest_clock(self.scenario), harmless=scope.is_harmless)
        self.scenario = self.expectations.scenario
        self.fault_free: Run | None = None
        self._real_time_reasons: dict[str, None] = {}
        self._has_found_hang_before_timeout = False
        self._works_with: dict[int, bool] = {}  # This says for each world size whether the program passes.

    def profile(self, jobs: int) -> None:
        run = self._run_without_faults()
        if self.scenario.command and _has_failed(run) and not run.refusal:
            run, intermittent = self._retry_failed_run(run, self._run_without_faults, _has_failed)
            if intermittent:  # The program has a race, which is worth reporting.
                self.discard(run)
                run = intermittent
        self.fault_free, outcome = run, outcome_of(run)
        if outcome not in ("pass", "known"):
            what = "as written, the scenario" if self.expectations.keeps_faults else "the fault-free run"
            message = ": ".join([f"{what} did not pass, so nothing was searched", *run.reasons[:1]])
            self.blocker = Untested(outcome, message)
            if outcome == "fail":
                self.profiling_runs[Experiment(priority=Priority.KNOWN)] = run
            return
        drop_workdir(run)
        needed_s = math.ceil(3 * max(launch.end for launch in run.history.launches))
        if "time_limit" not in self.scenario.model_fields_set and needed_s > self.scenario.time_limit:
            self.scenario = self.scenario.replace(time_limit=needed_s)
        self._add_cold_run(run.scenario.replace(time_limit=self.scenario.time_limit))

    def run(self, experiment: Experiment) -> Run:
        """Run an experiment. If it only hangs, run it again with time for the program's timeouts.

        A broken error path behind a long timeout is worth more than the news that the timeout is long.
        """
        first = self._run(experiment)
        only_hangs = {finding.check for finding in first.findings} == {"hang"}
        longer_s = _time_limit_past_timeouts(first) if only_hangs else None
        if not longer_s:
            return first
        if self.skips_waits:
            second = self._run(experiment, time_limit=longer_s)
            findings = self.expectations.findings_of(second)
            if findings and findings[0].check != "hang" and outcome_of(second) == "fail":
                self.discard(first)
                return second
            self.discard(second)
        self._has_found_hang_before_timeout = True
        return first

    def watch(self, points: list[str]) -> Run:
        """Make a run that records the arrivals at `call:` points, which are hooked only for a fault."""
        idle = (Fault(do="delay", duration=0, rank="all", at=point) for point in points)
        experiment = Experiment.of(*idle, priority=Priority.KNOWN, survey=True)
        run = self._run(experiment)
        if outcome_of(run) == "fail":
            self.profiling_runs[experiment] = run
        else:
            self.discard(run)
        return run

    def can_run(self, experiment: Experiment) -> bool:
        """Return False if the scenario names a rank that the experiment lacks, or needs its world size."""
        try:
            self._scenario_for(experiment)
        except ScenarioError:
            return False
        ranks = experiment.ranks
        if ranks and ranks not in self._works_with:
            run = self._run(Experiment.of(ranks=ranks))
            self.discard(run)
            self._works_with[ranks] = outcome_of(run) == "pass"
        return not ranks or self._works_with[ranks]

    def notes(self) -> list[str]:
        notes = [*self.expectations.notes(), *super().notes(), *self.cold_starts]
        if self.scenario.gpus:
            notes.append(SIMULATED)
        launches = self.fault_free.history.launches if self.fault_free else ()
        if unobserved := {path for launch in launches for path in launch.unobserved_files}:
            files = first_few(unobserved, _MOST_FILES_NAMED)
            notes.append(f"unobserved: {files} changed with no observed write, so no fault was aimed there")
        wants_real_clock = self.scenario.clock == "real" and "clock" in self.scenario.model_fields_set
        reason = machine.no_virtual_clock() or "; ".join(self._real_time_reasons)
        if reason and not wants_real_clock:
            notes.append(f"waiting took real time, which a short `comm_timeout` would save: {reason}")
        if self._has_found_hang_before_timeout:
            notes.append(
                "a wait whose own timeout is beyond the time limit is a hang; give the program a shorter "
                "`timeout=`, or set `comm_timeout` or a longer time limit to accept it"
            )
        return notes

    def _scenario_for(self, experiment: Experiment) -> Scenario:
        expect = self.expectations.under(experiment.faults, victims_survive=True)
        return replace(experiment, expect=expect).applied_to(self.scenario)

    def _run_without_faults(self, **keys: Any) -> Run:
        return self._run(Experiment(survey=True), **keys)

    def _run(self, experiment: Experiment, **keys: Any) -> Run:
        def judged_by(scenario: Scenario, history: History) -> Scenario:
            """Choose the expectations once it is known whether the victims have survived."""
            if have_victims_survived(scenario, history):
                return scenario
            return scenario.replace(expect=self.expectations.under(experiment.faults))

        scenario = self._scenario_for(experiment)
        scenario = scenario.replace(**keys) if keys else scenario
        run = self._start(scenario, survey=experiment.survey, judged_by=judged_by)
        self._real_time_reasons |= dict.fromkeys(run.real_time_reasons)
        return run

    def _real_limit_s(self, scenario: Scenario) -> float | None:
        """Bound a run whose time limit was raised to hours, in case the clock cannot skip its waits."""
        if not self.fault_free or scenario.time_limit <= self.scenario.time_limit + hash_seeds.COLD_START_S:
            return None
        cold_start_s = hash_seeds.COLD_START_S if scenario.start_method == "cold" else 0
        return _LEAST_REAL_LIMIT_S + 3 * self.fault_free.seconds + cold_start_s

    def _from_cold_start(self, earlier: Run) -> Scenario:
        scenario = hash_seeds.started_cold(earlier.scenario)
        if earlier.skipped_s < _SHORT_WAIT_S and not any(launch.stuck for launch in earlier.history.launches):
            scenario = scenario.replace(clock="real")
        return scenario


class ScenarioPlanner(Planner):
    """The base of the sweep and the hunt. It finds the arrivals at which they can inject a fault."""

    job: ScenarioJob

    def __init__(self, job: ScenarioJob, scope: Scope) -> None:
        super().__init__(job)
        self.scope = scope
        self.arrivals: list[Arrival] = []  # These come from the fault-free run.
        self.delay_s = LONGEST_DELAY_S
        self._blocker: Untested | None = None
        self._unreached: list[str] = []  # The user named these points, and no run has reached them.
        self._missed: set[Arrival] = set()  # The fault-free run had these arrivals, and a later run did not.

    def plan(self) -> Iterator[Experiment]:
        if self.job.fault_free and not self.job.blocker:
            self._find_arrivals(self.job.fault_free)
        yield from self.job.profiling_runs
        if self.arrivals:
            yield from self._experiments()

    def judge(self, experiment: Experiment, run: Run) -> Iterator[Symptom | Untested]:
        outcome = outcome_of(run)
        findings = self.job.expectations.findings_of(run) if outcome == "fail" else []
        if findings:
            yield Symptom.of(*findings)
        elif outcome not in ("pass", "known"):
            yield from run.untested
            if outcome == "invalid" and not run.untested:
                yield Untested("known-bug", "the known bug showed before a fault had taken place")

    def learn(self, trial: Trial, run: Run) -> None:
        """Note the arrivals that a run has missed. Until a fault does harm, it should have them all."""
        if trial.outcome != "invalid":
            return
        firings = run.history.launches[0].firings if run.history.launches else []
        if all(run.scenario.faults[firing.index].is_harmless for firing in firings):
            aimed_at = (a for a in self.arrivals if any(map(a.is_aimed_at_by, trial.experiment.faults)))
            self._missed.update(arrival for arrival in aimed_at if not was_reached(run, arrival))

    def simpler(self, experiment: Experiment) -> Iterator[Experiment]:
        """Drop any fault, even the last one, since the program may have a race of its own."""
        return experiment.with_one_fault_fewer()

    def untested(self) -> Iterator[Untested]:
        if self._blocker:
            yield self._blocker
        if self._unreached:
            points = listed(self._unreached, "or")
            yield Untested("unreached", f"no fault could be injected at {points}; see `faultlab points`")
        if self._missed:
            first = min(self._missed, key=lambda arrival: arrival.t)
            yield Untested(
                "missed",
                f"later runs did not get to {counted(len(self._missed), 'point')} of the fault-free run, "
                f"such as {first.at} #{first.nth} on rank {first.rank_key}; "
                "does the program keep state between runs?",
            )

    def _experiments(self) -> Iterator[Experiment]:
        raise NotImplementedError

    def _find_arrivals(self, fault_free: Run) -> None:
        # Several delays together have to stay well below the program's shortest timeout.
        timeouts = (wait.timeout_s for launch in fault_free.history.launches for wait in launch.waits)
        shortest_s = min(filter(None, timeouts), default=math.inf)
        self.delay_s = max(0.001, round(min(LONGEST_DELAY_S, shortest_s / 8), 3))
        scope = self.scope
        calls = [point for point in scope.points if point.startswith("call:")]
        run = self.job.watch(calls) if calls else fault_free
        self.arrivals = _usable_arrivals(run, scope)
        if self.arrivals:
            self._unreached = list(scope.points)
            self._note_reached(run)
            return
        where = f"at {listed(scope.points, 'or')} " if scope.points else ""
        self._blocker = Untested(
            "no-points",
            f"the fault-free run reaches no point {where}where {listed(scope.actions, 'or')} could be "
            "injected; `faultlab points` lists what it reaches",
        )

    def _note_reached(self, run: Run) -> None:
        self._unreached = [
            point
            for point in self._unreached
            if not _usable_arrivals(run, replace(self.scope, points=(point,)))
        ]


def _has_failed(run: Run) -> bool:
    return outcome_of(run) not in ("pass", "known", "skip")


def _usable_arrivals(run: Run, scope: Scope) -> list[Arrival]:
    """Return the arrivals at which at least one of the scope's actions can be injected."""
    arrivals = arrivals_of(run, scope)
    return [arrival for arrival in arrivals if any(moments(action, arrival.at) for action in scope.actions)]


def _time_limit_past_timeouts(run: Run) -> float | None:
    """Return a time limit within which the waits that were open at the end of this run would time out."""
    launches = run.history.launches
    timeouts = [
        wait.timeout_s
        for launch in launches
        if launch.stuck
        for wait in launch.waits
        if can_run_out(wait.timeout_s) and (wait.end is None or wait.end >= launch.stuck.t)
    ]
    if not timeouts:
        return None
    limit_s = max(launch.time_limit_s for launch in launches) + _TIMEOUTS_IN_A_ROW * max(timeouts)
    return float(min(math.ceil(limit_s), DURATION_S))
