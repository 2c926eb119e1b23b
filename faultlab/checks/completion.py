"""The `completion` check: the job reports success without having reached the final state.

If the scenario asks for this check, every success is compared with the fault-free runs. By default only a
success after a harmful fault is, and only in a program that trains or saves. Some faults give a sound job
another final state, so `_claim_of` decides what a success stands for. Where the default check cannot compare,
it leaves a note, and the run can still pass.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from faultlab.checks import final_state, samples
from faultlab.checks.analysis.endings import is_clean, states_ending
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import comparison_of, read_lines
from faultlab.findings import Checked, Finding, Note, Untested
from faultlab.history.model import Call, Launch, Process
from faultlab.scenario import Fault
from faultlab.scenario.placeholders import literal
from faultlab.training.files import Folder
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import NOT_COMPARABLE, Comparison
from faultlab.wording import call_at, describe_ranks

_KEY = "complete_on_success"
_NO_SAFE_RUN = f"no fault-free run could be made in the sandbox; set `{_KEY}: true` to make them outside it"


class _Claim(NamedTuple):
    """What a success stands for."""

    is_whole: bool = True  # If not, it stands only for the files that a fault-free run leaves.
    survivors: Sequence[Process] = ()  # If the job as a whole has failed, only these ranks make the claim.


def check(facts: LaunchFacts) -> Results:
    if (claim := _claim_of(facts)) is None:
        return
    if facts.expect.asks_for(_KEY) and not claim.survivors:
        yield from _compare(facts, claim)
    elif reason := _why_not_compared(facts, claim):
        yield Note(f"completion was not checked: {reason}")
    elif facts.baselines and trains_or_saves(facts.baselines[0].launches):
        for result in _compare(facts, claim):
            yield _as_note(result) if isinstance(result, Untested) else result


def trains_or_saves(launches: Sequence[Launch]) -> bool:
    """Return whether an optimizer took a step, or a checkpoint was written."""
    if any(call.op == "step" for launch in launches for call in launch.calls):
        return True
    has_written = any(process.state.contents for launch in launches for process in launch.processes)
    return has_written and bool(Training(launches).saves)


def needs_runs(facts: LaunchFacts, is_known_to_work: bool) -> bool:
    """Return whether the default check needs fault-free runs, and may make them."""
    claim = _claim_of(facts)
    if claim is None or _files_outside(facts):
        return False
    return is_known_to_work or _may_train_or_save(facts, claim)


def _claim_of(facts: LaunchFacts) -> _Claim | None:
    """Return what the job has claimed to have done, or None if there is nothing to verify."""
    expect, launch = facts.expect, facts.launch
    if not (expect.is_on(_KEY) and facts.ran_as_written) or launch.clock.cut_short:
        return None
    succeeded = has_succeeded(launch)
    if succeeded and expect.asks_for(_KEY):
        return _Claim()
    faults = [facts.fault(firing) for firing in launch.firings]
    if facts.is_harmless or expect.resumes or _is_left_to_outcome(facts) or any(map(_undoes_work, faults)):
        return None
    # A function with its own faults is a test, which may well catch them and return. A search sets `sandbox`.
    if _is_function(facts) and facts.scenario.sandbox is None:
        return None
    if not succeeded:
        survivors = _survivors_that_hid_an_error(facts)
        return _Claim(False, survivors) if survivors and not _has_saved_since_fault(facts) else None
    was_restarted = final_state.has_restarted(facts)
    has_shrunk = len(_last_attempt(facts)) != sum(rank.attempt == 1 for rank in launch.ranks)
    # A job may leave out a step whose data are corrupt, and fewer ranks compute other weights.
    may_differ = has_shrunk or any(fault.effect.corrupts for fault in faults)
    was_told_to_stop = not was_restarted and any(map(_asks_to_stop, faults))
    if (may_differ or was_told_to_stop) and _has_saved_since_fault(facts):
        return None
    return _Claim(is_whole=not may_differ)


def _is_left_to_outcome(facts: LaunchFacts) -> bool:
    """Return whether the scenario itself says if status 0 is a right answer to its faults."""
    succeeded = (rank for rank in facts.ranks if rank.exit and rank.exit.code == 0)
    return bool(facts.expect.command_exit) or any(states_ending(facts.asked[rank]) for rank in succeeded)


def _undoes_work(fault: Fault) -> bool:
    """Return whether the fault itself leaves work undone, in a way that no program could notice."""
    return fault.effect.replaces_call == "skip" or (fault.do == "exit" and fault.code == 0)


def _asks_to_stop(fault: Fault) -> bool:
    effect = fault.effect
    return bool(effect.signal) and not (effect.is_final or effect.freezes or effect.resumes)


def _is_function(facts: LaunchFacts) -> bool:
    scenario = facts.scenario
    return not scenario.command and (not scenario.run or scenario.function is not None)


def _last_attempt(facts: LaunchFacts) -> list[Process]:
    newest = max((rank.attempt for rank in facts.launch.ranks), default=1)
    return [rank for rank in facts.launch.ranks if rank.attempt == newest]


def _survivors_that_hid_an_error(facts: LaunchFacts) -> list[Process]:
    """Return the ranks that exited 0 after a failed wait, if no launcher reports a status for the job."""
    if facts.scenario.command or _is_function(facts) or not facts.launch.has_default_checks:
        return []
    survivors = [rank for rank in facts.ranks if not facts.is_victim(rank)]
    if not all(rank.exit and not rank.exit.ended_as and is_clean(rank, rank.exit) for rank in survivors):
        return []
    return [rank for rank in survivors if any(wait.ended == "raised" for wait in facts.waits[rank])]


def _has_saved_since_fault(facts: LaunchFacts) -> bool:
    """Return whether the last save is whole, and was begun after the fault or holds every step."""
    if not any(process.state.contents for process in facts.launch.processes):
        return False
    training = Training([facts.launch])
    if not training.saves or any(file.is_torn for file in training.saves[-1].files):
        return False
    last = training.saves[-1]
    return last.step >= training.steps or any(file.write.t > facts.harm_s for file in last.files)


def _may_train_or_save(facts: LaunchFacts, claim: _Claim) -> bool:
    """Return whether the program trains or saves, or else whether the fault may have kept it from that.

    Most programs that outlive a peer only test their error handling. For those, a fault-free run is spent on
    finding out only in the sandbox, where a search and its reproducers run.
    """
    if trains_or_saves([facts.launch]):
        return True
    harm = facts.latest_harm()
    if harm and all(rank.started > harm.t for rank in _last_attempt(facts)):
        return False
    return bool(facts.scenario.confinement) or not claim.survivors


def _files_outside(facts: LaunchFacts) -> str | None:
    """Say which files of the user's a fault-free run would share with this one, if any."""
    scenario = facts.scenario
    if scenario.cwd and literal(scenario.cwd) and not scenario.has_private_copy:
        return "the job works in your own folder; set `copy_cwd: true`"
    for file in Folder([each.launch for each in facts.so_far]).present.values():
        is_private = any(file.changes[-1].call.detail.get(key) for key in ("copy", "cache", "compiler"))
        if os.path.isabs(file.path) and not is_private and file.mode != "append":
            return f"the job writes {file.path}, outside the run's folder; write it under ${{workdir}}"
    return None


