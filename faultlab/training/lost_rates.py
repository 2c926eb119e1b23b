"""Finds a learning rate schedule that does not go on where it had left off."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from faultlab.protocol.variables import GROUPS, last_part
from faultlab.training.model import RankKey
from faultlab.training.restarts import Line, Loss, Restart, line_of
from faultlab.training.steps import Step
from faultlab.training.variables import title_of

_CLOSE = 1e-6  # A schedule may have a recursive formula and a closed one, which differ by rounding.
_PRIVATE_FIELD = re.compile(r"\._\w+(\.\d+)?$")
_SAVE_IT = "Save the scheduler's state_dict() after its step, and load it after the optimizer's."
_LOAD_IT = "The checkpoint has the scheduler's state, but that never reached the scheduler. Load it."
_KEEP_ITS_PLACE = (
    "The scheduler is not where it had been. Save it after the step that belongs to the saved weights, build "
    "it with the arguments of the first launch, and do not step it again after the load."
)
_STEP_IT_FIRST = "The job saves before it steps the scheduler, so a resume loses that step. Step it first."
_BUILD_IT_FIRST = (
    "The scheduler's constructor overwrites the rate that the optimizer had loaded, and the scheduler's "
    "load_state_dict does not set it back. Build the scheduler before you load the optimizer."
)
_LOAD_THE_RATE = (
    "The scheduler was restored, but the current rate is in the optimizer's state. Load that too."
)
_COUNT_ALL_STEPS = (
    "Compute the rate from the job's own step, and not from what this launch has done or has left."
)

_Wrong = dict[int, tuple[str, str]]  # the rates in a step, and those that it should have had
_Fields = dict[str, tuple[str, str]]  # likewise, for the fields of a scheduler


def losses(restart: Restart, *, lacks_optimizer: bool) -> Iterator[Loss]:
    evidence = {key: found for key in restart.ranks if (found := _evidence(restart, key))}
    if not evidence:
        return
    key, (wrong, fields) = next(iter(evidence.items()))
    if lacks_optimizer and not fields:
        return  # The current rate is part of the optimizer's state.
    lines = [
        f"the learning rate in step {n} was {_short(ours)}, and not {_short(theirs)}"
        for n, (ours, theirs) in wrong.items()
    ]
    lines[1:] = [f"{title_of(name)} was {ours}, and not {theirs}" for name, (ours, theirs) in fields.items()][
        :2
    ]
    clause, hint, line = _diagnosis(restart, key, wrong, fields)
    yield Loss(
        "learning-rate", "learning rate", restart.attempt, list(evidence), clause, lines, hint, line,
        moves_weights=bool(wrong),
    )  # fmt: skip


def _rates(steps: Sequence[Step]) -> list[str]:
    return [step.samples["rates"] if step.samples else "" for step in steps]


def _short(rates: str) -> str:
    """Format the rates of an optimizer's groups, each rate once."""
    return ", ".join(dict.fromkeys(f"{float(rate):.6g}" for rate in rates.split(",")))


def _are_close(ours: str, theirs: str) -> bool:
    one, other = ([float(rate) for rate in rates.split(",") if rate] for rates in (ours, theirs))
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(math.isclose(a, b, rel_tol=_CLOSE) for a, b in pairs)


def _evidence(restart: Restart, key: RankKey) -> tuple[_Wrong, _Fields] | None:
    start, attempt = len(restart.attempt.inherited[key]), restart.attempt
    runs = [_rates(run.progress.get(key, [])) for run in restart.fault_free]
    is_repeatable = all(rates == runs[0] for rates in runs)
    usual = runs[0][start:] if is_repeatable else []
    own = _rates(attempt.abandoned[key])[:1]
    pairs = enumerate(zip(_rates(attempt.taken[key]), own + usual[len(own) :], strict=False), start + 1)
    wrong = {
        n: (ours, theirs) for n, (ours, theirs) in pairs if ours and theirs and not _are_close(ours, theirs)
    }
    if not (own or restart.trajectory.holds_until(start + 1)) and not _changes_always(runs[0]):
        wrong = {}  # An earlier restart may have moved a schedule that follows the loss.
    if not own and _kept_rates(restart, key):
        wrong.pop(start + 1, None)  # The job's own earlier attempt is the better witness.
    fields = _scheduler_fields(restart, key)
    if wrong:
        first = min(wrong)
        # Once the weights have departed, a rate that follows the loss may differ as a matter of course.
        follows_loss = first > start + 1 and not (
            restart.trajectory.holds_until(first) and _is_seeded(restart)
        )
        if not follows_loss or fields or _changes_always(runs[0]):
            return wrong, fields
    # A short run may end before the schedule changes the rate. A scheduler that starts anew is then late.
    found, fresh = restart.found(key), restart.fresh(key)
    is_anew = all(found[name].kind == "schedule" and found[name] == fresh.get(name) for name in fields)
    # So is ReduceLROnPlateau without its best score, whatever the rate happens to do in this run.
    is_hidden = len(set(runs[0][1:])) == 1 or "best" in map(last_part, fields)
    return ({}, fields) if fields and is_anew and is_hidden else None


