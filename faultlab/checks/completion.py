"""completion: the job reports success without having reached the final state of a fault-free run."""

from __future__ import annotations

from faultlab.checks import final_state
from faultlab.checks.analysis.blame import fault_activity
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import comparison_of
from faultlab.findings import Note, Untested
from faultlab.training.model import has_succeeded


def check(facts: LaunchFacts) -> Results:
    if not (facts.expect.complete_on_success and facts.ran_as_written and has_succeeded(facts.launch)):
        return
    if isinstance(comparison := comparison_of(facts), Untested):
        yield comparison
        return
    yield from map(Note, comparison.notes)
    yield from comparison.doubts
    if not comparison.differences:
        return
    first, harm = comparison.differences[0], facts.latest_harm()
    victims = facts.all_targets(harm) if harm else []
    cause = f"{fault_activity(facts, harm, victims[0]).of(victims)}; " if harm and victims else ""
    effect = final_state.first_difference(comparison)
    against = "" if comparison.went_past_end or first.part.kind == "file" else "against a fault-free run, "
    writers = [first.file.write.process] if first.file else []
    yield facts.finding(
        "completion",
        f"{cause}the job reported success, but {against}{effect}",
        t=facts.launch.end,
        kind=final_state.kind_of(comparison),
        processes=final_state.ranks_in(facts, comparison),
        culprits=victims or writers,
        calls=[harm.call] if harm and harm.call else [],
        detail=[
            *final_state.difference_lines(comparison),
            *([first.file.history()] if first.file else []),
            *final_state.read_lines(comparison.job),
        ],
        hint=final_state.CHECK_STEPS_FIRST if comparison.went_past_end else None,
    )