def _why_not_compared(facts: LaunchFacts, claim: _Claim) -> str | None:
    """Return why the default check could not compare a job that may well train or save."""
    if not facts.baselines:
        return (_files_outside(facts) or _NO_SAFE_RUN) if _may_train_or_save(facts, claim) else None
    if len(facts.baselines) > 1:
        return None
    launches = facts.baselines[0].launches
    if any(launch.refusals for launch in launches):
        return _NO_SAFE_RUN
    has_work = trains_or_saves([facts.launch]) or trains_or_saves(launches)
    return "a fault-free run did not end well, or did no work" if has_work else None


def _as_note(reason: Untested) -> Note:
    return Note(reason.message.replace(NOT_COMPARABLE, "completion was not checked"))


def _compare(facts: LaunchFacts, claim: _Claim) -> Results:
    comparison = comparison_of(facts)
    if isinstance(comparison, Untested):
        yield comparison
        return
    if not claim.is_whole:
        if missing := _only_missing_files(comparison, claim):
            yield _false_success(facts, missing, claim)
        elif comparison.reference.first.saves and not claim.survivors:
            yield Checked("completion")
        return
    yield from map(Note, comparison.notes)
    yield from comparison.untested
    if comparison.failed_save and not comparison.differences:
        yield _ignored_failure(facts, comparison.failed_save)
    elif comparison.differences:
        # If the job was resumed on the way, the samples that it repeated or skipped are the better answer.
        fed = (
            []
            if facts.expect.resumes
            else samples.findings(facts, comparison.training, comparison.reference.runs)
        )
        slips = [result for result in fed if isinstance(result, Finding)]
        yield from slips or [_false_success(facts, comparison, claim)]
    elif not comparison.untested:
        yield Checked("completion")


