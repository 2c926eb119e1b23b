"""Reports what a job had lost when it resumed."""

from __future__ import annotations

from dataclasses import replace

from faultlab.checks import final_state
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.file_blame import loaded_unfinished
from faultlab.checks.final_state import read_lines
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.training import causes
from faultlab.training.causes import State, Unrestored
from faultlab.training.reference import Comparison

_HINTS = {
    State.WEIGHTS: "Load the model's state_dict on every rank, after anything that initializes it.",
    State.OPTIMIZER: "Save optimizer.state_dict() with the weights, and load it on every rank.",
    State.SCHEDULER: "Save the scheduler's state_dict() after its step, and load it after the optimizer's.",
    State.DATA: "Save the epoch and the batches done in it, call set_epoch, and skip those batches.",
    State.RANDOM: "Save each rank's own generator states, and restore them just before the next step.",
}


def findings(facts: LaunchFacts, comparison: Comparison) -> Results:
    training, reference = comparison.training, comparison.reference
    unrestored = causes.unrestored(training, reference.runs)
    # If the weights cannot be compared, the job must still restore the state that it had before the fault.
    is_unseeded = training.rule.has_optimizer and not reference.has_weights
    if comparison.differences or (is_unseeded and any(item.state != State.RANDOM for item in unrestored)):
        yield _state_finding(facts, comparison, unrestored)


def _state_finding(facts: LaunchFacts, comparison: Comparison, unrestored: list[Unrestored]) -> Finding:
    """Report a final state that differs, with the most basic cause that is known."""
    if comparison.differences and comparison.differences[0].part.kind == "steps":
        # Once a step is skipped or repeated, the inputs of all later steps differ as a matter of course.
        unrestored = [item for item in unrestored if item.state in (State.WEIGHTS, State.OPTIMIZER)]
    state = unrestored[0].state if unrestored else None
    message = final_state.how_it_resumed(comparison.training)
    if state:
        message += f" without restoring its {state.value}"
    message += f"; {_effect(comparison) if comparison.differences else unrestored[0].evidence}"
    ranks = {item.rank[1] for item in unrestored if item.state == state}
    culprits = [process for process in facts.ranks if process.rank in ranks]
    blamed = loaded_unfinished(facts)
    if comparison.went_past_end:
        kind, hint = final_state.signature_kind(comparison), final_state.CHECK_STEPS_FIRST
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
