"""The two checks that compare a job's final state with that of a fault-free run.

- `resume`: an unfinished job, launched again, crashes or hangs, ends in another state, or repeats more steps
  than `max_lost`. It judges the relaunch, or the first launch if its launcher restarted the job.
- `completion`: the job reports success without having reached the final state.
"""

from __future__ import annotations

from dataclasses import replace

from faultlab.checks import final_state, outcome
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import file_blame, loaded_unfinished
from faultlab.checks.final_state import comparison_of, read_lines, training_of
from faultlab.findings import Finding, Note, Untested
from faultlab.grouping import grouped
from faultlab.scenario import Resumes
from faultlab.training import causes
from faultlab.training.causes import State, Unrestored
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import FAULT_FREE_FAILED, Comparison, not_compared
from faultlab.wording import counted

_HINTS = {
    State.WEIGHTS: "Load the model's state_dict on every rank, after anything that initializes it.",
    State.OPTIMIZER: "Save optimizer.state_dict() with the weights, and load it on every rank.",
    State.SCHEDULER: "Save the scheduler's state_dict() after its step, and load it after the optimizer's.",
    State.DATA: "Save the epoch and the batches done in it, call set_epoch, and skip those batches.",
    State.RANDOM: "Save each rank's own generator states, and restore them just before the next step.",
}
_CHECK_STEPS_FIRST = "Compare the loaded step count with the total before the first step, and not after it."
_KEEP_ONE = "Remove a checkpoint only once all ranks have written the next one, as after a barrier."
_NO_LOOP = Untested(
    "no-loop", "`max_lost` was not tested: the job has no optimizer, and repeats no collective"
)


def check_resume(facts: LaunchFacts) -> Results:
    if facts.is_relaunch:
        resumes = facts.earlier[-1].expect.resumes
        assert resumes
        if facts.launch.finished:
            yield from _judge_relaunch(facts, resumes)
    elif facts.expect.resumes and facts.ran_as_written and not final_state.needs_relaunch(facts):
        comparison = comparison_of(facts)
        if isinstance(comparison, Untested):
            yield comparison
        elif final_state.has_restarted(facts):
            yield from _judge_final_state(facts, comparison, facts.expect.resumes)
        else:
            yield final_state.NOTHING_TO_RESUME


def _judge_relaunch(facts: LaunchFacts, resumes: Resumes) -> Results:
    """Judge the relaunch. Its `outcome` check runs here, to report a crash as a failure to resume."""
    results = list(outcome.check(facts))
    yield from (result for result in results if not isinstance(result, Finding))
    failures = sorted((r for r in results if isinstance(r, Finding)), key=lambda f: (f.consequence, f.t))
    comparison = comparison_of(facts)
    if isinstance(comparison, Untested) and comparison.code == FAULT_FREE_FAILED.code:
        yield comparison  # The program fails anyway, so resuming is not to blame.
        yield from failures
    elif failures:
        yield _as_failure_to_resume(facts, failures[0])
    elif facts.launch.stuck:
        message, detail = "the relaunch never finished", read_lines(training_of(facts))
        yield facts.finding("resume", message, kind="stuck", detail=detail, may_follow=True)
    elif isinstance(comparison, Untested):
        yield comparison
    elif has_succeeded(facts.launch):
        yield from _judge_final_state(facts, comparison, resumes)
    else:
        yield not_compared("relaunch-exit-unknown", "the relaunch's exit status could not be observed")


def _as_failure_to_resume(facts: LaunchFacts, failure: Finding) -> Finding:
    blamed = file_blame(facts, failure.processes)
    error = next((process.error for process in failure.processes if process.error), None)
    if blamed and blamed.is_incomplete_save:
        # The loader's error depends on where the save stopped, so it would split one bug into many.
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
        detail=(*read_lines(training_of(facts)), *failure.detail),
        hint=blamed.hint if blamed else failure.hint,
        consequence=False,
        signature=signature,
    )


