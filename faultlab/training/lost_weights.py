"""Finds ranks that resumed with other weights, or another optimizer state, than they had left off with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from faultlab.grouping import grouped
from faultlab.history.model import Weights, split_digests
from faultlab.protocol.events import UNREADABLE_DIGEST
from faultlab.training.differences import Part, thing_of
from faultlab.training.model import RankKey
from faultlab.training.restarts import Line, Loss, Restart, line_of
from faultlab.training.sizes import Sketch, epsilon_of, relative_distance, rounding_of, size_text
from faultlab.training.steps import Step
from faultlab.wording import at, first_few, rank_numbers

_State = Literal["weights", "optimizer"]
_SUBJECTS: dict[_State, str] = {"weights": "weights", "optimizer": "optimizer state"}
_BEFORE, _AFTER = 0, 1
_RECOMPUTED = 1e-6  # A state that is computed from the saved one, and not copied, may differ by so much.


class _Value(NamedTuple):
    digest: str
    sketch: Sketch


class _Pair(NamedTuple):
    rank: RankKey
    found: _Value
    expected: _Value
    is_fresh: bool  # The rank began as a new job does.
    step: Weights  # the optimizer's first step after the restart
    names: Sequence[str] = ()  # the parameters that differ, if only some do

    @property
    def size(self) -> float | None:
        is_known = self.found.sketch and self.expected.sketch
        return relative_distance(self.found.sketch, self.expected.sketch) if is_known else None


def losses(restart: Restart) -> Iterator[Loss]:
    for part in _SUBJECTS:
        compared = [pair for key in restart.ranks for pair in _compared(restart, key, part)]
        if differing := [pair for pair in compared if _differs(pair)]:
            yield _diagnosis(restart, part, differing, compared)


def _value(weights: Weights, part: _State, when: int) -> _Value:
    assert weights.step
    step = weights.step
    sketches = step.get("weight_sketches") if part == "weights" else step.get("optimizer_sketches")
    return _Value(step[part][when], sketches[when] if sketches else ())


def _of_optimizer(steps: Sequence[Step], first: Weights) -> list[Weights]:
    records = (step.weights for step in steps if step.weights and step.weights.step)
    return [weights for weights in records if weights.parameters.names == first.parameters.names]


def _compared(restart: Restart, key: RankKey, part: _State) -> Iterator[_Pair]:
    """Pair the state with which each optimizer of a rank began with the state that it should have had."""
    attempt = restart.attempt
    taken = [step.weights for step in attempt.taken[key] if step.weights and step.weights.step]
    for first, *_ in grouped(taken, lambda weights: weights.parameters.names):
        assert first.step
        earlier = _of_optimizer(attempt.inherited[key], first)
        usual = [_of_optimizer(run.progress.get(key, []), first) for run in restart.fault_free]
        if not (earlier and attempt.inherited[key][-1].weights):
            continue
        # A program may change the state between steps, as by clipping, so that of the last step may not hold.
        jumps = any(_value(a, part, _AFTER) != _value(b, part, _BEFORE) for a, b in pairwise(usual[0]))
        if not jumps:
            witnesses = [_value(earlier[-1], part, _AFTER)]
        elif redone := _of_optimizer(attempt.abandoned[key], first):
            witnesses = [_value(redone[0], part, _BEFORE)]
        else:
            following = (steps[len(earlier) : len(earlier) + 1] for steps in usual if restart.was_exact)
            witnesses = [_value(weights, part, _BEFORE) for steps in following for weights in steps]
        if witnesses and all(witness == witnesses[0] for witness in witnesses):
            found = _value(first, part, _BEFORE)
            names = _names_differing(first, earlier[-1]) if part == "weights" and not jumps else []
            is_fresh = found.digest == _value(earlier[0], part, _BEFORE).digest
            yield _Pair(key, found, witnesses[0], is_fresh, first, names)


def _names_differing(first: Weights, last: Weights) -> list[str]:
    began = first.step.get("began_with", "") if first.step else ""
    pairs = zip(last.by_name.items(), split_digests(began), strict=False)
    names = [name for (name, old), new in pairs if old != new and UNREADABLE_DIGEST not in (old, new)]
    return names if len(names) < len(last.parameters.names) else []


def _differs(pair: _Pair) -> bool:
    if pair.found.digest == pair.expected.digest:
        return bool(pair.names)
    return not (pair.size and pair.size <= _RECOMPUTED)


def _diagnosis(restart: Restart, part: _State, differing: list[_Pair], compared: list[_Pair]) -> Loss:
    subject, first = _SUBJECTS[part], differing[0]
    ranks = list(dict.fromkeys(pair.rank for pair in differing))
    began = f"rank {first.rank[1]} began step {restart.step + 1}"
    owner = next((pair.rank for pair in compared if pair.expected.digest == first.found.digest), None)
    if owner and owner != first.rank and not first.is_fresh:
        evidence = f"{began} with the {subject} that rank {owner[1]} had after step {restart.step}"
        saved = restart.count_entries(_is_first_rate) if part == "optimizer" else 0
        load = line_of(restart.restore(part, first.rank, first.step))
        is_saved = saved >= len(compared) or restart.has_saved(ranks[0])
        return of_another_rank(restart, subject, ranks, owner, evidence, is_saved=is_saved, load=load)
    epsilon = first.step.step["epsilon"] if first.step.step else 0.0
    if not first.is_fresh and (loss := rounded_copy(restart, subject, ranks, first.size, epsilon)):
        return loss
    if first.is_fresh:
        evidence = f"{began} with the {subject} of a new job"
    else:
        by = f", by {size_text(first.size)}" if first.size else ""
        evidence = f"{began} with other {subject} than it had after step {restart.step}{by}"
    named = [f"of the weights, only these differ: {first_few(first.names)}"] if first.names else []
    if sum(pair.rank == first.rank for pair in compared) > 1:
        named.append(f"this concerns the optimizer of {first_few(first.step.parameters.names)}")
    sound = [pair for pair in compared if pair.rank not in ranks]
    hint, line = (part == "weights" and _other_entry(restart, ranks[0])) or _remedy(
        restart, part, first, sound
    )
    clause = f"without restoring its {subject}"
    return Loss("state-not-restored", subject, restart.attempt, ranks, clause, [evidence, *named], hint, line)


def _other_entry(restart: Restart, key: RankKey) -> tuple[str, Line] | None:
    """Say what to change if the model got other tensors of the checkpoint, such as a moving average."""
    first, last = restart.attempt.taken[key][0].weights, restart.attempt.inherited[key][-1].weights
    if not (first and first.step and last and (load := restart.restore("weights", key))):
        return None
    things: dict[str, set[str]] = {}
    for file in restart.loaded:
        for name, digest in file.content.digests.items() if file.content else ():
            things.setdefault(thing_of(file, name), set()).add(digest)
    found, wanted = (
        next((thing for thing, held in things.items() if digests and held.issuperset(digests)), None)
        for digests in (split_digests(first.step.get("began_with", "")), split_digests(last.digests))
    )
    if found and wanted:
        return f"This loads `{found}` into the model. Its own weights are in `{wanted}`.", line_of(load)
    if found:
        return (
            f"The saved `{found}` are not the weights that were being trained. Save those.",
            restart.save_line,
        )
    return None


def _is_first_rate(entry: Part) -> bool:
    """Return whether this is an entry that each saved state of an optimizer has once."""
    return entry.name.endswith("param_groups.0.lr")


def _remedy(restart: Restart, part: _State, lost: _Pair, sound: list[_Pair]) -> tuple[str, Line]:
    """Say what to change, given the loads that the job made."""
    whose = "the model's" if part == "weights" else "the optimizer's"
    own = restart.restore(part, lost.rank, lost.step)
    others = next(filter(None, (restart.restore(part, pair.rank, pair.step) for pair in sound)), None)
    if own and part == "weights" and (skipped := restart.restore("missing keys", lost.rank)):
        return (
            "This load_state_dict found no value for some keys, and strict=False hid that. "
            "Make the saved names match the model's, as by saving the module inside its wrapper.",
            line_of(skipped),
        )
    if own:
        return (
            f"The job calls {whose} load_state_dict{at(own.site, own.library)}. Either what it passes "
            "is not the state of that step, or something changes the state before the first step.",
            (None, None),
        )
    if others:
        return f"This load runs on some ranks only. Call {whose} load_state_dict on all.", line_of(others)
    if part == "optimizer" and not restart.count_entries(lambda entry: "param_groups" in entry.name):
        return "Save optimizer.state_dict() with the weights, and load it on every rank.", (None, None)
    return (
        f"No load_state_dict reached the {'model' if part == 'weights' else part} that then trained. "
        "Load the saved state into it on every rank, once it has been built and wrapped.",
        (None, None),
    )


def of_another_rank(
    restart: Restart,
    subject: str,
    ranks: Sequence[RankKey],
    owner: RankKey,
    evidence: str,
    *,
    is_saved: bool,
    load: Line = (None, None),
) -> Loss:
    """Describe ranks that got `owner`'s state. The save is to blame, unless their own state `is_saved`."""
    if is_saved:
        hint, line = f"The job saves the {subject} of each rank. Let each rank load its own.", load
    else:
        hint = f"The ranks differ in their {subject}, so save that of each rank, and give each its own back."
        line = restart.save_line
    clause = f"and gave {rank_numbers(key[1] for key in ranks)} the {subject} of rank {owner[1]}"
    return Loss("state-of-another-rank", subject, restart.attempt, ranks, clause, [evidence], hint, line)


def rounded_copy(
    restart: Restart, subject: str, ranks: Sequence[RankKey], size: float | None, epsilon: float
) -> Loss | None:
    """Describe a difference of this size as a cast, if a loaded file has tensors of few enough bits."""
    casts = [
        (file, entry.partition("[")[0])
        for file in restart.loaded
        if file.content and size
        for entry in file.content.tensors.values()
        if epsilon_of(entry) > epsilon and size <= max(epsilon_of(entry), rounding_of(epsilon))
    ]
    if not (casts and size):
        return None
    file, dtype = casts[0]
    cast = file.content.cast if file.content else None
    evidence = f"{file.path} holds {dtype}, so the {subject} came back changed by {size_text(size)}"
    return Loss(
        "state-changed-by-save",
        "cast",
        restart.attempt,
        ranks,
        f"from a {dtype} copy of its {subject}",
        [evidence],
        "Save what the job resumes from in the dtype that it trains in, and cast only a copy for export.",
        (cast, None) if cast else (file.write.site, file.write.library),
    )
