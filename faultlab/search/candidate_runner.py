"""Runs candidates, and sees to it that no verdict is owed to the search's own timeouts."""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable
from dataclasses import dataclass, replace

from faultlab.findings import Finding
from faultlab.runner import machine
from faultlab.runner.case import Case
from faultlab.runner.result import Run
from faultlab.scenario import Fault, ScenarioError
from faultlab.search.outcomes import Outcome, outcome_of
from faultlab.search.space import limits
from faultlab.search.space.limits import Limits, Picked, Shortened
from faultlab.search.space.variants import Candidate, Variants, counted_findings, survived

# The ways in which a Python program comes to act while its main thread waits.
_TIMERS = (
    "threading.Thread.start", "_thread.start_new_thread", "signal.alarm", "signal.setitimer",
    "faulthandler.dump_traceback_later", "os.fork", "subprocess.Popen",
    "multiprocessing.process.BaseProcess.start",
)  # fmt: skip


@dataclass(frozen=True)
class CandidateRun:
    """One run of a candidate. It has findings only if its outcome is "fail"."""

    candidate: Candidate
    run: Run
    outcome: Outcome
    findings: tuple[Finding, ...] = ()

    @property
    def signature(self) -> str | None:
        return self.findings[0].signature if self.findings else None

    def shows(self, signature: str) -> bool:
        return any(finding.signature == signature for finding in self.findings)


