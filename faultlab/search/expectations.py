"""Decides which of a scenario's expectations still hold once a sweep or a hunt has added its own faults.

The author of a scenario wrote its expectations for particular faults, or for none. `exit: 0` for all ranks
cannot be meant for a rank that the search has killed, for example. `docs/search.md` has the rules as a table.
"""

from __future__ import annotations

from typing import Any

from faultlab.checks.analysis.endings import chain, is_clean
from faultlab.findings import Finding
from faultlab.history.model import History, Process
from faultlab.runner.result import Run
from faultlab.scenario import Fault, Scenario

Keys = dict[str, Any]

_HOLD_FOR_ANY_FAULT = (
    *("agree", "same_as_baseline", "abort_within", "cleanup", "leak_grace", "ignore"),
    *("resumes", "complete_on_success", "replicas_agree", "finite"),
)
_ROLES = ("victims", "survivors")


class Expectations:
    """The expectations of one scenario under a search.

    A search whose actions are all `harmless` adds them to the scenario's own faults. Any other search
    replaces those faults. `scenario` is the one to which the search's faults are added.
    """

    def __init__(self, scenario: Scenario, *, harmless: bool) -> None:
        has_faults = any(launch.faults for launch in scenario.launches())
        self.keeps_faults, self._replaces_faults = has_faults and harmless, has_faults and not harmless
        self._written, self._harmless = scenario, harmless
        self.scenario = _without_own_faults(scenario) if self._replaces_faults else scenario

    def under(self, faults: tuple[Fault, ...], *, victims_survive: bool = False) -> Keys:
        """Return the first launch's `expect` for a run with these faults.

        With `victims_survive`, assume that each rank lives through any fault that can be lived through.
        """
        written = self.scenario.expect
        expect = written.given_keys()
        expect["ranks"] = {who: asked.given_keys() for who, asked in written.ranks.items()}
        if not self.keeps_faults:
            expect = self._still_meant(expect, faults, victims_survive)
        if self._harmless:
            expect["unblocked_within"] = written.unblocked_within
        expect = _with_later_deadlines(expect, sum(f.duration or 0 for f in faults if f.is_harmless))
        ranks = {
            who: asked
            for who, asked in expect["ranks"].items()
            if any(value is not None for value in asked.values())
        }
        return expect | {"ranks": ranks or None}

    def findings_of(self, run: Run) -> list[Finding]:
        """Return the findings that count.

        A rank that dies after a fault, and that nothing restarts, is not blamed for a value that it lacks.
        """
        is_harmed = not self.keeps_faults and any(not fault.is_harmless for fault in run.scenario.faults)
        if not (run.findings and is_harmed) or any(r.attempt > 1 for r in run.history.launches[0].ranks):
            return list(run.findings)
        return [finding for finding in run.findings if not _is_value_missing_from_dead_rank(finding)]

    def notes(self) -> list[str]:
        """Tell the user which parts of the scenario the search does not use."""
        if self.keeps_faults:
            return ["the scenario's own faults and expectations stay in every run"]
        if self._replaces_faults:
            stated = {key for launch in self._written.launches() for key in launch.expect.model_fields_set}
            dropped = ", ".join(f"expect.{key}" for key in sorted(stated - set(_HOLD_FOR_ANY_FAULT)))
            also = f", and {dropped} with them; to search under these, remove `faults`" if dropped else ""
            return [f"the scenario's own faults are left out{also}"]
        named = [str(who) for who in self.scenario.expect.ranks if who not in _ROLES]
        if named and not (self._harmless or self.scenario.command):
            return [f"if a rank dies of its fault, expect.ranks.{named[0]} does not apply; `survivors` would"]
        return []

    def _still_meant(self, expect: Keys, faults: tuple[Fault, ...], victims_survive: bool) -> Keys:
        """Drop the expectations that cannot be meant for these faults.

        Roles and deadlines apply only after a harmful fault. `all` and rank numbers describe a job with all
        of its ranks, and after a rank has died only a launcher can restore that.
        """
        if all(fault.is_harmless for fault in faults):
            ranks = {
                who: asked | {"within": None} for who, asked in expect["ranks"].items() if who not in _ROLES
            }
            return expect | {"ranks": ranks, "unblocked_within": None, "resumes": None}
        has_victims = any(fault.makes_victim for fault in faults)
        has_all_ranks = self.scenario.command or (
            victims_survive and not any(fault.effect.is_final for fault in faults)
        )
        ranks = {
            who: asked if who in _ROLES or has_all_ranks else {"within": asked.get("within")}
            for who, asked in expect["ranks"].items()
            if who != "victims" or has_victims
        }
        are_only_stopped = all(fault.effect.indefinitely for fault in faults if fault.makes_victim)
        if are_only_stopped and "victims" in ranks and ranks["victims"].get("within") is None:
            # faultlab has to end such victims, so the way in which they end says nothing.
            ranks["victims"] = ranks["victims"] | dict.fromkeys(("exit", "raises", "match"))
        return expect | {"ranks": ranks, "store_ops": None}


def have_victims_survived(scenario: Scenario, history: History) -> bool:
    """Return whether every rank that got a harmful fault in the first launch ended in a way of its own."""
    for firing in history.launches[0].firings if history.launches else ():
        fault = scenario.faults[firing.index]
        if not fault.is_harmless and any(
            _died_of(fault, rank) for rank in firing.targets or [firing.process]
        ):
            return False
    return True


def _died_of(fault: Fault, process: Process) -> bool:
    errors = chain(process.error)
    if fault.effect.signal and not fault.effect.is_final:
        interrupted = fault.effect.signal == "SIGINT" and any(
            error.type == "KeyboardInterrupt" for error in errors
        )
        fatal = (fault.effect.signal, "SIGKILL") if fault.effect.preempts else (fault.effect.signal,)
        return interrupted or bool(process.exit and process.exit.signal in fatal)
    if fault.effect.raises:
        return any(error.origin == "injected" for error in errors)
    return fault.effect.is_final or any(error.origin for error in errors)


def _without_own_faults(scenario: Scenario) -> Scenario:
    def general_keys(launch: Scenario) -> Keys:
        expect = {
            key: value for key, value in launch.expect.given_keys().items() if key in _HOLD_FOR_ANY_FAULT
        }
        return {"faults": None, "known_bug": None, "expect": expect or None}

    first, *later = scenario.written_launches()
    then = [
        entry.given_keys() | general_keys(launch) for entry, launch in zip(scenario.then, later, strict=True)
    ]
    keys: Keys = general_keys(first) | {"then": then or None}
    return scenario.replace(**keys)


def _with_later_deadlines(expect: Keys, delays_s: float) -> Keys:
    """Extend each deadline, so that the search's own delays do not count against it."""

    def extended(keys: Keys, key: str) -> Keys:
        return keys if keys.get(key) is None else keys | {key: round(keys[key] + delays_s, 6)}

    ranks = {who: extended(asked, "within") for who, asked in expect["ranks"].items()}
    return extended(expect, "unblocked_within") | {"ranks": ranks}


def _is_value_missing_from_dead_rank(finding: Finding) -> bool:
    has_ended_well = any(process.exit and is_clean(process, process.exit) for process in finding.processes)
    return finding.value_problem == "missing" and finding.launch == 1 and not has_ended_well
