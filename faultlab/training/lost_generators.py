"""Finds random generators that were not restored, where that changed what the job computed.

Few jobs save their generators, and their authors accept that a resumed run draws other numbers. So this is a
warning, unless the job tries to restore them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from faultlab.training import ledger
from faultlab.training.differences import TORCHS_STATE, Part
from faultlab.training.lost_weights import of_another_rank
from faultlab.training.model import Attempt, RankKey, Training
from faultlab.training.restarts import Loss, Restart, line_of
from faultlab.training.slips import slips_in
from faultlab.training.steps import Step
from faultlab.training.variables import title_of
from faultlab.wording import at

SUBJECT = "random state"
_CLAUSE = f"without restoring its {SUBJECT}"
_HELD = "the generator"  # This begins the title of one that is in a variable, and is not global.
_SAVE_THEM = (
    "A resumed run draws other random numbers than an uninterrupted one. For an exact resume, save each "
    "rank's generator states, and restore them just before the next step."
)


class _Change(NamedTuple):
    step: int
    rank: RankKey
    generator: str
    owner: RankKey | None  # the rank that should have had this state
    is_drawn_often: bool  # Most steps draw from it. A DataLoader draws once an epoch, mostly to no effect.


def losses(restart: Restart) -> Iterator[Loss]:
    departure = restart.trajectory.departure
    if departure is None or not restart.trajectory.holds_until(restart.step + 1):
        return
    changes = sorted(change for key in restart.ranks for change in _changes(restart, key, departure.step))
    other = ledger.first_other_input(restart.training, restart.fault_free)
    other = other if other and restart.step < other.step <= departure.step else None
    # Other samples explain themselves if the ledger finds fault with them.
    explains_input = other and (other.is_same_samples or not _has_slipped(restart))
    if telling := [change for change in changes if change.is_drawn_often] or (
        changes if explains_input else []
    ):
        first = telling[0]
        evidence = f"{first.generator} on rank {first.rank[1]} was in another state in step {first.step}"
        ranks = list(dict.fromkeys(change.rank for change in telling))
        is_held = all(change.generator.startswith(_HELD) for change in telling)
        yield _loss(restart, ranks, first.owner, evidence, is_held=is_held)
    elif other and other.is_same_samples:
        evidence = f"in step {other.step}, rank {other.rank[1]} got the same samples with other content"
        hint = (
            "The data set draws random numbers, as for augmentation. Seed them from the epoch and the index."
        )
        yield Loss(
            "random-state",
            SUBJECT,
            restart.attempt,
            [other.rank],
            _CLAUSE,
            [evidence],
            hint,
            severity="warning",
        )


def _has_slipped(restart: Restart) -> bool:
    return any(map(slips_in, ledger.Ledger(restart.training, restart.fault_free).streams(restart.attempt)))


def _states(attempt: Attempt, key: RankKey, steps: Sequence[Step]) -> dict[str, list[str]]:
    """Return the states that each generator of a rank went through, with one for each step."""
    states: dict[str, list[str]] = {}
    for name in steps[0].samples["generators"] if steps and steps[0].samples else ():
        digests = [step.samples["generators"].get(name, "") if step.samples else "" for step in steps]
        states[f"{name}'s random generator"] = digests
    variables = attempt.variables(key)
    for name, variable in variables.at(0).items():
        if variable.kind == "generator":
            values = (variables.get(name, entry) for entry in range(len(steps)))
            states[f"{_HELD} {title_of(name)}"] = [value.text if value else "" for value in values]
    return states


def _changes(restart: Restart, key: RankKey, last_step: int) -> Iterator[_Change]:
    """Yield each generator's first step in another state than the fault-free runs agree on."""

    def usual(run: Training, rank: RankKey) -> dict[str, list[str]]:
        return _states(run.attempts[0], rank, run.progress.get(rank, []))

    first, *others = (usual(run, key) for run in restart.fault_free)
    for name, states in _states(restart.attempt, key, restart.attempt.taken[key]).items():
        wanted = first.get(name, [])
        if any(other.get(name) != wanted for other in others) or len(set(wanted)) < 2:
            continue
        pairs = enumerate(zip(states, wanted[restart.step : last_step], strict=False), restart.step + 1)
        if found := next(((step, ours) for step, (ours, theirs) in pairs if ours != theirs), None):
            step, ours = found
            theirs = ((rank, usual(restart.fault_free[0], rank).get(name, [])) for rank in restart.ranks)
            owner = next((rank for rank, held in theirs if held[step - 1 : step] == [ours]), None)
            draws = sum(old != new for old, new in pairwise(wanted))
            yield _Change(step, key, name, owner, 3 * draws > 2 * (len(wanted) - 1))


def _loss(
    restart: Restart, ranks: list[RankKey], owner: RankKey | None, evidence: str, *, is_held: bool = False
) -> Loss:
    own = restart.restore("generator", ranks[0])
    call = own or next(
        filter(None, (restart.restore("generator", key) for key in restart.attempt.processes)), None
    )
    # A library that restores the global generators makes no claim about any other.
    if call is None or (is_held and call.library):
        return Loss(
            "random-state",
            SUBJECT,
            restart.attempt,
            ranks,
            _CLAUSE,
            [evidence],
            _SAVE_THEM,
            severity="warning",
        )
    if owner:
        evidence = f"{evidence}: the one that belongs to rank {owner[1]}"
        states = restart.count_entries(_is_torchs_state)
        is_saved = states >= len(restart.attempt.processes) or restart.has_saved(ranks[0], generators=True)
        return of_another_rank(
            restart, SUBJECT, ranks, owner, evidence, is_saved=is_saved, load=line_of(call)
        )
    if is_held:
        hint = "This call restores only a global generator. See that the job's own gets its state back too."
    elif own:
        hint = (
            f"The job sets a generator{at(call.site, call.library)}. Restore every generator "
            "that it uses, and do so after whatever draws from them first, such as building the model or "
            "starting a DataLoader."
        )
    else:
        hint = "This call runs on some ranks only. Restore each rank's own generators."
    clause = "and restored its random state wrongly"
    return Loss("random-state", SUBJECT, restart.attempt, ranks, clause, [evidence], hint, line_of(call))


def _is_torchs_state(part: Part) -> bool:
    return bool(part.file and part.file.content and part.file.content.shape_of(part.name) == TORCHS_STATE)


def losses_at_exit(restart: Restart) -> Iterator[Loss]:
    """Compare the generators at exit, which are the only record of them in a program with no optimizer."""
    found, *expected = (
        {key: rank.state.generators for attempt in run.attempts for key, rank in attempt.processes.items()}
        for run in (restart.training, *restart.fault_free)
    )
    changes = []
    for key, states in found.items():
        for name, state in states.items():
            wanted = {run.get(key, {}).get(name) for run in expected}
            if len(wanted) == 1 and not wanted & {state, None}:
                owners = (other for other, theirs in expected[0].items() if theirs.get(name) == state)
                changes.append((key, name, next(owners, None)))
    if changes:
        key, name, owner = changes[0]
        evidence = f"{name}'s random generator on rank {key[1]} ended in another state"
        yield _loss(restart, list(dict.fromkeys(key for key, _, _ in changes)), owner, evidence)