def _kept_rates(restart: Restart, key: RankKey) -> bool:
    """Return whether the variables show that the optimizer has the rates that it had before."""
    found, expected = restart.found(key), restart.expected(key)
    names = [name for name in found if name.startswith(GROUPS) and last_part(name) == "lr"]
    return bool(names) and all(found[name] == expected.get(name) for name in names)


def _is_seeded(restart: Restart) -> bool:
    first, *others = (run.final_state.weights for run in restart.fault_free)
    return all(other == first for other in others)


def _changes_always(rates: list[str]) -> bool:
    """Return whether the rate changes at every step, as it does only if it is a function of the step."""
    # Optimizers that take turns have few rates between them, although no two steps in a row have the same.
    is_varied = len(set(rates)) > max(2, len(rates) // 2)
    return is_varied and all(one != other for one, other in pairwise(rates))


def _scheduler_fields(restart: Restart, key: RankKey) -> _Fields:
    """Return the fields that differ. The private ones come and go with the scheduler's own bookkeeping."""
    expected = restart.expected(key)
    return {
        name: (found.text, expected[name].text)
        for name, found in restart.found(key).items()
        if found.kind in ("schedule", "custom schedule") and not _PRIVATE_FIELD.search(name)
        if name in expected and found.text != expected[name].text
    }


def _saved_positions(restart: Restart) -> set[str]:
    entries = (item for file in restart.loaded if file.content for item in file.content.numbers.items())
    return {text for name, text in entries if last_part(name) == "last_epoch"}


def _diagnosis(restart: Restart, key: RankKey, wrong: _Wrong, fields: _Fields) -> tuple[str, str, Line]:
    """Return what happened, the remedy, and the line to change."""
    found, fresh = restart.found(key), restart.fresh(key)
    has_scheduler = any(variable.kind in ("schedule", "custom schedule") for variable in found.values())
    is_saved = restart.count_entries(lambda entry: last_part(entry.name) in set(map(last_part, fields)))
    positions = [pair for name, pair in fields.items() if last_part(name) == "last_epoch"]
    is_one_behind = is_saved and any(
        ours.isdigit() and theirs == str(int(ours) + 1) for ours, theirs in positions
    )
    # After one step of the scheduler, one that is a step behind looks like a new one.
    was_saved_so = is_one_behind and _saved_positions(restart) == {ours for ours, _ in positions}
    if any(found[name] == fresh.get(name) for name in fields) and not was_saved_so:
        return "without restoring its scheduler state", _LOAD_IT if is_saved else _SAVE_IT, (None, None)
    calls = [call for call in restart.attempt.processes[key].state.restores if call.what == "scheduler step"]
    if was_saved_so and len(calls) == 1:
        return "with its scheduler one step behind", _STEP_IT_FIRST, line_of(calls[0])
    if fields:
        return "at another point of its learning rate schedule", _KEEP_ITS_PLACE, (None, None)
    if has_scheduler and (made := restart.restore("new scheduler", key)):
        steps = "only its first step" if list(wrong) == [restart.step + 1] else "its steps"
        clause = f"and took {steps} at a wrong learning rate, which the scheduler's constructor set"
        return clause, _BUILD_IT_FIRST, line_of(made)
    lacks_rate = has_scheduler and not restart.restore("optimizer", key)
    return "with another learning rate", _LOAD_THE_RATE if lacks_rate else _COUNT_ALL_STEPS, (None, None)
