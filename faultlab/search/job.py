"""Runs the program under test.

A `Job` is the one place that decides how a run is made: warm or cold, on which clock, within which limits,
and whether it may overlap with another run. The base class runs a scenario as it was written. The sweep, the
audit and the flake hunter each have a subclass, which learns more from the program's fault-free runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from faultlab.findings import Untested
from faultlab.history.model import Process
from faultlab.runner import machine
from faultlab.runner.case import Case, drop_workdir
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.search import hash_seeds
from faultlab.search.experiments import COLD_RUN, Experiment, Symptom, outcome_of
from faultlab.wording import first_line

MOST_EXAMPLES = 3  # A report names this many of the runs that broke, and of those that proved nothing.

# A longer timeout is a program's way to ask for none, and no run could last long enough to see two of them.
_LONGEST_TIMEOUT_S = 3 * 24 * 3600
# Warm starts take the blame only if this many more fail in a row. Fewer could be a race of the job's own.
_WARM_RETRIES = 4


def can_run_out(timeout_s: float | None) -> TypeGuard[float]:
    """Return whether a search waits for this timeout. If not, a wait that only it would end is a hang."""
    return timeout_s is not None and 0 < timeout_s <= _LONGEST_TIMEOUT_S


class Job:
    """One program, and the way to run it. Any thread may call `run` and `repeat`."""

    def __init__(self, case: Case, seed: int) -> None:
        self.case, self.scenario, self.seed = case, case.scenario, seed
        self.runs = 0
        self.blocker: Untested | None = None  # This says why no fault can be tried.
        # If a planner asks for one of these experiments, the engine judges the run that profiling has made.
        self.profiling_runs: dict[Experiment, Run] = {}
        self.errors: list[str] = []  # These describe the runs in which faultlab itself broke.
        self.cold_starts: dict[str, None] = {}  # These say what warm runs had to start cold, and why.
        self.why_only_cold = ""  # If the cold run has failed, this says whether the hash seeds are the cause.
        self._notes: list[str] = []
        self.ports = FixedPorts()
        self._kept: set[Path | None] = set()

    @property
    def skips_waits(self) -> bool:
        """Whether runs are on the virtual clock."""
        return self.scenario.clock == "virtual" and not machine.no_virtual_clock()

    def profile(self, jobs: int) -> None:
        """Run the program without faults to learn what it does, or else set `blocker`."""

    def runs_at_once(self, jobs: int) -> int:
        """Return how many runs may overlap, if the user allows `jobs`."""
        return jobs

    def run(self, experiment: Experiment) -> Run:
        scenario = experiment.applied_to(self.scenario)
        if experiment.own_hash_seeds:
            return self._run_with_own_hash_seeds(scenario, experiment.seed)
        return self._start(scenario, experiment.seed, survey=experiment.survey)

    def repeat(self, experiment: Experiment, earlier: Run, *, cold: bool = False) -> Run:
        """Make an earlier run of the experiment again, as its reproducer would."""
        return self._start(self._from_cold_start(earlier) if cold else earlier.scenario)

    def keep(self, run: Run) -> None:
        """Protect a run from `discard`, because a report names its folder."""
        self._kept.add(run.dir)

    def discard(self, run: Run) -> None:
        """Delete the folder of a run that is of no further interest."""
        if run.dir not in self._kept:
            self.case.discard(run)

    def finish(self) -> None:
        """Clean up. Call this when no run is going on."""
        self.case.finish()

    def notes(self) -> list[str]:
        """Return what a report should say about how the runs were made."""
        return [*self.case.notes(), *self._notes]

    def untested(self) -> list[Untested]:
        """Return what keeps any search of this job from passing."""
        if self.blocker:
            return [self.blocker]
        cold = self.profiling_runs.get(COLD_RUN)
        if not cold or cold.findings or not (gaps := self.gaps_in(cold)):
            return []
        message = f"the run from a cold start proved nothing: {first_line(gaps[0].message)} ({cold.dir})"
        return [Untested("cold-run", message)]

    def gaps_in(self, run: Run) -> list[Untested]:
        """Return what a run should have tested, and did not."""
        return list(run.untested)

    def explained(self, symptom: Symptom) -> Symptom:
        """Add to a symptom of the cold run why the warm runs did not show it."""
        if not self.why_only_cold or symptom.severity != "failure":
            return symptom
        hint = hash_seeds.SORT_THE_SET if self.why_only_cold == hash_seeds.DEPENDS_ON_SEEDS else symptom.hint
        return replace(symptom, message=f"{symptom.message}; {self.why_only_cold}", hint=hint)

    def _add_cold_run(self, fault_free: Scenario) -> None:
        """Add the cold run to those of profiling, if one is wanted."""
        if self._wants_cold_run(fault_free):
            self.profiling_runs[COLD_RUN] = cold = self._run_with_own_hash_seeds(fault_free)
            if not cold.findings:
                drop_workdir(cold)

    def _wants_cold_run(self, fault_free: Scenario) -> bool:
        """Return False if the user has chosen a start method or a hash seed, and note what forks hide."""
        if hash_seeds.is_asked_to_fork(fault_free) and not hash_seeds.is_fixed(fault_free):
            self._notes.append(hash_seeds.ONLY_FORKS)
        return hash_seeds.needs_cold_run(fault_free)

    def _run_with_own_hash_seeds(self, scenario: Scenario, seed: int | None = None) -> Run:
        """Make the cold run. If it fails, find out whether it would pass with one seed for all ranks."""
        run = self._start(hash_seeds.with_own_seeds(scenario), seed)
        if outcome_of(run) != "fail":
            return run
        control = self._start(hash_seeds.with_one_seed(run.scenario), seed)
        self.discard(control)
        if control.findings or not self.gaps_in(control):
            has_failed = outcome_of(control) == "fail"
            self.why_only_cold = hash_seeds.ONLY_COLD if has_failed else hash_seeds.DEPENDS_ON_SEEDS
            self._notes.append(f"the run from a cold start failed; {self.why_only_cold}")
        return run

    def adopt(self, note: str, **keys: Any) -> None:
        """Give all later runs these scenario keys, and tell the user why."""
        self.scenario = self.scenario.replace(**keys)
        self._notes.append(note)

    def _from_cold_start(self, earlier: Run) -> Scenario:
        return earlier.scenario.replace(start_method="cold")

    def _real_limit_s(self, scenario: Scenario) -> float | None:
        """Return the real time after which a launch on the virtual clock is given up."""
        return None

    def _start(self, scenario: Scenario, seed: int | None = None, **options: Any) -> Run:
        """Make one run. Every run of a job goes through here. `options` are those of `Case.run`."""
        seed = self.seed if seed is None else seed
        options = {"real_limit_s": self._real_limit_s(scenario)} | options
        run = self.ports.in_turn(lambda: self.case.run(seed, variant=scenario, **options))
        self.runs += 1
        self.cold_starts |= dict.fromkeys(run.cold_starts)
        if run.verdict == "error":
            self.errors.append(f"{run.reasons[0]} ({run.dir})" if run.dir else run.reasons[0])
            if len(self.errors) <= MOST_EXAMPLES:
                self.keep(run)
        return run

    def _retry_failed_run(
        self, failed: Run, run_again: Callable[..., Run], has_failed: Callable[[Run], bool]
    ) -> tuple[Run, Run | None]:
        """Find out whether a fault-free run failed only by chance, or only because it started warm.

        `run_again` makes another fault-free run with the given scenario keys. Return the run to profile, and
        the failed run if the failure is intermittent. If only warm runs fail, all later runs start cold.
        """
        if self.scenario.start_method == "cold":
            return failed, None
        cold = run_again(start_method="cold")
        if has_failed(cold) or not cold.history.launches:
            self.discard(cold)
            return failed, None
        for _ in range(_WARM_RETRIES):
            warm = run_again()
            if not has_failed(warm):
                self.discard(cold)
                return warm, failed
            self.discard(warm)
        note = f"all runs start cold, as the job fails when it starts warm ({failed.dir})"
        self.adopt(note, start_method="cold")
        return cold, None


class FixedPorts:
    """Keeps the runs of a job apart if it always uses the same port, as torchrun does by default.

    The ranks of two such runs would join each other's groups. So runs take turns until two of them have
    shown that their ports differ, or one has left its ports to the system.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._seen: set[str] = set()
        self._fixed: set[str] = set()
        self.may_overlap = False

    def notes(self) -> list[str]:
        hint = "with '${port}' in its place they can overlap"
        return [
            f"runs took turns, as the job always uses port {port}; {hint}" for port in sorted(self._fixed)
        ]

    def in_turn(self, make_run: Callable[[], Run]) -> Run:
        with self._turn:
            if not self.may_overlap:
                run = make_run()
                self._learn(run)
                return run
        return make_run()

    def _learn(self, run: Run) -> None:
        launches = [launch for launch in run.history.launches if launch.groups]
        processes = [process for launch in launches for process in launch.processes]
        ports = {port for process in processes for port in _hosted_ports(process)}
        self._fixed |= ports & self._seen
        are_drawn = all(len(_hosted_ports(process)) <= _ports_drawn(process) for process in processes)
        self.may_overlap = bool(launches) and not self._fixed and bool(self._seen or are_drawn)
        self._seen |= ports


def _hosted_ports(process: Process) -> set[str]:
    return {store.address for store in process.stores if store.kind == "TCPStore" and store.hosted}


def _ports_drawn(process: Process) -> int:
    """Count the stores that a process has opened on port 0, for which the system chooses a free one."""
    return sum(call.op == "connect" and call.detail.get("store") == "0" for call in process.calls)