def _only_missing_files(comparison: Comparison, claim: _Claim) -> Comparison | None:
    """Return the comparison with only the files that the claiming ranks lack, or None if there are none."""
    writers = {rank.rank for rank in claim.survivors}
    missing = [
        found
        for found in comparison.differences
        if found.part.kind == "file" and found.part.file
        if not writers or found.part.file.writer.rank in writers
    ]
    return replace(comparison, differences=missing, is_short=True, went_past_end=False) if missing else None


def _false_success(facts: LaunchFacts, comparison: Comparison, claim: _Claim) -> Finding:
    first, harm = comparison.differences[0], facts.latest_harm()
    victims, cause = final_state.blame_fault(facts, harm)
    against = "" if comparison.went_past_end or first.part.kind == "file" else "against a fault-free run, "
    who = describe_ranks(claim.survivors) if claim.survivors else "the job"
    return facts.finding(
        "completion",
        f"{cause}{who} {final_state.claimed(facts)}, but {against}{final_state.first_difference(comparison)}",
        code="false-success",
        kind=final_state.signature_kind(comparison),
        processes=claim.survivors or final_state.differing_ranks(facts, comparison),
        culprits=victims or ([first.file.writer] if first.file else []),
        calls=[harm.call] if harm and harm.call else [],
        detail=[
            *final_state.difference_lines(comparison),
            *([first.file.history()] if first.file else []),
            *read_lines(comparison.training),
        ],
        hint=_hint(facts, comparison),
    )


def _ignored_failure(facts: LaunchFacts, call: Call) -> Finding:
    """Warn of a job that outlives a failed save. Only its end could show whether it does so at the last."""
    return facts.finding(
        "completion",
        f"{call_at(call)} failed on {call.process.name}, and the job trained on without that checkpoint; "
        "it was stopped before its end, so its last save was not tested",
        code="failed-save-ignored",
        kind="failed save ignored",
        severity="warning",
        blame=(call.site, call.library),
        processes=[call.process],
        culprits=[call.process],
        calls=[call],
        hint="Make sure that the job exits with a status other than 0 if its last save fails.",
    )


def _hint(facts: LaunchFacts, comparison: Comparison) -> str | None:
    if comparison.went_past_end:
        return final_state.CHECK_STEPS_FIRST
    if facts.expect.asks_for(_KEY) or final_state.has_restarted(facts):
        return None
    return (
        "Exit with a status other than 0 if the work is not done, as by raising the error again. "
        f"If status 0 is right here, set `{_KEY}: false`."
    )
