"""Compares a job across a change of its world size.

Nothing can be expected of the later steps, as the global batch has usually changed. But the job must begin
with the weights and the optimizer state that it had, however they are sharded, and should go on with the
samples that it had not seen. `recording/wholes.py` records the sums by which the tensors are compared.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from faultlab.history.model import Process
from faultlab.protocol.events import MOST_ROWS, Piece, Wholes
from faultlab.training.files import File
from faultlab.training.ledger import Entry, Ledger
from faultlab.training.model import Attempt, Training

Pieces = list[Piece]  # those of all ranks that have a part of a tensor
State = dict[str, Pieces]  # by the names of `recording/wholes.py`

_TOLERANCE = 1e-6  # This allows for rounding, as when an optimizer swaps its weights in and out for a save.


class _Sums(NamedTuple):
    total: float
    squares: float
    by_place: float | None


@dataclass
class Restored:
    """How the tensors with which an attempt began compare with those that the job had before."""

    step: int | None = None  # The weights are those after so many steps, if they are those of any.
    weights: list[str] = field(default_factory=list)  # the names of those that are wrong
    optimizer: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # These could not be compared.
    is_state_new: bool = False  # The optimizer had no state at all.


def restored(training: Training, loaded_s: float) -> Restored | None:
    """Compare the last attempt's tensors as it entered its first step after the time `loaded_s`."""
    *earlier, attempt = training.attempts
    began, unreadable = _state(_first_pieces(process, loaded_s) for process in attempt.processes.values())
    known = [(step, *_state(pieces)) for each in earlier for step, pieces in _moments(each)]
    if not (began or unreadable) or not known:
        return None
    parameters = {name for _, state, _ in known for name in state if "/" not in name}
    unreadable |= {name for _, _, names in known for name in names}

    def compared(step: int, state: State) -> Restored:
        result = Restored(step, is_state_new=not any("/" in name for name in began))
        for name in state.keys() - unreadable:
            owner, _, key = name.partition("/")
            is_same = _is_same(state[name], began.get(name, [])) if owner in began else None
            if not is_same and _is_same_in_all(state, began, key):
                continue
            if not is_same:
                (result.unknown if is_same is None else result.optimizer if key else result.weights).append(
                    name
                )
        return result

    # Each of several optimizers has its own moments, and what one of them restores is not wrong in another's.
    results = []
    for names in dict.fromkeys(frozenset(parameters.intersection(state)) for _, state, _ in known):
        own = (compared(step, state) for step, state, _ in known if parameters.intersection(state) == names)
        results.append(min(own, key=lambda r: (len(r.weights + r.unknown), len(r.optimizer), not r.step)))
    weights = sorted(name for result in results for name in result.weights)
    return Restored(
        None if weights else max(result.step or 0 for result in results),
        weights,
        sorted(name for result in results for name in result.optimizer),
        sorted({*unreadable, *(name for result in results for name in result.unknown)}),
        results[0].is_state_new,
    )


def _first_pieces(process: Process, loaded_s: float) -> dict[str, Piece | None]:
    """Return what each of a rank's optimizers began with. A step before the load only warms it up."""
    records = [each for each in process.state.wholes if each.t > loaded_s]
    firsts = {each.parameters: each for each in reversed(records)}
    return {name: piece for each in firsts.values() for name, piece in each.pieces.items()}


def _moments(attempt: Attempt) -> Iterator[tuple[int, list[dict[str, Piece | None]]]]:
    """Yield the ranks' pieces before and after each step, with its number. The last may lack some ranks."""
    step = attempt.steps_inherited
    for records in zip_longest(*(process.state.wholes for process in attempt.processes.values())):
        step += any(each.is_after_step for each in records if each)
        yield step, [each.pieces for each in records if each]


def is_witnessed(file: File) -> bool:
    """Return whether the tensors that a file was saved from are among those that were summed up.

    They are not if the job changes its weights between steps, and ended before it entered another.
    """
    records, latest = file.writer.state.wholes, dict[int, Wholes]()
    if any(each.t > file.write.t for each in records):
        return True
    for each in records:
        if not each.is_after_step and latest.get(each.parameters, each).pieces != each.pieces:
            return False
        latest[each.parameters] = each
    return True


def _state(ranks: Iterable[dict[str, Piece | None]]) -> tuple[State, set[str]]:
    """Return the pieces of each tensor, and the names of the tensors of which some piece is unreadable.

    A rank that has a weight and lacks its state has an empty piece of that.
    """
    state, unreadable, ranks = State(), set(), list(ranks)
    for name in dict.fromkeys(name for pieces in ranks for name in pieces):
        owner, empty = name.partition("/")[0], Piece(0, 0.0, 0.0, 0.0, None)
        found = [pieces.get(name, empty) for pieces in ranks if owner in pieces]
        state[name] = [Piece(*piece) for piece in found if piece]
        unreadable |= set() if all(found) else {name}
    return state, unreadable


