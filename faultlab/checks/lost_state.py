"""Reports what a job had lost when it resumed, with one finding for each thing.

The restart itself shows most of that (see `training/losses.py`). The final state is the safety net: any
difference in it that no loss explains is a finding of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from faultlab.checks import final_state, samples
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.final_state import at_the_end, how_it_resumed, read_lines
from faultlab.findings import Finding, Severity
from faultlab.grouping import by_key
from faultlab.history.model import Process
from faultlab.protocol.variables import last_part
from faultlab.training import ledger, losses
from faultlab.training.changes import Change
from faultlab.training.differences import Difference, thing_of
from faultlab.training.model import RankKey
from faultlab.training.reference import Comparison
from faultlab.training.restarts import Line, Loss
from faultlab.wording import first_few, listed

_MOST_SUSPECTS = 3
_LOST_SCHEDULE = "resume|||learning-rate: learning rate"
_COUNT_ONCE = (
    "The job does not resume at the first step or epoch that it has not done. "
    "Look for an offset of one between the save and the load."
)
_KEEP_POSITION = (
    "The weights, the optimizer and the generators were restored, but the data does not go on where it was. "
    "For an exact resume, carry over the loader's whole position, with whatever it has buffered."
)
_WRITE_FIRST = (
    "A relaunch starts after the point at which this file is written. Write it before the checkpoint that "
    "the job resumes from, or write it also when no step is left to take."
)


def findings(facts: LaunchFacts, comparison: Comparison) -> Results:
    may_skip = any(loss.may_skip_steps for loss in comparison.losses)
    fed = list(samples.findings(facts, comparison.training, comparison.reference.runs, may_skip=may_skip))
    is_misfed = any(isinstance(result, Finding) for result in fed)
    found = [_loss_finding(facts, comparison, loss) for loss in comparison.losses]
    if comparison.went_past_end:
        fed = [result for result in fed if not isinstance(result, Finding)]
    if comparison.went_past_end or not is_misfed:
        found += _unexplained_training(facts, comparison)
    found += _files(facts, comparison)
    yield from sorted([*found, *(r for r in fed if isinstance(r, Finding))], key=lambda f: f.severity)
    yield from (result for result in fed if not isinstance(result, Finding))
    if comparison.minor and not (found or is_misfed):
        yield _minor_finding(facts, comparison)


def loss_behind(finding: Finding, comparison: Comparison) -> Loss | None:
    return {f"resume|||{loss.code}: {loss.subject}": loss for loss in comparison.losses}.get(
        finding.signature
    )


def _finding(
    facts: LaunchFacts,
    comparison: Comparison,
    message: str,
    code: str,
    subject: str,
    *,
    title: str = "",
    detail: Sequence[str] = (),
    hint: str | None = None,
    line: Line = (None, None),
    severity: Severity = "failure",
    ranks: Sequence[RankKey] = (),
) -> Finding:
    affected = _processes(facts, ranks)
    return facts.finding(
        "resume",
        message,
        kind=f"{code}: {subject}",
        code=code,
        title=title,
        severity=severity,
        blame=line,
        processes=affected or final_state.differing_ranks(facts, comparison),
        culprits=affected,
        detail=[*detail, *read_lines(comparison.training)],
        hint=hint,
    )


def _processes(facts: LaunchFacts, ranks: Sequence[RankKey]) -> list[Process]:
    numbers = {key[1] for key in ranks}
    return [process for process in facts.ranks if process.rank in numbers]


def _loss_finding(facts: LaunchFacts, comparison: Comparison, loss: Loss) -> Finding:
    message = f"{how_it_resumed(comparison.training, loss.attempt)} {loss.clause}"
    detail, departure = list(loss.evidence), comparison.trajectory.departure
    moving = [each for each in comparison.losses if each.moves_weights]
    if departure and moving == [loss] and departure.tensor:
        message += f"; {_effect(comparison)}"
    elif claimed := [diff for diff in comparison.differences if _is_claimed(diff, loss)]:
        detail.append(f"{at_the_end(comparison.training)}: {claimed[0].text}")
    if loss.severity == "warning" and (suspects := _masked(comparison)):
        detail.append(f"so it cannot be told whether it matters that these began anew: {first_few(suspects)}")
    return _finding(
        facts, comparison, message, loss.code, loss.subject, title=_title_of(loss),
        detail=detail, hint=loss.hint, line=loss.line, severity=loss.severity, ranks=loss.ranks,
    )  # fmt: skip


def _title_of(loss: Loss) -> str:
    """Say which thing was lost, if the code stands for several."""
    if loss.code == "state-of-another-rank":
        return _of_another_rank(loss.subject)
    if loss.code == "samples":
        return f"a resume draws the {loss.subject} of the data set anew"
    is_clause_short = loss.code in ("state-not-restored", "state-changed-by-save")
    return f"the job resumes {loss.clause}" if is_clause_short else ""


def _of_another_rank(subject: str) -> str:
    return f"a rank resumes with another rank's {subject}"


def _masked(comparison: Comparison) -> list[str]:
    """Return the sums and counters that began anew, whose effect other random numbers would hide."""
    found = losses.suspects(comparison.training, comparison.reference.runs, comparison.trajectory)
    named = " ".join(loss.clause for loss in comparison.losses)
    return [item.title for item in found if item.expected.kind == "running" and item.title not in named]


def _effect(comparison: Comparison) -> str:
    return f"against an uninterrupted run, {final_state.first_difference(comparison)}"


def _unexplained_training(facts: LaunchFacts, comparison: Comparison) -> Iterator[Finding]:
    """Report a wrong number of steps, or weights that depart although all that was compared was restored."""
    resumed, kinds = how_it_resumed(comparison.training), {diff.part.kind for diff in comparison.differences}
    detail = final_state.difference_lines(comparison)
    if comparison.went_past_end:
        message = f"{resumed}; {final_state.first_difference(comparison)}"
        yield _finding(
            facts, comparison, message, "samples", "steps after the end",
            title="a resumed job trains on past its end", detail=detail, hint=final_state.CHECK_STEPS_FIRST,
        )  # fmt: skip
    elif "steps" in kinds:
        # A lost counter or best score may well end the training at another step.
        if all(
            loss.subject in ("weights", "optimizer state") or loss.severity == "warning"
            for loss in comparison.losses
        ):
            in_all = "" if comparison.training.is_stopped else "in all, "
            message = f"{resumed}; {in_all}{comparison.differences[0].text} as in an uninterrupted run"
            yield _finding(
                facts,
                comparison,
                message,
                "state-not-restored",
                "step count",
                title="a resumed job takes another number of steps",
                detail=detail,
                hint=_COUNT_ONCE,
            )
    elif "weights" in kinds and not any(loss.moves_weights for loss in comparison.losses):
        suspects = losses.suspects(comparison.training, comparison.reference.runs, comparison.trajectory)
        if other := _other_samples(comparison):
            suspects = list(filter(_may_choose_samples, suspects))
        if other and not suspects:
            before = [each for each in comparison.training.attempts if each.steps_inherited < other.step]
            resumed = how_it_resumed(comparison.training, before[-1])
            message = (
                f"{resumed}, and from step {other.step} on, rank {other.rank[1]} trains on other samples "
                "than in an uninterrupted run"
            )
            yield _finding(
                facts, comparison, message, "samples", "other",
                title="a resumed job trains on other samples", detail=detail, hint=_KEEP_POSITION,
            )  # fmt: skip
            return
        lines = [item.evidence for item in suspects[:_MOST_SUSPECTS]]
        code, subject, clause = "state-not-restored", "unknown", ""
        title = "the weights differ after a resume"
        hint = (
            "The weights, the optimizer and the learning rate were restored. Something else that decides a "
            "step was not, such as a value that the job computes from the steps of this launch alone."
        )
        if suspects and (owner := suspects[0].owner) and not suspects[0].began_anew:
            code, subject = "state-of-another-rank", suspects[0].title
            clause = f" and gave rank {suspects[0].rank[1]} the {subject} of rank {owner[1]}"
            title = _of_another_rank(subject)
            hint = f"The ranks differ in {subject}, so save that of each rank, and give each its own back."
        elif suspects:
            names = [item.title for item in suspects[:_MOST_SUSPECTS]]
            clause = f" without restoring {listed(names, 'or')}"
            title = f"the job resumes{clause}"
            hint = "That began anew, and then the weights departed. Carry it across the restart."
        message = f"{resumed}{clause}; {_effect(comparison)}"
        detail = [*lines, *detail]
        yield _finding(facts, comparison, message, code, subject, title=title, detail=detail, hint=hint)


def _other_samples(comparison: Comparison) -> ledger.OtherInput | None:
    """Return the first step with other samples, if the weights had not departed before it."""
    other = ledger.first_other_input(comparison.training, comparison.reference.runs)
    departure = comparison.trajectory.departure
    is_cause = other and departure and other.step <= departure.step and not other.is_same_samples
    return other if is_cause else None


def _may_choose_samples(change: Change) -> bool:
    """Return False for a variable that each step overwrites, or that is itself computed from the samples."""
    if change.is_tensor:
        return not change.has_healed
    fresh = change.restart.fresh(change.rank).get(change.name)
    return change.expected.kind != "number" and fresh is not None and fresh.value == change.found.value


def _is_claimed(difference: Difference, loss: Loss) -> bool:
    part = difference.part
    if part.file is None or part.kind == "file":
        return False
    return any(part.name.endswith(claim) or thing_of(part.file, part.name) == claim for claim in loss.claims)


def _files(facts: LaunchFacts, comparison: Comparison) -> Iterator[Finding]:
    """Report the files that are missing or stale, and the saved state that differs for no known reason."""
    resumed, failures = (
        how_it_resumed(comparison.training),
        [x for x in comparison.losses if x.severity == "failure"],
    )
    if any(diff.part.kind == "steps" for diff in comparison.differences):
        return
    # `resume.py` reports a torn file of tensors, with its cause.
    differences = [
        diff
        for diff in comparison.differences
        if diff.part.file and not (diff.problem == "torn" and diff.part.file.is_serialized)
        if not any(_is_claimed(diff, loss) for loss in failures)
        # What the job only writes is computed from what it has lost.
        if not failures or comparison.is_read_back(diff.part.file)
    ]
    if whole := next((diff for diff in differences if diff.part.kind == "file"), None):
        assert whole.part.file
        write, is_torn = whole.part.file.write, whole.problem == "torn"
        yield _finding(
            facts, comparison, f"{resumed} and {final_state.claimed(facts)}, but {whole.text}",
            "torn-checkpoint" if is_torn else "false-success", f"file written at {write.site}",
            hint=_WRITE_FIRST, line=(write.site, write.library),
        )  # fmt: skip
    entries = (diff for diff in differences if diff.part.kind != "file")
    things: dict[str, list[Difference]] = by_key(
        entries, lambda diff: thing_of(diff.part.file, diff.part.name) if diff.part.file else ""
    )
    # Without an optimizer to tell weights from the rest, what is lost may be the cause of all that differs.
    if not comparison.training.rule.has_optimizer:
        things = {} if comparison.losses else dict(list(things.items())[:1])
    for thing, (first, *rest) in things.items():
        assert first.part.file
        more = f" (and {len(rest):,} more)" if rest else ""
        hint = f"The checkpoint has `{thing}`. See that the job puts it back when it resumes."
        if not comparison.is_read_back(first.part.file):
            hint = f"The job never reads {first.part.file.name}. Carry what goes into it across the restart."
        effect = final_state.saved_difference(comparison, first)
        yield _finding(
            facts, comparison, f"{resumed}; against an uninterrupted run, {effect}",
            "state-not-restored", thing, detail=[f"{at_the_end(comparison.training)}: {first.text}{more}"],
            title=f"the saved `{thing}` differs after a resume" if thing else "", hint=hint,
        )  # fmt: skip


def _minor_finding(facts: LaunchFacts, comparison: Comparison) -> Finding:
    first, *rest = comparison.minor
    message = (
        f"{how_it_resumed(comparison.training)}; {at_the_end(comparison.training)}, {first.text}, "
        "but nothing shows that training was affected"
    )
    detail = [f"also: {diff.text}" for diff in rest[:_MOST_SUSPECTS]]
    hint = (
        "This does no harm if it describes only one launch, as a log does, or what a loader has read ahead."
    )
    finding = _finding(
        facts, comparison, message, "checkpoint-differs", "", detail=detail, hint=hint, severity="warning"
    )
    # A scheduler that has lost its place changes the rate after some resumes only, and that is one bug.
    parts = [(thing_of(d.part.file, d.part.name), d.part.name) for d in comparison.minor if d.part.file]
    schedulers = {thing for thing, name in parts if last_part(name) == "last_epoch"}
    is_schedule = schedulers and all(thing in schedulers for thing, _ in parts)
    return replace(finding, signature=_LOST_SCHEDULE) if is_schedule else finding