class CandidateRunner:
    """Any thread may run a candidate."""

    def __init__(self, case: Case, seed: int, *, benign: bool) -> None:
        self.variants, self.seed = Variants(machine.on_fastest_clock(case.scenario), benign=benign), seed
        # Why the search does not rely on the virtual clock, unless it is that `clock` is real.
        self.real_time_reason = machine.no_virtual_clock()
        if "clock" in case.scenario.model_fields_set and case.scenario.clock == "real":
            self.real_time_reason = None
        self.limits, self._picked = Limits(), Picked()
        self._checked: dict[
            Hashable, CandidateRun | None
        ] = {}  # by kind of wait: its failure as written, if any
        self._pre_empted: set[Hashable] = set()  # kinds of wait that ended otherwise as written
        self.cold_starts: dict[str, None] = {}  # of all runs
        self.is_cold = False  # whether all further runs are
        self._case = case
        self._cases: dict[int | None, Case] = {None: case}

    def pick_limits(self, fault_free: Run) -> None:
        self._picked = limits.picked(self.variants.scenario, fault_free)
        self.limits = self._picked.tight

    @property
    def skips_waits(self) -> bool:
        """Whether runs have the program's own timeouts, on the virtual clock."""
        return self.variants.scenario.clock == "virtual" and not self.real_time_reason

    @property
    def generous(self) -> Limits:
        return self._picked.generous

    def run(
        self, candidate: Candidate, *, survey: bool = False, cold: bool = False, real: bool = False
    ) -> CandidateRun:
        if candidate.ranks not in self._cases:  # baselines hold for one world size
            self._cases.setdefault(candidate.ranks, self._case.anew(self._case.out))
        case, hopeful = self._cases[candidate.ranks], self.variants.of(candidate, survived=True)
        variant = hopeful.replace(start_method="cold") if cold or self.is_cold else hopeful
        variant = variant.replace(clock="real") if real else variant
        run = case.run(self.seed, variant=variant, survey=survey, real_limit_s=candidate.real_limit_s)
        self.cold_starts |= dict.fromkeys(run._cold_starts())
        if run.verdict in ("pass", "fail", "invalid") and not (run.refusal or survived(run)):
            expect = self.variants.of(candidate).expect
            run = run if expect == variant.expect else case.judged_again(run, variant.replace(expect=expect))
        if (outcome := outcome_of(run)) != "fail":
            return CandidateRun(candidate, run, outcome)
        findings = run.findings if self.variants.keeps_faults else tuple(counted_findings(run))
        return CandidateRun(
            candidate, run, "fail" if findings else "invalid" if run.reasons else "pass", findings
        )

    def fault_free(self) -> CandidateRun:
        """A command that passes only from a cold start is searched cold."""
        first, scenario = self.run(Candidate(), survey=True), self.variants.scenario
        if (
            first.outcome in ("pass", "known", "skip")
            or first.run.refusal
            or not scenario.command
            or scenario.start_method == "cold"
        ):
            return first
        cold = self.run(Candidate(), survey=True, cold=True)
        if cold.outcome in ("pass", "known"):
            self.discard(again := self.run(Candidate(), survey=True))
            if again.outcome == first.outcome:  # or else the program has a race, which is worth reporting
                self.is_cold = True
                note = f"all runs started cold, as the fault-free run did not pass warm ({first.run.dir})"
                self.cold_starts[note] = None
                return cold
        self.discard(cold)
        return first

    def run_verified(
        self, candidate: Candidate, believed: Container[str | None], *, survey: bool
    ) -> CandidateRun:
        if self.skips_waits and (result := self._on_virtual_clock(candidate, survey=survey)):
            return result
        return self._with_picked_limits(candidate, believed, survey=survey)

    def _on_virtual_clock(self, candidate: Candidate, *, survey: bool) -> CandidateRun | None:
        """With the program's own timeouts. None if the clock could not skip them."""
        candidate = replace(candidate, limits=self._picked.as_written, real_limit_s=self._picked.real_limit_s)
        first = self._unless_cut_short(self.run(candidate, survey=survey))
        if not (
            first and candidate.real_limit_s and {finding.check for finding in first.findings} == {"hang"}
        ):
            return first
        if not (longer := limits.past_timeouts(first.run)):
            return first
        # An error path that is broken is worth more than the news that it takes long to get there.
        second = self._unless_cut_short(self.run(replace(candidate, limits=longer), survey=survey))
        if second and not any(finding.check != "hang" for finding in second.findings[:1]):
            self.discard(second)
            return first
        self.discard(first)
        return second

    def _unless_cut_short(self, result: CandidateRun) -> CandidateRun | None:
        if not any(launch.clock.cut_short for launch in result.run.history.launches):
            return result
        self.real_time_reason = "; ".join(result.run._real_time_reasons)
        self.discard(result)
        return None

    def _with_picked_limits(
        self, candidate: Candidate, believed: Container[str | None], *, survey: bool
    ) -> CandidateRun:
        """If the picked limits may have decided the run, it is made again with the program's own."""
        first = self.run(replace(candidate, limits=self.limits, real_limit_s=None), survey=survey)
        tight, as_written = first.candidate.limits, self._picked.as_written
        if tight == as_written or first.signature in believed:
            return first
        calls, spoiled = limits.shortened(first.run, tight), limits.spoiled(first.run, tight)
        time_limit_s = as_written.time_limit or self.variants.scenario.time_limit
        overruns = bool(calls) and limits.would_overrun(first.run, calls, time_limit_s)
        kind = _kind_of_wait(first, calls)
        if first.outcome == "fail":
            if not (calls or limits.ran_out_of_time(first.run, tight, as_written)):
                return first
        elif not spoiled:
            if not calls:
                return first
            if (known := self._checked.get(kind)) and overruns and known.signature in believed:
                return replace(first, outcome="fail", findings=known.findings)
            if not overruns and self._cap_is_harmless(kind, calls):
                return first
        second = self.run(replace(first.candidate, limits=as_written), survey=survey)
        only_hangs = {finding.check for finding in second.findings} == {"hang"}
        # An error path that is broken is worth more than the news that it takes long to get there.
        if first.signature and (second.shows(first.signature) or (overruns and only_hangs and not spoiled)):
            self.discard(second)
            return first
        if spoiled or limits.ran_out_of_time(first.run, tight, as_written):
            self.limits = max(self.limits, tight.doubled(self.generous))
        elif _endings(first) != _endings(second):
            self._pre_empted.add(kind)
        self._checked[kind] = second if only_hangs and not spoiled else None
        self.discard(first)
        return second

    def _cap_is_harmless(self, kind: Hashable, calls: list[Shortened]) -> bool:
        """Whether the program would only have waited for longer, and then done the same."""
        if kind in self._pre_empted:
            return False
        return kind in self._checked or (limits.are_alike(calls) and not self._may_have_timers)

    @functools.cached_property
    def _may_have_timers(self) -> bool:
        """Whether anything but a timeout could end a wait: a watchdog, an alarm or another process."""
        if any(launch.command or launch.services for launch in self.variants.scenario.launches()):
            return True
        points = [f"call:{name}" for name in _TIMERS]
        launches = self.watching(points).history.launches
        is_whole = len(launches) == 1 and launches[0].finished  # only the first launch is watched
        return not is_whole or any(call.op in points for call in launches[0].calls)

    def watching(self, points: list[str]) -> Run:
        """A callable is watched only if a fault names it, so that takes a run with faults that do nothing."""
        idle = tuple(Fault(do="delay", duration=0, rank="all", at=point) for point in points)
        self.discard(watched := self.run(Candidate(idle), survey=True))
        return watched.run

    def fits(self, candidate: Candidate) -> bool:
        """The scenario may name a rank that the candidate lacks, or the program need one world size."""
        try:
            self.variants.of(candidate)
        except ScenarioError:
            return False
        if candidate.ranks is None:
            return True
        self.discard(fault_free := self.run(Candidate(limits=self.generous, ranks=candidate.ranks)))
        return fault_free.outcome == "pass"

    def discard(self, result: CandidateRun) -> None:
        self._cases[result.candidate.ranks].discard(result.run)

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(line for case in self._cases.values() for line in case.warnings()))

    def finish(self) -> None:
        for case in self._cases.values():
            case.finish()


def _kind_of_wait(result: CandidateRun, calls: list[Shortened]) -> Hashable:
    """What runs have in common in which the same ranks waited on the same lines, and ended alike."""
    waits = frozenset((call.process.name, call.op, str(call.site), timeout_s) for call, timeout_s in calls)
    return waits, _endings(result), frozenset(f.do for f in result.candidate.faults if not f.is_benign)


def _endings(result: CandidateRun) -> Hashable:
    return result.outcome, *(
        (rank.exit, rank.error and (rank.error.type, str(rank.error.site))) for rank in result.run.ranks
    )