def _judge_final_state(facts: LaunchFacts, comparison: Comparison, resumes: Resumes) -> Results:
    training, reference = comparison.training, comparison.reference
    yield from map(Note, comparison.notes)
    yield from comparison.untested
    if not training.attempts:
        return
    unrestored = causes.unrestored(training, reference.runs)
    # If the weights cannot be compared, the job must still restore the state that it had before the fault.
    is_unseeded = training.rule.has_optimizer and not reference.has_weights
    if comparison.differences or (is_unseeded and any(item.state != State.RANDOM for item in unrestored)):
        yield _state_finding(facts, comparison, unrestored)
    if not training.rule.has_optimizer and training.has_loop:
        yield Note("the job has no optimizer, so each collective counts as a step")
    if resumes.max_lost is not None and not training.has_loop:
        yield _NO_LOOP
    elif resumes.max_lost is not None and training.steps_lost > resumes.max_lost:
        yield _lost_steps_finding(facts, training, resumes.max_lost)


def _how_it_resumed(training: Training) -> str:
    attempt = training.attempts[-1]
    if not training.has_loop:
        return f"{attempt.name} finished"
    if attempt.resumed_from:
        return f"{attempt.name} resumed after step {attempt.steps_inherited}"
    return f"{attempt.name} started over"


def _lost_steps_finding(facts: LaunchFacts, training: Training, max_lost: int) -> Finding:
    """Report too many repeated steps. If nothing was left to load, blame who last removed a checkpoint."""
    changes = [] if training.loads else final_state.last_changes(training)
    removers = [change.process for change in changes if change.kind == "remove"]
    repeated = counted(training.steps_lost, "step")
    return facts.finding(
        "resume",
        f"{_how_it_resumed(training)}, and repeated {repeated} (allowed: {max_lost})",
        kind="steps lost",
        processes=facts.ranks,
        culprits=removers[-1:],
        detail=read_lines(training),
        hint=_KEEP_ONE if removers else None,
    )


def _state_finding(facts: LaunchFacts, comparison: Comparison, unrestored: list[Unrestored]) -> Finding:
    """Report a final state that differs, with the most basic cause that is known."""
    if comparison.differences and comparison.differences[0].part.kind == "steps":
        # Once a step is skipped or repeated, the inputs of all later steps differ as a matter of course.
        unrestored = [item for item in unrestored if item.state in (State.WEIGHTS, State.OPTIMIZER)]
    state = unrestored[0].state if unrestored else None
    message = _how_it_resumed(comparison.training)
    if state:
        message += f" without restoring its {state.value}"
    message += f"; {_effect(comparison) if comparison.differences else unrestored[0].evidence}"
    ranks = {item.rank[1] for item in unrestored if item.state == state}
    culprits = [process for process in facts.ranks if process.rank in ranks]
    blamed = loaded_unfinished(facts)
    if comparison.went_past_end:
        kind, hint = final_state.signature_kind(comparison), _CHECK_STEPS_FIRST
    elif blamed:
        kind, hint = "incomplete save", blamed.hint
        message, culprits = f"{blamed.cause}; {message}", [blamed.culprit]
    elif state:
        kind, hint = state.value, _HINTS[state]
    else:
        kind, hint = final_state.signature_kind(comparison), None
    evidence = [alike[0].evidence for alike in grouped(unrestored, lambda item: item.state)]
    finding = facts.finding(
        "resume",
        message,
        kind=f"differs: {kind}",
        processes=final_state.differing_ranks(facts, comparison),
        culprits=culprits,
        detail=[*evidence, *final_state.difference_lines(comparison), *read_lines(comparison.training)],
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


def check_completion(facts: LaunchFacts) -> Results:
    if not (facts.expect.complete_on_success and facts.ran_as_written and has_succeeded(facts.launch)):
        return
    comparison = comparison_of(facts)
    if isinstance(comparison, Untested):
        yield comparison
        return
    yield from map(Note, comparison.notes)
    yield from comparison.untested
    if not comparison.differences:
        return
    first, harm = comparison.differences[0], facts.latest_harm()
    victims, cause = final_state.blame_fault(facts, harm)
    against = "" if comparison.went_past_end or first.part.kind == "file" else "against a fault-free run, "
    yield facts.finding(
        "completion",
        f"{cause}the job reported success, but {against}{final_state.first_difference(comparison)}",
        kind=final_state.signature_kind(comparison),
        processes=final_state.differing_ranks(facts, comparison),
        culprits=victims or ([first.file.writer] if first.file else []),
        calls=[harm.call] if harm and harm.call else [],
        detail=[
            *final_state.difference_lines(comparison),
            *([first.file.history()] if first.file else []),
            *read_lines(comparison.training),
        ],
        hint=_CHECK_STEPS_FIRST if comparison.went_past_end else None,
    )
