"""Finds the moving averages, buffers, scalers, best scores and counters that a job did not get back.

Most variables that differ after a restart are no state: they hold the latest batch, or describe the launch.
A variable counts if one of these shows that the job means to keep it:

- The job saves it. Its value at each save is that of one entry in the checkpoint.
- It follows the weights, as a moving average does, or is a module's buffer, or belongs to a GradScaler.
- It decides when a file is written, as a best score does.

The position of an object that yields data is left to the ledger of samples.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from faultlab.grouping import by_key, grouped
from faultlab.protocol.variables import last_part
from faultlab.training.changes import Change, changes_in
from faultlab.training.differences import parts_in, thing_of
from faultlab.training.files import File, title_of
from faultlab.training.lost_weights import of_another_rank, rounded_copy
from faultlab.training.restarts import Loss, Restart, line_of
from faultlab.training.saves import pattern_of
from faultlab.training.sizes import epsilon_of

BUFFERS, _SCALER = "buffers", "GradScaler"
_PLAIN = ("number", "best", "running")  # the numbers that belong to no scheduler, scaler or loader
_SAVE_BUFFERS = (
    "This load_state_dict found no value for some keys, and strict=False hid that. "
    "Save the module's whole state_dict(), which has its buffers too."
)


def losses(restart: Restart, ends_differing: Callable[[str], bool]) -> Iterator[Loss]:
    """Yield the lost variables. `ends_differing` says whether an entry of the last checkpoint differs."""
    changes = changes_in(restart)
    names = {(change.rank, change.name) for change in changes}
    # A rank that saves nothing may hold a copy that it never uses, as of a moving average.
    savers = {restart.ranks[0], *(key for key in restart.ranks if restart.has_saved(key))}
    # One tensor may have several names, and an average may come with a count of its updates.
    changes = [c for c, *_ in grouped(changes, _identity)]
    averages = {
        thing_of(*c.entry) for c in changes if c.is_tensor and c.began_anew and c.follows_weights and c.entry
    }
    for change in changes:
        kind = change.expected.kind
        if kind == "scaler":
            loss = _lost(change, "the state of its GradScaler", "scaler.state_dict()")
            yield replace(loss, subject=_SCALER, may_skip_steps=last_part(change.name) == "_scale")
        elif kind == "buffer":
            # The buffers of a module that no optimizer updates go with its parameters.
            is_own_thing = (change.rank, change.name.rpartition(".")[0]) not in names
            if (
                is_own_thing
                and change.rank == restart.ranks[0]
                and change.began_anew
                and not change.has_healed
            ):
                loss = _lost(change, f"the buffers {change.title}", "the module's state_dict()")
                if skipped := restart.restore("missing keys", change.rank):
                    loss = replace(loss, hint=_SAVE_BUFFERS, line=line_of(skipped))
                yield replace(loss, subject=BUFFERS, claims=[f".{last_part(change.name)}"])
        elif change.is_tensor:
            yield from _lost_tensor(change, is_saver=change.rank in savers)
        elif kind in _PLAIN and change.rank in savers and change.began_anew:
            is_part_of_average = averages and change.entry and thing_of(*change.entry) in averages
            if not (is_part_of_average or _counts_schedulers_steps(change, changes)):
                changed = {name for key, name in names if key == change.rank}
                yield from _lost_number(change, changed, ends_differing)


def _counts_schedulers_steps(change: Change, changes: list[Change]) -> bool:
    """Return whether a counter is wrong just as a scheduler's own is, which is then the one finding."""

    def course(each: Change) -> tuple[object, ...]:
        return each.rank, each.found.text, each.expected.text, each.usual.changes(each.name)

    schedulers = (each for each in changes if each.expected.kind == "schedule")
    return change.is_whole and course(change) in map(course, schedulers)


def _identity(change: Change) -> Hashable:
    return change.rank, (change.found.value, change.expected.value) if change.is_tensor else change.name


def hyperparameters(restart: Restart) -> Iterator[Loss]:
    """Yield a schedule of something other than the rate, such as the weight decay, that lost its place."""
    changes = [change for change in changes_in(restart) if change.is_hyperparameter and not change.is_rate]
    if changes:
        first, ranks = changes[0], list(dict.fromkeys(change.rank for change in changes))
        name = last_part(first.name.rstrip(".0123456789"))
        hint = (
            f"Compute `{name}` from the job's own step, and not from what this launch has done or has left."
        )
        clause = f"with another `{name}` in its optimizer"
        yield Loss("state-not-restored", name, restart.attempt, ranks, clause, [first.evidence], hint)


def _lost_tensor(change: Change, *, is_saver: bool) -> Iterator[Loss]:
    restart, ranks = change.restart, [change.rank]
    if not change.owner and (saver := change.saver):
        yield of_another_rank(restart, change.title, ranks, saver, change.evidence, is_saved=False)
        return
    if change.is_copy_of_weights or change.has_healed:
        return
    if (owner := change.owner) and not change.began_anew:
        theirs = replace(change, rank=owner, expected=change.found)
        if change.entry or theirs.entry:
            is_saved = change.entry is not None
            yield of_another_rank(restart, change.title, ranks, owner, change.evidence, is_saved=is_saved)
            return
    # A tensor that was never seen to change again may have been about to be overwritten.
    is_updated_later = max(change.usual.changes(change.name)) > restart.step
    if is_saver and (change.follows_weights or (change.entry and is_updated_later)):
        may_be_cast = not (change.entry or change.began_anew)
        cast = may_be_cast and rounded_copy(restart, change.title, ranks, change.size, epsilon_of("float32"))
        yield cast or _lost(change, change.title, change.title)


