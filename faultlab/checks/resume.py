"""resume: an unfinished job, launched again, does not reach the final state of an uninterrupted run."""

from __future__ import annotations

from dataclasses import replace

from faultlab.checks import final_state, outcome
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import file_blame, loaded_unfinished
from faultlab.checks.final_state import (
    NOTHING_TO_RESUME,
    comparison_of,
    has_restarted,
    needs_relaunch,
    steps_lost,
    training_of,
)
from faultlab.findings import Finding, Note, Untested
from faultlab.scenario import Resumes
from faultlab.training import causes
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import FAULT_FREE_FAILED, NOT_COMPARABLE, Comparison
from faultlab.wording import counted

_REMEDIES = {
    "weights": "Load the model's state_dict on every rank, after anything that initializes it.",
    "optimizer state": "Save optimizer.state_dict() with the weights, and load it on every rank.",
    "scheduler state": "Save the scheduler's state_dict() after its step, and load it after the optimizer's.",
    "data position": "Save the epoch and the batches done in it, call set_epoch, and skip those batches.",
    "random state": "Save each rank's own generator states, and restore them just before the next step.",
}
_KEEP_ONE = "Remove a checkpoint only once all ranks have written the next one, as after a barrier."


def check(facts: LaunchFacts) -> Results:
    if facts.is_relaunch:
        resumes = facts.earlier[-1].expect.resumes
        assert resumes
        if facts.launch.finished:
            yield from _relaunch(facts, resumes)
    elif facts.expect.resumes and facts.ran_as_written and not needs_relaunch(facts):
        if isinstance(comparison := comparison_of(facts), Untested):
            yield comparison
        elif has_restarted(facts):
            yield from _final_state(facts, comparison, facts.expect.resumes)
        else:
            yield NOTHING_TO_RESUME


def _relaunch(facts: LaunchFacts, resumes: Resumes) -> Results:
    """Its `outcome` is judged here, as a failure to resume."""
    results = list(outcome.check(facts))
    failures = sorted(
        (one for one in results if isinstance(one, Finding)), key=lambda f: (f.consequence, f.t)
    )
    yield from (one for one in results if not isinstance(one, Finding))
    comparison = comparison_of(facts)
    if (
        isinstance(comparison, Untested) and comparison.code == FAULT_FREE_FAILED.code
    ):  # the program fails anyway, so resuming is not to blame
        yield comparison
        yield from failures
    elif failures:
        yield _failure(facts, failures[0])
    elif facts.launch.stuck:
        detail = final_state.read_lines(training_of(facts))
        message = "the relaunch never finished"
        yield facts.finding(
            "resume", message, t=facts.launch.end, kind="stuck", detail=detail, may_follow=True
        )
    elif isinstance(comparison, Untested):
        yield comparison
    elif has_succeeded(facts.launch):
        yield from _final_state(facts, comparison, resumes)
    else:
        yield f"{NOT_COMPARABLE}: the relaunch's exit status could not be observed"


def _failure(facts: LaunchFacts, failure: Finding) -> Finding:
    """How a loader fails on an incomplete save depends on where the save stopped, so that is left out."""
    blamed = file_blame(facts, failure.processes)
    error = next((process.error for process in failure.processes if process.error), None)
    if blamed and blamed.is_incomplete_save:
        signature = "resume|||incomplete save"
    elif error:
        signature = f"resume||{error.site or ''}|{error.type}"
    else:
        signature = f"resume|{failure.signature}"
    effect = failure.message.removeprefix(f"{blamed.cause}; ") if blamed else failure.message
    return replace(
        failure,
        check="resume",
        message=f"{blamed.cause}; in the relaunch, {effect}" if blamed else f"the relaunch failed: {effect}",
        detail=(*final_state.read_lines(training_of(facts)), *failure.detail),
        hint=blamed.hint if blamed else failure.hint,
        consequence=False,
        signature=signature,
    )


def _final_state(facts: LaunchFacts, comparison: Comparison, resumes: Resumes) -> Results:
    job, reference = comparison.job, comparison.reference
    yield from map(Note, comparison.notes)
    yield from comparison.doubts
    if not job.attempts:
        return
    unrestored = causes.unrestored(job, reference.jobs)
    # Where the weights cannot be compared, a job can still be held to its own state before the fault.
    shows_without_seed = job.rule.has_optimizer and not reference.has_weights
    shows_without_seed &= any(one.what != "random state" for one in unrestored)
    if comparison.differences or shows_without_seed:
        yield _differs(facts, comparison, unrestored)
    lost = steps_lost(job)
    if not job.rule.has_optimizer and job.has_loop:
        yield Note("the job has no optimizer, so each collective counts as a step")
    if resumes.max_lost is not None and not job.has_loop:
        yield "`max_lost` was not tested: the job has no optimizer, and repeats no collective"
    elif resumes.max_lost is not None and lost > resumes.max_lost:
        yield facts.finding(
            "resume",
            f"{_resumed(job)}, and repeated {counted(lost, 'step')} (allowed: {resumes.max_lost})",
            t=facts.launch.end,
            kind="steps lost",
            processes=facts.ranks,
            culprits=[] if job.loads else final_state.removers(job),
            detail=final_state.read_lines(job),
            hint=_KEEP_ONE if final_state.removers(job) and not job.loads else None,
        )


def _resumed(job: Training) -> str:
    attempt = job.attempts[-1]
    if not job.has_loop:
        return f"{attempt.name} finished"
    steps = max(map(len, attempt.inherited.values()))
    return (
        f"{attempt.name} resumed after step {steps}"
        if attempt.resumed_from
        else f"{attempt.name} started over"
    )


def _differs(facts: LaunchFacts, comparison: Comparison, unrestored: list[causes.Unrestored]) -> Finding:
    job, first = comparison.job, next(iter(comparison.differences), None)
    if first and first.part.kind == "steps":  # the inputs of later steps then differ as a matter of course
        unrestored = [one for one in unrestored if one.what in ("weights", "optimizer state")]
    what = unrestored[0].what if unrestored else None
    message = _resumed(job) + (f" without restoring its {what}" if what else "")
    message += f"; {_effect(comparison) if first else unrestored[0].evidence}"
    ranks = {one.rank[1] for one in unrestored if one.what == what}
    culprits = [process for process in facts.ranks if process.rank in ranks]
    kind, hint = what or final_state.kind_of(comparison), _REMEDIES[what] if what else None
    blamed = loaded_unfinished(facts)
    if comparison.went_past_end:
        kind, hint = final_state.kind_of(comparison), final_state.CHECK_STEPS_FIRST
    elif blamed:
        message, culprits = f"{blamed.cause}; {message}", [blamed.culprit]
        kind, hint = "incomplete save", blamed.hint
    evidence = {one.what: one.evidence for one in reversed(unrestored)}
    finding = facts.finding(
        "resume",
        message,
        t=facts.launch.end,
        kind=f"differs: {kind}",
        processes=final_state.ranks_in(facts, comparison),
        culprits=culprits,
        detail=[
            *reversed(evidence.values()),
            *final_state.difference_lines(comparison),
            *final_state.read_lines(job),
        ],
        hint=hint,
    )
    return replace(finding, is_lost_state=not (comparison.went_past_end or blamed))


def _effect(comparison: Comparison) -> str:
    first = comparison.differences[0]
    if comparison.went_past_end:
        return final_state.first_difference(comparison)
    if first.part.kind == "steps":
        return f"in all, {first.text} as in an uninterrupted run"
    return f"against an uninterrupted run, {final_state.first_difference(comparison)}"
