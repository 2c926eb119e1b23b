"""Finds random generators that were not restored, where that changed what the job computed.

Few jobs save their generators, and their authors accept that a resumed run draws other numbers. So this is a
warning, unless the job tries to restore them.

Under `fixed_entropy`, a job that sets no seed is repeatable, but each of its launches has other numbers. What
it draws before its first step, such as its initial weights, therefore differs too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from faultlab.protocol.entropy import UNSEEDED, UNUSED
from faultlab.training import ledger, redrawn_data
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
_UNSEEDED = "the numbers for which the job sets no seed"
_SEED_THEM = (
    "Each launch draws other numbers. For an exact resume, seed what the job draws before its first step, "
    "or save it. Seed the generators that it makes later from the step."
)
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


def losses(restart: Restart, *, lacks_variable: bool) -> Iterator[Loss]:
    """Yield the lost generators. With `lacks_variable`, a lost variable may explain changed samples."""
    departure = restart.trajectory.departure
    if departure is None or not restart.trajectory.holds_until(restart.step + 1):
        return
    later = restart.training.attempts[restart.training.attempts.index(restart.attempt) + 1 :]
    if any(
        restart.step <= each.steps_inherited < departure.step and any(each.taken.values()) for each in later
    ):
        return  # The weights departed only after a further restart, which is judged by itself.
    changes = sorted(change for key in restart.ranks for change in _changes(restart, key, departure.step))
    other = ledger.first_other_input(restart.training, restart.fault_free)
    other = other if other and restart.step < other.step <= departure.step else None
    # Other samples explain themselves if the ledger finds fault with them.
    explains_input = other and (other.is_same_samples or not _has_slipped(restart))
    if explains_input:
        yield from redrawn_data.losses(restart)
    telling = [change for change in changes if change.is_drawn_often] or (changes if explains_input else [])
    if restorable := [change for change in telling if change.generator != _UNSEEDED]:
        first = restorable[0]
        evidence = f"{first.generator} on rank {first.rank[1]} was in another state in step {first.step}"
        ranks = list(dict.fromkeys(change.rank for change in restorable))
        is_held = all(change.generator.startswith(_HELD) for change in restorable)
        yield _loss(restart, ranks, first.owner, evidence, is_held=is_held)
    elif telling:
        yield _unseeded(restart, list(dict.fromkeys(change.rank for change in telling)))
    elif other and other.is_same_samples and not lacks_variable:
        evidence = f"in step {other.step}, rank {other.rank[1]} got the same samples with other content"
        hint = (
            "The data set draws random numbers, as for augmentation. Seed them from the epoch and the index."
        )
        yield _warning(restart, [other.rank], evidence, hint)


def draws_unseeded(run: Training) -> bool:
    """Return whether a run under `fixed_entropy` has used numbers for which the job sets no seed."""
    return any(digests.get(UNSEEDED, UNUSED) != UNUSED for digests in _last_digests(run.attempts[0]).values())


def started_over_with_other_numbers(training: Training, fault_free: Sequence[Training]) -> bool:
    """Return whether the job began anew under `fixed_entropy`, with other numbers than its first launch had.

    It is then as valid as a fault-free run, and has no reason to compute the same.
    """
    attempt = next((a for a in reversed(training.attempts[1:]) if not a.resumed_from), None)
    if not (attempt and any(attempt.taken.values()) and fault_free[0].attempts):
        return False
    usual = fault_free[0].attempts[0]
    if not any(UNSEEDED in digests for digests in _last_digests(usual).values()):
        return False
    # A launcher may draw the seed that its ranks set, and a spawned worker may shuffle their samples.
    ours, theirs = (_first_digests(each) for each in (attempt, usual))
    has_other_seed = any(
        digest not in (UNUSED, ours.get(key, {}).get(name, digest))
        for key, digests in theirs.items()
        for name, digest in digests.items()
    )
    other = ledger.first_other_input(training, fault_free)
    return draws_unseeded(fault_free[0]) or has_other_seed or bool(other and other.step == 1)


def _first_digests(attempt: Attempt) -> dict[RankKey, dict[str, str]]:
    return _digests(attempt, slice(1))


def _last_digests(attempt: Attempt) -> dict[RankKey, dict[str, str]]:
    return _digests(attempt, slice(-1, None))


def _digests(attempt: Attempt, part: slice) -> dict[RankKey, dict[str, str]]:
    """Return the generators of each rank at one step, or at its exit if it has no optimizer."""
    return {
        key: next(
            (step.samples["generators"] for step in attempt.taken[key][part] if step.samples),
            process.state.generators,
        )
        for key, process in attempt.processes.items()
    }


def _unseeded(restart: Restart, ranks: list[RankKey]) -> Loss:
    evidence = f"on rank {ranks[0][1]}, {_UNSEEDED} were not those of the first launch"
    return _warning(restart, ranks, evidence, _SEED_THEM)


def _warning(restart: Restart, ranks: list[RankKey], evidence: str, hint: str) -> Loss:
    return Loss(
        "random-state", SUBJECT, restart.attempt, ranks, _CLAUSE, [evidence], hint, severity="warning"
    )


def _has_slipped(restart: Restart) -> bool:
    return any(map(slips_in, ledger.Ledger(restart.training, restart.fault_free).streams(restart.attempt)))


def _states(attempt: Attempt, key: RankKey, steps: Sequence[Step]) -> dict[str, list[str]]:
    """Return the states that each generator of a rank went through, with one for each step."""
    states: dict[str, list[str]] = {}
    for name in steps[0].samples["generators"] if steps and steps[0].samples else ():
        digests = [step.samples["generators"].get(name, "") if step.samples else "" for step in steps]
        states[_UNSEEDED if name == UNSEEDED else f"{name}'s random generator"] = digests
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
        # A generator that stands still has no effect, but unseeded numbers may have made the data.
        is_used = set(wanted) - {UNUSED} if name == _UNSEEDED else len(set(wanted)) > 1
        if not is_used or any(other.get(name) != wanted for other in others):
            continue
        pairs = enumerate(zip(states, wanted[restart.step : last_step], strict=False), restart.step + 1)
        differing = ((step, ours) for step, (ours, theirs) in pairs if theirs not in (ours, UNUSED))
        if found := next(differing, None):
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
        return _warning(restart, ranks, evidence, _SAVE_THEM)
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
            if len(wanted) == 1 and not wanted & {state, None, UNUSED}:
                owners = (other for other, theirs in expected[0].items() if theirs.get(name) == state)
                changes.append((key, name, next(owners, None)))
    if restorable := [change for change in changes if change[1] != UNSEEDED]:
        key, name, owner = restorable[0]
        evidence = f"{name}'s random generator on rank {key[1]} ended in another state"
        yield _loss(restart, list(dict.fromkeys(key for key, _, _ in restorable)), owner, evidence)
    elif changes:
        yield _unseeded(restart, [key for key, _, _ in changes])