def _is_same(old: Pieces, new: Pieces) -> bool | None:
    """Return whether two sets of pieces make up the same tensor, or None if that cannot be told."""
    if len(old) > 1 and _is_replicated(old) and {p.size for p in new} <= {0, old[0].size} and old[0].size > 1:
        return bool(new) and all(_are_close(_added(old[:1], True), _added([p], True)) for p in new)
    if any(_are_close(one, other) for one in _wholes(old) for other in _wholes(new)):
        return True
    # Copies that differ from rank to rank, as in local SGD, have no one value to restore.
    are_copies = not _is_replicated(old) and len({p.size for p in (*old, *new)}) == 1
    return None if are_copies and all(p.offsets is None and p.squares for p in (*old, *new)) else False


def _is_replicated(pieces: Pieces) -> bool:
    return all(piece == pieces[0] for piece in pieces)


def _wholes(pieces: Pieces) -> list[_Sums]:
    """Return what the whole tensor may be. Of plain tensors it is unknown whether equal ones are copies."""
    held = [piece for piece in pieces if piece.size]
    distinct = list({repr(piece): piece for piece in held}.values())
    if all(piece.offsets is not None for piece in held):
        return [_added(distinct, True)]
    return [_added(distinct, len(distinct) == 1 and len(pieces) == len(held)), _added(held, False)]


def _added(pieces: Pieces, is_placed: bool) -> _Sums:
    by_place = sum(piece.by_place for piece in pieces) if is_placed else None
    return _Sums(sum(piece.total for piece in pieces), sum(piece.squares for piece in pieces), by_place)


def _are_close(one: _Sums, other: _Sums) -> bool:
    norm = math.sqrt(max(one.squares, other.squares))
    pairs = [(one.total, other.total), (math.sqrt(one.squares), math.sqrt(other.squares))]
    if one.by_place is not None and other.by_place is not None:
        pairs.append((one.by_place, other.by_place))
    return all(math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE * norm) for a, b in pairs)


def _is_same_in_all(old: State, new: State, key: str) -> bool:
    """Return whether tensors that ranks divide up by hand, as the stages of a pipeline do, add up alike."""
    sides = [
        [found for name, found in state.items() if name.partition("/")[2] == key] for state in (old, new)
    ]
    if any(piece.offsets is not None for side in sides for found in side for piece in found):
        return False
    counts = [sorted(piece.size for found in side for piece in set(found)) for side in sides]
    if not all(counts) or (old.keys() <= new.keys() and all(map(_is_replicated, sides[0]))):
        return False
    one, other = (_added([piece for found in side for piece in set(found)], False) for side in sides)
    return _are_close(one, other)


class Slips(NamedTuple):
    """The samples of the interrupted epoch that a resized job has trained on twice, or never."""

    repeated: list[int]
    skipped: list[int]
    by_index: bool


def slips(training: Training, fault_free: Training, step: int) -> Slips | None:
    """Compare the samples of all ranks together, for a job that resumed after `step`. None means unknown.

    A sampler pads or drops a few samples to divide an epoch evenly, which is no slip.
    """
    ledger, attempt = Ledger(training, [fault_free]), training.attempts[-1]
    usual = [_epoch_at(ledger.entries(steps), step + 1) for steps in fault_free.progress.values()]
    whole = [ledger.entries(steps) for steps in attempt.taken.values()]
    ours = [_epoch_at(entries, 1) for entries in whole]
    batches = [entry.batch for entries in (*usual, *ours) for entry in entries]
    is_known = all(map(ledger.knows_fetches, fault_free.progress))
    by_index = is_known and all(batch.get("indices") for batch in batches)

    def samples(entries: Iterable[Entry]) -> list[int]:
        return [
            n
            for entry in entries
            for n in (entry.batch.get("indices", ()) if by_index else entry.batch["rows"])
        ]

    epoch = [entry for entries in usual for entry in entries]
    step_of = {sample: entry.step for entry in epoch for sample in samples([entry])}
    trained = set(samples(entry for entries in ours for entry in entries))
    padding = len(usual) + len(ours)
    is_drawn_with_replacement = len(samples(epoch)) - len(step_of) > padding
    if is_drawn_with_replacement or trained.isdisjoint(step_of):
        return None
    repeated = sorted(sample for sample in trained if step_of.get(sample, math.inf) <= step)
    has_ended = all(len(first) < len(entries) for first, entries in zip(ours, whole, strict=True))
    until = math.inf if has_ended else min(step_of.get(sample, math.inf) for sample in trained)
    skipped = sorted(sample for sample, at in step_of.items() if step < at < until and sample not in trained)
    per_step = (
        Counter(entry.step for entries in side for entry in entries for _ in samples([entry]))
        for side in (usual, ours)
    )
    dropped = max(count for counts in per_step for count in counts.values()) - 1 if has_ended else 0
    is_listed = all(len(samples([entry])) < MOST_ROWS for entries in (*usual, *ours) for entry in entries)
    return Slips(
        repeated if len(repeated) > padding else [],
        skipped if is_listed and len(skipped) > dropped else [],
        by_index,
    )


def _epoch_at(entries: Sequence[Entry], step: int) -> list[Entry]:
    """Return a rank's batches from the pass over its data that a step belongs to."""
    found = next((entry for entry in entries if entry.step >= step), None)
    return [entry for entry in entries if found and entry.loader_pass is found.loader_pass]
