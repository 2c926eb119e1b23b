"""Runs plans, and sees to it that no verdict is owed to the search's own timeouts."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

from faultlab.checks import Finding
from faultlab.runner.case import Case
from faultlab.runner.result import Run
from faultlab.scenario import ScenarioError
from faultlab.search import limits
from faultlab.search.limits import Limits
from faultlab.search.repeat import Outcome, outcome_of
from faultlab.search.variants import Plan, Variants, counted_findings


@dataclass(frozen=True)
class Attempt:
    """One run of a plan. It has findings only if its outcome is "fail"."""

    plan: Plan
    run: Run
    outcome: Outcome
    findings: tuple[Finding, ...] = ()

    @property
    def signature(self) -> str | None:
        return self.findings[0].signature if self.findings else None

    def shows(self, signature: str) -> bool:
        return any(finding.signature == signature for finding in self.findings)


class Prober:
    """Any thread may run a plan."""

    def __init__(self, case: Case, seed: int, *, benign: bool) -> None:
        self.variants, self.seed = Variants(case.scenario, benign=benign), seed
        self.limits = self.generous = Limits()
        self._case = case
        self._cases: dict[int | None, Case] = {None: case}

    def attempt(self, plan: Plan, *, survey: bool = False, cold: bool = False) -> Attempt:
        if plan.ranks not in self._cases:  # baselines hold for one world size
            case = Case(self._case.scenario, out=self._case.out, function=self._case.function)
            self._cases.setdefault(plan.ranks, case)
        variant = self.variants.of(plan)
        variant = variant.replace(start_method="cold") if cold else variant
        run = self._cases[plan.ranks].run(self.seed, variant=variant, survey=survey)
        if (outcome := outcome_of(run)) != "fail":
            return Attempt(plan, run, outcome)
        findings = run.findings if self.variants.keeps_faults else tuple(counted_findings(run))
        return Attempt(plan, run, "fail" if findings else "invalid" if run.reasons else "pass", findings)

    def vetted(self, plan: Plan, believed: Container[str | None], *, survey: bool) -> Attempt:
        """If tight limits may have decided the run, it is made again with generous ones."""
        first = self.attempt(replace(plan, limits=self.limits), survey=survey)
        tight = first.plan.limits
        if tight == self.generous or first.signature in believed:
            return first
        doubtful = limits.were_reached if first.outcome == "fail" else limits.spoiled
        if not doubtful(first.run, tight):
            return first
        second = self.attempt(replace(first.plan, limits=self.generous), survey=survey)
        if first.signature and second.shows(first.signature):
            self.discard(second)
            return first
        self.limits = max(self.limits, tight.doubled(self.generous))
        self.discard(first)
        return second

    def fits(self, plan: Plan) -> bool:
        """The scenario may name a rank that the plan lacks, or the program be written for one world size."""
        try:
            self.variants.of(plan)
        except ScenarioError:
            return False
        if plan.ranks is None:
            return True
        self.discard(calm := self.attempt(Plan(limits=self.generous, ranks=plan.ranks)))
        return calm.outcome == "pass"

    def discard(self, attempt: Attempt) -> None:
        self._cases[attempt.plan.ranks].discard(attempt.run)

    def finish(self) -> None:
        for case in self._cases.values():
            case.finish()
