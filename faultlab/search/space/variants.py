"""The scenario with a search's faults in it, and with only those expectations that can still be meant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from faultlab.checks.analysis.endings import chain, is_clean
from faultlab.findings import Finding
from faultlab.history.model import Process
from faultlab.runner.result import Run
from faultlab.scenario import Fault, Scenario
from faultlab.search.space.limits import Limits

Keys = dict[str, Any]

_FOR_ANY_FAULT = (
    *("agree", "same_as_baseline", "abort_within", "cleanup", "leak_grace", "ignore"),
    *("resumes", "complete_on_success", "replicas_agree", "finite"),
)
_ROLES = ("victims", "survivors")


@dataclass(frozen=True)
class Candidate:
    """What one run of a search changes about the scenario."""

    faults: tuple[Fault, ...] = ()
    limits: Limits = Limits()  # noqa: RUF009
    ranks: int | None = None
    real_limit_s: float | None = None  # set where only the virtual clock keeps the run short


class Variants:
    """A search that only slows things down adds to the scenario's own faults. Any other replaces them."""

    def __init__(self, scenario: Scenario, *, benign: bool) -> None:
        has_faults = any(launch.faults for launch in scenario.launches())
        self.keeps_faults, self._replaces_faults = has_faults and benign, has_faults and not benign
        self._written, self._benign = scenario, benign
        self.scenario = _without_own_faults(scenario) if self._replaces_faults else scenario

    def of(self, candidate: Candidate, *, survived: bool = False) -> Scenario:
        """With `survived`, it is taken that each rank lives through any fault that can be lived through."""
        scenario = self.scenario
        keys: Keys = {key: value for key, value in candidate.limits._asdict().items() if value}
        keys |= {"ranks": candidate.ranks} if candidate.ranks else {}
        expect = scenario.expect._given()
        expect["ranks"] = {who: asked._given() for who, asked in scenario.expect.ranks.items()}
        if not self.keeps_faults:
            expect = _meant(scenario, expect, candidate.faults, survived=survived)
        if self._benign:  # as the scenario has it in any run without harm
            expect["unblocked_within"] = scenario.expect.unblocked_within
        expect = _allowing(expect, sum(fault.duration or 0 for fault in candidate.faults if fault.is_benign))
        keys |= {"faults": (*scenario.faults, *candidate.faults), "expect": _filled(expect)}
        return scenario.replace(**keys)

    def notes(self) -> list[str]:
        """What of the scenario the search does not hold the program to."""
        if self.keeps_faults:
            return ["the scenario's own faults and expectations stay in every run"]
        if self._replaces_faults:
            stated = {key for launch in self._written.launches() for key in launch.expect.model_fields_set}
            dropped = ", ".join(f"expect.{key}" for key in sorted(stated - set(_FOR_ANY_FAULT)))
            also = f", and {dropped} with them; to search under these, remove `faults`" if dropped else ""
            return [f"the scenario's own faults are left out{also}"]
        named = [str(who) for who in self.scenario.expect.ranks if who not in _ROLES]
        if named and not (self._benign or self.scenario.command):
            return [f"if a rank dies of its fault, expect.ranks.{named[0]} does not apply; `survivors` would"]
        return []


def _without_own_faults(scenario: Scenario) -> Scenario:
    def general(launch: Scenario) -> Keys:
        expect = {key: value for key, value in launch.expect._given().items() if key in _FOR_ANY_FAULT}
        return {"faults": None, "known_bug": None, "expect": expect or None}

    first, *later = scenario.written_launches()
    then = [entry._given() | general(launch) for entry, launch in zip(scenario.then, later, strict=True)]
    keys: Keys = general(first) | {"then": then or None}
    return scenario.replace(**keys)


def _meant(scenario: Scenario, expect: Keys, faults: tuple[Fault, ...], *, survived: bool) -> Keys:
    """Roles and deadlines speak of harm; `all` and numbers of a whole job, which only a launcher restores."""
    if all(fault.is_benign for fault in faults):
        ranks = {who: asked | {"within": None} for who, asked in expect["ranks"].items() if who not in _ROLES}
        return expect | {"ranks": ranks, "unblocked_within": None, "resumes": None}
    has_victims = any(fault.makes_victim for fault in faults)
    is_whole = scenario.command or (survived and not any(fault.effect.is_final for fault in faults))
    ranks = {
        who: asked if who in _ROLES or is_whole else {"within": asked.get("within")}
        for who, asked in expect["ranks"].items()
        if who != "victims" or has_victims
    }
    only_stopped = all(fault.effect.indefinitely for fault in faults if fault.makes_victim)
    if only_stopped and "victims" in ranks and ranks["victims"].get("within") is None:
        ranks["victims"] = ranks["victims"] | dict.fromkeys(("exit", "raises", "match"))  # faultlab ends them
    return expect | {"ranks": ranks, "store_ops": None}


def _allowing(expect: Keys, delays_s: float) -> Keys:
    """The search's own delays do not count against a deadline."""

    def later(keys: Keys, key: str) -> Keys:
        return keys if keys.get(key) is None else keys | {key: round(keys[key] + delays_s, 6)}

    ranks = {who: later(asked, "within") for who, asked in expect["ranks"].items()}
    return later(expect, "unblocked_within") | {"ranks": ranks}


def _filled(expect: Keys) -> Keys:
    ranks = {
        who: asked for who, asked in expect["ranks"].items() if any(v is not None for v in asked.values())
    }
    return expect | {"ranks": ranks or None}


def survived(run: Run) -> bool:
    """Whether every rank that a harmful fault struck went on to end in a way of its own."""
    struck = (
        (run.scenario.faults[firing.index], process)
        for launch in run.history.launches[:1]
        for firing in launch.firings
        for process in firing.targets or [firing.process]
    )
    return not any(_died_of(fault, process) for fault, process in struck if not fault.is_benign)


def _died_of(fault: Fault, process: Process) -> bool:
    errors = chain(process.error)
    if fault.effect.signal and not fault.effect.is_final:
        interrupted = fault.signal == "SIGINT" and any(error.type == "KeyboardInterrupt" for error in errors)
        fatal = (fault.effect.signal, "SIGKILL") if fault.effect.preempts else (fault.effect.signal,)
        return interrupted or bool(process.exit and process.exit.signal in fatal)
    if fault.effect.raises:
        return any(error.origin == "injected" for error in errors)
    return fault.effect.is_final or any(error.origin for error in errors)


def counted_findings(run: Run) -> list[Finding]:
    """A rank that dies of a fault, and that nothing restarts, cannot be blamed for lacking a value."""
    harmed = any(not fault.is_benign for fault in run.scenario.faults)
    if not (run.findings and harmed) or any(rank.attempt > 1 for rank in run.history.launches[0].ranks):
        return list(run.findings)
    return [finding for finding in run.findings if not _is_lack_of_the_dead(finding)]


def _is_lack_of_the_dead(finding: Finding) -> bool:
    lacks = finding.value_problem == "missing"
    return (
        lacks and finding.launch == 1 and not any(p.exit and is_clean(p, p.exit) for p in finding.processes)
    )
