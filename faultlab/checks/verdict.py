"""Runs every check on every launch, and decides the verdict.

A run fails if any check has a finding. Otherwise it is invalid if anything went untested, and it passes only
if nothing did. Findings are ordered so that the first cause comes first, and those that follow from it are
marked as consequences. The last functions here match findings against a scenario's `known_bug`.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from faultlab.c10d.facts import NEWEST_TESTED_TORCH, release_of
from faultlab.checks import completion, final_state, missed_paths, validity
from faultlab.checks.analysis import gpus
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import RELAUNCH_SKIPPED, resume_cost
from faultlab.checks.hints import final_hint
from faultlab.findings import Checked, Finding, Judgement, Note, Untested
from faultlab.history.model import History, Process
from faultlab.scenario import KnownBug, Scenario
from faultlab.scenario.check_table import TABLE, Check
from faultlab.scenario.expect import DEFAULT_CHECKS
from faultlab.scenario.unused import asked_checks, reasons_invalid


def _function_of(check: Check) -> Callable[[LaunchFacts], Results]:
    module = importlib.import_module(f"faultlab.checks.{check.module or check.name}")
    return getattr(module, f"check_{check.name}" if check.module else "check")  # type: ignore[no-any-return]


REGISTERED = {check.name: _function_of(check) for check in TABLE}
_CUT_OFF = Untested("incomplete-history", "the history is cut off")
END_NOT_TESTED = "the job was stopped as `stop_after` says, so its end was not tested"
_NOT_REQUEUED = "the job has asked Slurm to requeue it; to follow it there, expect that it `resumes`"
_LACKS = ("missing-output", "missing-file", "missing-value")
_WRONG_SCENARIO = Untested(
    "wrong-scenario",
    "the history has a fault that this scenario lacks; judge it with the scenario that was run",
)


def judge(scenario: Scenario, history: History) -> Judgement:
    """Judge a recorded run. Each launch is judged on its own, and the worst verdict wins."""
    if reason := validity.out_of_memory(history):
        return Judgement("invalid", untested=(reason,))
    planned = scenario.launches()
    findings: list[Finding] = []
    warnings: list[Finding] = []
    all_facts: list[LaunchFacts] = []
    untested = [_CUT_OFF] if history.cut_off else []
    untested += [Untested("untestable-scenario", message) for message in reasons_invalid(scenario)]
    notes = [gpus.SIMULATED] if scenario.gpus else []
    notes += _untested_releases(history)
    if any(launch.stopped for launch in history.launches):
        notes.append(END_NOT_TESTED)
    if len(planned) == len(history.launches) and history.launches[-1].requeued is not None:
        notes.append(_NOT_REQUEUED)
    checked: list[str] = []
    for plan, launch in zip(planned, history.launches, strict=False):
        prefix = f"launch {launch.number}: " if scenario.then or len(history.launches) > 1 else ""
        results: list[Checked | Finding | Untested | Note] = [_WRONG_SCENARIO]
        if all(firing.index < len(plan.faults) for firing in launch.firings):
            all_facts.append(LaunchFacts(plan, launch, history.baselines, tuple(all_facts)))
            results = list(map(_unless_due_at_the_end, _results(all_facts[-1])))
        found = [r for r in results if isinstance(r, Finding) and r.severity == "failure"]
        warnings += [r for r in results if isinstance(r, Finding) and r.severity == "warning"]
        found = _causes_first([replace(f, hint=final_hint(all_facts[-1], f)) for f in found])
        findings += [missed_paths.explained(history.launches[: launch.number], f) for f in found[:1]] + found[
            1:
        ]
        untested += [Untested(r.code, prefix + r.message) for r in results if isinstance(r, Untested)]
        notes += [result.text for result in results if isinstance(result, Note)]
        checked += [result.text for result in results if isinstance(result, Checked)]
    if all_facts and all_facts[-1].expect.resumes and len(all_facts) == len(history.launches):
        if final_state.needs_relaunch(all_facts[-1]):
            untested.append(RELAUNCH_SKIPPED)
    elif len(history.launches) != len(planned):
        message = f"the history holds {len(history.launches)} of the scenario's {len(planned)} launches"
        untested.append(Untested("incomplete-history", message))
    if scenario.gpus and (calls := gpus.unsimulated(history, has_failed=bool(findings))):
        unsimulated = tuple(Untested("unsimulated", call) for call in calls)
        return Judgement("invalid", (), unsimulated, (gpus.SIMULATED,), needs_real_gpus=True)
    return Judgement(
        "fail" if findings else "invalid" if untested else "pass",
        tuple(findings),
        tuple(dict.fromkeys(untested)),
        tuple(dict.fromkeys(notes)),
        resume_cost(all_facts[-1]) if all_facts else None,
        tuple(warnings),
        checked=tuple(dict.fromkeys(checked)),
    )


def _untested_releases(history: History) -> list[str]:
    """Return a note for each release of torch that a rank has used, if it is newer than any tested."""
    versions = {process.torch for launch in history.launches for process in launch.processes if process.torch}
    major, minor = NEWEST_TESTED_TORCH
    return [
        f"torch {version} is newer than any that faultlab was tested on ({major}.{minor}), so it may have "
        "calls or failures that faultlab does not see; look for a newer faultlab"
        for version in sorted(versions)
        if release_of(version) > NEWEST_TESTED_TORCH
    ]


def _unless_due_at_the_end(
    result: Checked | Finding | Untested | Note,
) -> Checked | Finding | Untested | Note:
    """Do not blame a rank for what it might yet have printed, written or returned when it was stopped."""
    if not (isinstance(result, Finding) and result.code in _LACKS):
        return result
    if all(process.was_cut_off for process in result.processes):
        return Untested("stopped", f"when `stop_after` ended the job, {result.message}")
    return result


def needs_relaunch(scenario: Scenario, history: History) -> bool:
    """Return whether `resumes` finds the job unfinished after the launches that the history holds."""
    return not validity.out_of_memory(history) and final_state.needs_relaunch(
        _facts_of(scenario, history)[-1]
    )


def needs_fault_free_runs(scenario: Scenario, history: History, *, trains_or_saves: bool) -> bool:
    """Return whether `completion`, which the scenario has not asked for, has a success to verify.

    Set `trains_or_saves` if an earlier run has shown that the program does.
    """
    if history.baselines or not any(launch.firings for launch in history.launches):
        return False
    return any(completion.needs_runs(facts, trains_or_saves) for facts in _facts_of(scenario, history))


def _facts_of(scenario: Scenario, history: History) -> list[LaunchFacts]:
    all_facts: list[LaunchFacts] = []
    for plan, launch in zip(scenario.launches(), history.launches, strict=False):
        all_facts.append(LaunchFacts(plan, launch, history.baselines, tuple(all_facts)))
    return all_facts


def _results(facts: LaunchFacts) -> Results:
    if not facts.launch.finished:
        yield Untested("interrupted", "the launch was interrupted before its end")
    clock = facts.launch.clock
    if clock.cut_short:
        why = "; ".join(clock.reasons)
        yield Untested(
            "real-time-limit", f"the launch took too much real time for faultlab's own limit: {why}"
        )
        return
    yield from validity.deviations(facts.scenario, facts.launch)
    yield from validity.unobserved(facts)
    for name, check in REGISTERED.items():
        is_judged_by_resume = name == "outcome" and facts.is_relaunch
        if name not in facts.expect.ignore and not is_judged_by_resume:
            results = list(check(facts))
            yield from results
            if _applies(name, facts) and not any(isinstance(result, Untested) for result in results):
                yield Checked(name)


def _applies(check: str, facts: LaunchFacts) -> bool:
    """Return whether a check had something to judge. Those on training yield their own `Checked`."""
    launch = facts.launch
    if check in ("outcome", "hang", "cleanup", "leak"):
        return bool(launch.processes)
    if check == "mismatch":
        return any(len(group.members) > 1 for group in launch.groups)
    if check == "writers":
        return launch.nodes > 1 and launch.storage != "local"
    if check == "abort":
        return bool(launch.aborts)
    is_asked_for = facts.ran_as_written and check in asked_checks(facts.expect)
    return is_asked_for and check not in DEFAULT_CHECKS.values()


def _causes_first(findings: list[Finding]) -> list[Finding]:
    """Sort findings by time with consequences last, and clear that mark where no earlier finding fits."""
    in_time = sorted(findings, key=lambda finding: finding.t)
    # A crash is recorded as the rank leaves, which can be after its peers have failed on it.
    crashed = {p for f in in_time if f.check == "outcome" and not f.consequence for p in f.culprit_processes}
    ordered: list[Finding] = []
    involved: set[Process] = set()
    for finding in in_time:
        named = {*finding.processes, *finding.culprit_processes}
        culprits = finding.culprit_processes
        explained = named & involved or crashed.intersection(culprits) or (ordered and not culprits)
        ordered.append(replace(finding, consequence=finding.consequence and bool(explained)))
        involved |= named
    return sorted(ordered, key=lambda finding: finding.consequence)


def reproduces(known_bug: KnownBug, findings: Iterable[Finding]) -> bool:
    """Return whether a listed check failed with a message, detail or exception that matches."""
    return any(
        finding.check in known_bug.fails and re.search(known_bug.match or "", _text(finding), re.MULTILINE)
        for finding in findings
    )


def unexpected(known_bug: KnownBug, findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings of the checks that the known bug does not list."""
    return [finding for finding in findings if finding.check not in known_bug.fails]


def _text(finding: Finding) -> str:
    """Return the text to match. It includes whole exceptions, because a message quotes only one line."""
    errors = [process.error for process in finding.processes if finding.check == "outcome"]
    return "\n".join([finding.message, *finding.detail, *(error.message for error in errors if error)])