def _lost_number(change: Change, changed: set[str], ends_differing: Callable[[str], bool]) -> Iterator[Loss]:
    kind, entry = change.expected.kind, change.entry
    # After a departure, a number that is computed anew differs whether or not it was restored.
    is_telling = kind == "running" or change.is_whole or change.restart.trajectory.departure is None
    if gated := None if _has_restored_twin(change, changed) else _gated_file(change):
        path, harm = gated
        loss = _lost(change, f"{change.title}, which decides when {path} is written", change.title)
        yield replace(loss, subject=f"what decides on {pattern_of(path)}", evidence=[*loss.evidence, *harm])
    elif entry and (kind == "best" or (is_telling and ends_differing(entry.name))):
        yield _lost(change, change.title, change.title)


def _has_restored_twin(change: Change, changed: set[str]) -> bool:
    """Return whether a best score that did come back changes with the variable, and so is what decides."""
    restart, steps, expected = change.restart, change.usual.changes(change.name), change.expected
    return any(
        change.usual.changes(name) == steps
        for name, variable in restart.found(change.rank).items()
        if name not in changed and variable.kind in _PLAIN
        if variable.text == expected.text or (variable.kind == "best" and expected.kind != "best")
    )


def _is_tied(change: Change, step: int) -> bool:
    """Return whether another variable, such as the latest score, equalled this one after a step."""
    variables = change.usual.at(step)
    own = variables.pop(change.name, None)
    return own is not None and any(other.text == own.text for other in variables.values())


def _gated_file(change: Change) -> tuple[str, list[str]] | None:
    """Return a file that is written just when the variable changes, and a line about the harm, if any."""
    restart, usual = change.restart, change.restart.fault_free[0]
    steps, is_best = change.usual.changes(change.name), change.expected.kind == "best"
    writers = set(restart.attempt.processes.values())
    ours = by_key((file for file in restart.training.folder.written if file.writer in writers), _role)
    models = (file for file in usual.folder.written if file.is_serialized or file.mode == "link")
    for role, files in by_key(models, _role).items():
        written, path = {usual.turn_of(file) for file in files}, files[-1].path
        seen = {step for step in written if 0 < step < len(change.usual)}
        # A series of checkpoints is written whatever the score. A tie may write the best model again.
        is_best_model = is_best and seen >= steps and all(file.path == path for file in files)
        is_best_model = is_best_model and all(_is_tied(change, step) for step in seen - steps)
        # A flag or a counter that changes only once, or in every step, goes with a write by chance.
        is_gate = seen == steps and (1 < len(steps) < len(change.usual) - 1 or not change.is_whole)
        if restart.reads_back(files[-1]) or not (is_gate or is_best_model):
            continue
        turns = {restart.training.turn_of(file) for file in ours[role]}
        if extra := sorted(turn for turn in turns - written if turn <= usual.turns):
            kept = max((step for step in written if step < extra[0]), default=0)
            harm = (
                f"it then wrote {path} after step {extra[0]}; an uninterrupted run keeps that of step {kept}"
            )
            return path, [harm]
        if is_best_model:
            return path, []
    return None


def _role(file: File) -> str:
    return pattern_of(file.path)


def _lost(change: Change, what: str, saved_form: str) -> Loss:
    """Describe a lost variable. The remedy depends on whether the job saves it, and reads it back."""
    subject, evidence, claims, overwritten = change.title, [change.evidence], [], None
    if change.entry is None:
        hint = f"Save {saved_form} in the checkpoint that the job resumes from, and restore it."
        # The job may save it in another form, such as one of fewer bits.
        loaded = (part for file in change.restart.loaded for part in parts_in(file))
        if (thing := last_part(change.name)) in {thing_of(p.file, p.name) for p in loaded if p.file}:
            subject, claims = thing, [thing]
            hint = f"The checkpoint has `{thing}`. See that it holds {saved_form}, and that this is put back."
    else:
        file, name = change.entry
        claims, path = [thing_of(file, name)], os.path.basename(title_of(file.path))
        subject = claims[0] if change.is_tensor else name
        if change.restart.reads_back(file):
            # An assignment leaves no trace, so a number may have been put back and then reset.
            fate = "never put back" if change.is_tensor else "was not in place at the next step"
            overwritten = None if change.is_tensor else (change.name, change.found.text)
            evidence.insert(0, f"`{subject}` in {path} was saved and read, but {fate}")
            hint = (
                f"Put the checkpoint's `{subject}` back into {change.title}, after anything that resets it."
            )
        else:
            hint = f"The job saves {change.title} in {path}, but does not read that to resume. Load it."
    return Loss(
        "state-not-restored", subject, change.restart.attempt, [change.rank], f"without restoring {what}",
        evidence, hint, moves_weights=change.expected.kind != "best", claims=claims, overwritten=overwritten,
    )  # fmt: skip
