"""What sweeps and hunts share: the fault-free run, the tally of failures, and their confirmation."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from faultlab.checks.analysis import gpus
from faultlab.history.folders import new_run_folder
from faultlab.runner.case import Case, drop_workdir
from faultlab.runner.result import Run
from faultlab.scenario import protected
from faultlab.search.arrivals import (
    LONGEST_DELAY_S,
    Arrival,
    RankKey,
    arrivals_of,
    moments,
    rank_key_of,
    was_reached,
)
from faultlab.search.batch import as_finished
from faultlab.search.candidate_runner import CandidateRun, CandidateRunner
from faultlab.search.failure import Failure
from faultlab.search.outcomes import Outcome
from faultlab.search.scope import Scope
from faultlab.search.shrink import Shrinker
from faultlab.search.space import limits
from faultlab.search.space.variants import Candidate
from faultlab.wording import limit, listed

# Called with what is being done, and with the share of it that is done, if that is known; once a run.
Progress = Callable[[str, float | None], object]

_MOST_ERRORS_IN_A_ROW = 10
_MOST_FILES = 5  # that a note names
_MOST_CONFIRMED = 10
_CONFIRMATIONS = 10
_LEAST_CONFIRMATIONS, _CONFIRMING_S = 3, 15.0  # of slow runs
_MOST_REASONS = 3
_COLD_START_S = 20.0  # for every rank to import torch
_LONG_HANG_S = 45.0
_SHORT_WAIT_S = 2.0  # a failure with less waiting than this is also confirmed on the real clock


def _open_arrivals(run: Run, scope: Scope) -> list[Arrival]:
    """Those at which one of its actions could strike."""
    return [
        arrival for arrival in arrivals_of(run, scope) if any(moments(do, arrival.at) for do in scope.actions)
    ]


def _protected_case(case: Case, out: Path) -> Case:
    """Return the case for a search's own runs, which have a private copy and by default the sandbox."""
    scenario = protected(case.scenario)
    if scenario == case.scenario:
        return case.anew(out)
    return Case(scenario, out=out, function=case.function)


