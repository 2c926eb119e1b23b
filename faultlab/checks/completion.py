"""The `completion` check: the job reports success without having reached the final state."""

from __future__ import annotations

from faultlab.checks import final_state
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import comparison_of, read_lines
from faultlab.findings import Note, Untested
from faultlab.training.model import has_succeeded


def check(facts: LaunchFacts) -> Results:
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
        hint=final_state.CHECK_STEPS_FIRST if comparison.went_past_end else None,
    )
