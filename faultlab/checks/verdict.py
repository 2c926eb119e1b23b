"""Runs every check on every launch, and puts the first cause first.

Whether a run's findings are the failure that a scenario says it reproduces.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from faultlab.checks import final_state, validity
from faultlab.checks.analysis import gpus
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import RELAUNCH_SKIPPED, resume_cost
from faultlab.checks.hints import final_hint
from faultlab.findings import Finding, Judgement, Note, Untested
from faultlab.history.model import History, Process
from faultlab.scenario import KnownBug, Scenario, reasons_invalid
from faultlab.scenario.check_table import TABLE, Check


def _function_of(check: Check) -> Callable[[LaunchFacts], Results]:
    module = importlib.import_module(f"faultlab.checks.{check.module or check.name}")
    function: Callable[[LaunchFacts], Results] = getattr(
        module, f"check_{check.name}" if check.module else "check"
    )
    return function


REGISTERED = {check.name: _function_of(check) for check in TABLE}
_OTHER_SCENARIO = "the history has a fault that this scenario lacks; judge it with the scenario that was run"


def judge(scenario: Scenario, history: History) -> Judgement:
    """Each launch is judged alone, and the worst verdict wins."""
    planned = scenario.launches()
    findings: list[Finding] = []
    all_facts: list[LaunchFacts] = []
    doubts: list[Untested | str] = ["the history is cut off"] if history.cut_off else []
    doubts += reasons_invalid(scenario)
    notes = [gpus.SIMULATED] if scenario.gpus else []
    for plan, launch in zip(planned, history.launches, strict=False):
        prefix = f"launch {launch.number}: " if scenario.then or len(history.launches) > 1 else ""
        if any(firing.index >= len(plan.faults) for firing in launch.firings):
            doubts.append(prefix + _OTHER_SCENARIO)
            continue
        all_facts.append(LaunchFacts(plan, launch, history.baselines, tuple(all_facts)))
        results = list(_results(all_facts[-1]))
        found = [result for result in results if isinstance(result, Finding)]
        findings += _causes_first([replace(f, hint=final_hint(all_facts, f)) for f in found])
        doubts += [prefix + result for result in results if isinstance(result, str)]
        doubts += [r._replace(message=prefix + r.message) for r in results if isinstance(r, Untested)]
        notes += [result.text for result in results if isinstance(result, Note)]
    if all_facts and all_facts[-1].expect.resumes and len(all_facts) == len(history.launches):
        doubts += [RELAUNCH_SKIPPED] if final_state.needs_relaunch(all_facts[-1]) else []
    elif len(history.launches) != len(planned):
        doubts.append(f"the history holds {len(history.launches)} of the scenario's {len(planned)} launches")
    if scenario.gpus and (calls := gpus.unsimulated(history, has_failed=bool(findings))):
        return Judgement(
            "invalid",
            (),
            tuple(Untested("unsimulated", call) for call in calls),
            (gpus.SIMULATED,),
            needs_real_gpus=True,
        )
    reasons = tuple(dict.fromkeys(Untested("other", one) if isinstance(one, str) else one for one in doubts))
    return Judgement(
        "fail" if findings else "invalid" if reasons else "pass",
        tuple(findings),
        reasons,
        tuple(dict.fromkeys(notes)),
        resume_cost(all_facts),
    )


def needs_relaunch(scenario: Scenario, history: History) -> bool:
    """Whether `resumes` finds the job unfinished after the launches that the history holds."""
    all_facts: list[LaunchFacts] = []
    for plan, launch in zip(scenario.launches(), history.launches, strict=False):
        all_facts.append(LaunchFacts(plan, launch, history.baselines, tuple(all_facts)))
    return final_state.needs_relaunch(all_facts[-1])


def _results(facts: LaunchFacts) -> Results:
    if not facts.launch.finished:
        yield "the launch was interrupted before its end"
    if (clock := facts.launch.clock).cut_short:
        yield f"the launch took too much real time: {'; '.join(clock.reasons)}"
        return
    yield from validity.deviations(facts.scenario, facts.launch)
    yield from validity.unobserved(facts)
    for name, check in REGISTERED.items():
        is_judged_by_resume = name == "outcome" and facts.is_relaunch
        if name not in facts.expect.ignore and not is_judged_by_resume:
            yield from check(facts)


def _causes_first(findings: list[Finding]) -> list[Finding]:
    in_time = sorted(findings, key=lambda finding: finding.t)
    # A crash is recorded as the rank leaves, which can be after its peers have failed on it.
    crashed = {p for f in in_time if f.check == "outcome" and not f.consequence for p in f.culprit_processes}
    marked: list[Finding] = []
    involved: set[Process] = set()
    for finding in in_time:
        own = {*finding.processes, *finding.culprit_processes}
        culprits = finding.culprit_processes
        explained = own & involved or crashed.intersection(culprits) or (marked and not culprits)
        marked.append(replace(finding, consequence=finding.consequence and bool(explained)))
        involved |= own
    return sorted(marked, key=lambda finding: finding.consequence)


def reproduces(known_bug: KnownBug, findings: Iterable[Finding]) -> bool:
    """Whether a listed check failed, with a message, detail or exception that matches."""
    return any(
        finding.check in known_bug.fails and re.search(known_bug.match or "", _text(finding), re.MULTILINE)
        for finding in findings
    )


def unexpected(known_bug: KnownBug, findings: Iterable[Finding]) -> list[Finding]:
    """The findings of any other check."""
    return [finding for finding in findings if finding.check not in known_bug.fails]


def _text(finding: Finding) -> str:
    """A message quotes only the gist of an exception."""
    errors = [process.error for process in finding.processes if finding.check == "outcome"]
    return "\n".join([finding.message, *finding.detail, *(error.message for error in errors if error)])