class Search:
    """All that it has found can be read at any moment, as after an interruption."""

    kind: str

    def __init__(self, case: Case, scope: Scope, *, seed: int, jobs: int = 1) -> None:
        self.name, self.scope, self.seed, self.jobs = case.scenario.name, scope, seed, jobs
        self.folder = new_run_folder(case.out, f"{self.kind}-{self.name}")
        self.function = case.function
        self.progress: Progress = lambda *_: None
        self.on_failure: Callable[[Failure], object] = lambda _: None  # as each distinct one is found
        self.fault_free: CandidateRun | None = None  # the fault-free run
        self.counts: Counter[Outcome] = Counter()
        self.failures: dict[str | None, Failure] = {}
        self.reasons: dict[Outcome, list[str]] = {"invalid": [], "error": []}  # the first few
        self.obstacle: str | None = None  # why the search could not begin, or go on
        self.unreached: list[str] = []  # points that were asked for in vain, beside others
        self.missed: set[Arrival] = set()  # of the fault-free run, which a later run did not get to
        self.interrupted = False
        self.seconds = 0.0
        self._case = _protected_case(case, self.folder)
        self._runner = CandidateRunner(self._case, seed, benign=scope.is_benign)
        self._arrivals: list[Arrival] = []
        self._arrivals_by_name: dict[tuple[RankKey, str | None, int], Arrival] = {}
        self._delay_s = LONGEST_DELAY_S

    @property
    def outcome(self) -> Outcome:
        if self.counts["error"]:
            return "error"
        if self.failures:
            return "fail"
        if self.fault_free and self.fault_free.outcome in ("skip", "error"):
            return self.fault_free.outcome
        is_whole = not (self.interrupted or self.unreached or self.missed)
        return "pass" if (self.counts["pass"] or self.counts["known"]) and is_whole else "invalid"

    def case_notes(self) -> list[str]:
        """Return the notes that say where the runs have worked."""
        return self._case.notes()

    def notes(self) -> list[str]:
        picked = [f"{key}: {limit(value)}" for key, value in self._runner.limits._asdict().items() if value]
        notes = self._runner.variants.notes() + self.case_notes()
        notes += [gpus.SIMULATED] if self._case.scenario.gpus else []
        notes += list(self._runner.cold_starts)
        launches = self.fault_free.run.history.launches if self.fault_free else ()
        if unobserved := sorted({path for launch in launches for path in launch.unobserved_files}):
            more = len(unobserved) - _MOST_FILES
            files = listed(unobserved[:_MOST_FILES] + ([f"{more} more"] if more > 0 else []))
            notes.append(f"unobserved: {files} changed with no observed write, so no fault was aimed there")
        if self._runner.real_time_reason:
            notes.append(f"waiting took real time: {self._runner.real_time_reason}")
        if picked and not self._runner.skips_waits:
            notes.append(f"picked {listed(picked)} from the fault-free run")
        hangs = (f.result for f in self.failures.values() if f.result.findings[0].check == "hang")
        if self._runner.limits.comm_timeout and any(not hang.candidate.limits.comm_timeout for hang in hangs):
            notes.append(
                "a wait whose own timeout is beyond the time limit is a hang; give the program a shorter "
                "`timeout=`, or set `comm_timeout` or a longer time limit to accept it"
            )
        return notes

    def warnings(self) -> list[str]:
        return self._runner.warnings()

    def run(self, *, confirm: bool = True) -> None:
        """Raises only KeyboardInterrupt, or OSError if its folder cannot be written."""
        started_s = time.monotonic()
        try:
            if self._survey():
                self._explore()
                for failure in list(self.failures.values())[: _MOST_CONFIRMED * confirm]:
                    self._polish(failure)
        except KeyboardInterrupt:
            self.interrupted = True
            raise
        finally:
            self._runner.finish()
            self.seconds = time.monotonic() - started_s

    def _explore(self) -> None:
        raise NotImplementedError

    def _arrivals_to_shrink_to(self) -> Sequence[Arrival]:
        return ()

    def _record(self, failure: Failure) -> None:
        """As soon as it is found, and again when it is confirmed."""
        failure.write_reproducer()

    def _survey(self) -> bool:
        self.progress("the fault-free run", None)
        fault_free = self.fault_free = self._runner.fault_free()
        if fault_free.outcome not in ("pass", "known"):
            what = "as written, the scenario" if self._runner.variants.keeps_faults else "the fault-free run"
            self.obstacle = f"{what} did not pass, so nothing was searched"
            if fault_free.outcome == "fail":
                self._note_failure(fault_free)
            return False
        drop_workdir(fault_free.run)
        if not self.scope.is_benign:
            self._runner.pick_limits(fault_free.run)
        self._delay_s = limits.longest_delay_s(fault_free.run, self._runner.limits)
        calls = [point for point in self.scope.points if point.startswith("call:")]
        watched = self._runner.watching(calls) if calls else fault_free.run
        self._arrivals = _open_arrivals(watched, self.scope)
        self._arrivals_by_name = {
            (arrival.rank_key, arrival.at, arrival.nth): arrival for arrival in self._arrivals
        }
        if self._arrivals:
            self.unreached = list(self.scope.points)
            self._note_reached(watched)
        else:
            where = f"at {listed(self.scope.points, 'or')} " * bool(self.scope.points)
            self.obstacle = (
                f"the fault-free run reaches no point {where}where {listed(self.scope.actions, 'or')} could "
                "strike; `faultlab points` lists what it reaches"
            )
        return bool(self._arrivals)

    def _note_reached(self, run: Run) -> None:
        self.unreached = [
            at for at in self.unreached if not _open_arrivals(run, replace(self.scope, points=(at,)))
        ]

    def _results(
        self, candidates: Iterable[Candidate], *, survey: bool = False
    ) -> Generator[CandidateRun, None, None]:
        """Runs and counts them. Candidates are taken only as needed, so they can depend on earlier runs."""
        tasks = (
            functools.partial(self._runner.run_verified, candidate, self.failures, survey=survey)
            for candidate in candidates
        )
        errors_in_a_row = 0
        with contextlib.closing(as_finished(tasks, self.jobs)) as results:
            for result in results:
                self._count(result)
                yield result
                errors_in_a_row = errors_in_a_row + 1 if result.outcome == "error" else 0
                if errors_in_a_row == _MOST_ERRORS_IN_A_ROW:
                    self.obstacle = f"stopped, as faultlab broke in {errors_in_a_row} runs in a row"
                    return

    def _count(self, result: CandidateRun) -> None:
        self.counts[result.outcome] += 1
        if result.outcome == "invalid":
            self._note_missed(result)
        reasons = self.reasons.get(result.outcome)
        if result.outcome == "fail" and result.signature not in self.failures:
            self._note_failure(result)
        elif reasons is not None and len(reasons) < _MOST_REASONS:
            reasons.append(f"{''.join(result.run.reasons[:1])} ({result.run.dir})")
        else:
            self._runner.discard(result)
            if result.outcome == "fail":
                self.failures[result.signature].seen += 1

    def _note_missed(self, result: CandidateRun) -> None:
        """Until a fault does harm, a run should get wherever the fault-free one did."""
        run = result.run
        firings = (firing for launch in run.history.launches[:1] for firing in launch.firings)
        if all(run.scenario.faults[firing.index].is_benign for firing in firings):
            aimed = (
                self._arrivals_by_name.get((rank_key_of(f), f.at, f.nth)) for f in result.candidate.faults
            )
            self.missed.update(arrival for arrival in aimed if arrival and not was_reached(run, arrival))

    def _note_failure(self, result: CandidateRun) -> None:
        number = len(self.failures) + 1
        failure = Failure(number, result, self.folder / f"failure-{number}.yaml", self.counts.total())
        self.failures[result.signature] = failure
        self._record(failure)
        self.on_failure(failure)

    def _polish(self, failure: Failure) -> None:
        launches = failure.result.run.history.launches
        real_s = [launch.stuck.t - launch.clock.skipped_s for launch in launches if launch.stuck]
        if not failure.result.candidate.limits.comm_timeout and max(real_s, default=0) > _LONG_HANG_S:
            return  # each further run would take the whole time limit too
        signature = failure.result.findings[0].signature
        try:
            self._shrink(failure)
            self._confirm(failure, signature)
        finally:
            self._record(failure)

    def _shrink(self, failure: Failure) -> None:
        on_run = functools.partial(self.progress, f"shrinking failure {failure.number}", None)
        shrinker = Shrinker(self._runner, failure.result, self._arrivals_to_shrink_to(), on_run)
        try:
            shrinker.shrink()
        finally:
            failure.result = shrinker.best

    def _confirm(self, failure: Failure, signature: str) -> None:
        candidate, scenario = failure.result.candidate, failure.result.run.scenario
        deadline, hits, runs = time.monotonic() + _CONFIRMING_S, 0, 0
        tasks = (
            functools.partial(self._runner.run, candidate)
            for index in range(_CONFIRMATIONS)
            if index < _LEAST_CONFIRMATIONS or time.monotonic() < deadline
        )
        with contextlib.closing(as_finished(tasks, self.jobs)) as results:
            for result in results:
                self._runner.discard(result)
                hits, runs = failure.reproduced = hits + result.shows(signature), runs + 1
                self.progress(f"confirming failure {failure.number}", runs / _CONFIRMATIONS)
        if scenario.start_method == "warm":
            self.progress(f"starting failure {failure.number} cold", None)
            timeout_s = candidate.limits.comm_timeout and self._runner.generous.comm_timeout
            # More time would let a timeout end a wait that only the time limit ended before.
            is_roomy = scenario.time_limit > _LONG_HANG_S and not timeout_s
            roomy = limits.Limits(timeout_s, scenario.time_limit + (0 if is_roomy else _COLD_START_S))
            real_limit_s = candidate.real_limit_s and candidate.real_limit_s + _COLD_START_S
            candidate = replace(candidate, limits=roomy, real_limit_s=real_limit_s)
            real = failure.result.run._skipped_s < _SHORT_WAIT_S and not any(
                it.stuck for it in failure.result.run.history.launches
            )
            self._runner.discard(cold := self._runner.run(candidate, cold=True, real=real))
            failure.cold = cold.shows(signature) if cold.outcome in ("pass", "fail") else None
