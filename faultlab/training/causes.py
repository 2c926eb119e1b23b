"""Where a resumed job first departs from the uninterrupted one, and what it had not restored.

The save that a fault interrupted, and what it lacks.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from faultlab.protocol.events import Samples
from faultlab.training.files import File
from faultlab.training.model import Attempt, RankKey, Training
from faultlab.training.saves import is_numbered, pattern_of
from faultlab.training.steps import Step
from faultlab.wording import counted, listed

_ROUNDING = 1e-6  # relative to the sum of the sizes of the sampled gradients


class Departure(NamedTuple):
    step: int  # from 1
    rank: RankKey
    tensor: str


class Unrestored(NamedTuple):
    what: str  # "optimizer state"
    rank: RankKey
    evidence: str


def first_departure(job: Training, fault_free: Sequence[Training]) -> Departure | None:
    """Among the tensors on which the fault-free runs agree."""
    found = []
    for key, steps in job.progress.items():
        theirs = [other.progress.get(key, []) for other in fault_free]
        for number, (step, first, *others) in enumerate(zip(steps, *theirs, strict=False), 1):
            if step.weights and first.weights and step.weights.digests != first.weights.digests:
                held, agreed = step.weights.by_name, first.weights.by_name.items()
                for other in others:
                    agreed &= other.weights.by_name.items() if other.weights else set()
                names = [n for n, d in first.weights.by_name.items() if (n, d) in agreed and held.get(n) != d]
                if names:
                    found.append(Departure(number, key, names[0]))
                    break
    return min(found, default=None)


def unrestored(job: Training, fault_free: Sequence[Training]) -> list[Unrestored]:
    """The most basic first: each can explain those after it."""
    found = [*_not_loaded(job), *_inputs(job, fault_free), *_final_generators(job, fault_free)]
    order = ["weights", "optimizer state", "scheduler state", "data position", "random state"]
    return sorted(found, key=lambda one: order.index(one.what))


def _samples(steps: Sequence[Step]) -> list[Samples | None]:
    return [step.weights.step if step.weights else None for step in steps]


def _not_loaded(job: Training) -> Iterator[Unrestored]:
    """This compares the job with itself, so it needs no seed."""
    for attempt in job.attempts[1:]:
        for key, own in attempt.own.items():
            if not (own and (first := own[0].weights) and first.step and attempt.inherited[key]):
                continue
            records = [step.weights for step in attempt.inherited[key]]
            same = [w.step for w in records if w and w.step and w.parameters.names == first.parameters.names]
            if not (same and records[-1] and job.reference):
                continue
            uninterrupted = [
                step.weights.step
                for step in job.reference.progress.get(key, [])
                if step.weights
                and step.weights.step
                and step.weights.parameters.names == first.parameters.names
            ]
            for what, field in (("weights", "weights"), ("optimizer state", "optimizer")):
                # A program may also change these between its steps, as by clipping.
                pairs = pairwise(samples[field] for samples in uninterrupted)  # type: ignore[literal-required]
                if all(a[1] == b[0] for a, b in pairs) and first.step[field][0] != same[-1][field][1]:  # type: ignore[literal-required]
                    said = f"rank {key[1]} began step {attempt.resumed_from + 1} with other {what}"
                    yield Unrestored(what, key, f"{said} than it had after step {attempt.resumed_from}")


def _inputs(job: Training, fault_free: Sequence[Training]) -> Iterator[Unrestored]:
    for key, steps in job.progress.items():
        ours, theirs = _samples(steps), [_samples(other.progress.get(key, [])) for other in fault_free]
        if found := _first_change(ours, theirs, lambda samples: samples["rates"]):
            step, rate, wanted = found
            yield Unrestored(
                "scheduler state", key, f"the learning rate in step {step} was {rate}, and not {wanted}"
            )
        if found := _first_change(ours, theirs, lambda samples: samples["batch"]):
            yield Unrestored("data position", key, f"rank {key[1]} got another batch in step {found[0]}")
        for name in ("torch", "Python", "NumPy"):

            def state(samples: Samples, name: str = name) -> str:
                return samples["generators"].get(name, "")

            states = [state(samples) for samples in theirs[0] if samples]
            is_in_use = 2 * len(set(states)) > len(states) > 1
            if is_in_use and (found := _first_change(ours, theirs, state)):
                evidence = (
                    f"{name}'s random generator on rank {key[1]} was in another state in step {found[0]}"
                )
                yield Unrestored("random state", key, evidence)


def _first_change(
    ours: list[Samples | None], theirs: list[list[Samples | None]], value: Callable[[Samples], str]
) -> tuple[int, str, str] | None:
    for number, (own, *others) in enumerate(zip(ours, *theirs, strict=False), 1):
        wanted = {value(samples) if samples else "" for samples in others}
        if len(wanted) > 1:  # it is not repeatable, and later steps would agree only by chance
            return None
        if own and value(own) and (one := wanted.pop()) and one != value(own):
            return number, value(own), one
    return None


def _final_generators(job: Training, fault_free: Sequence[Training]) -> Iterator[Unrestored]:
    """All that a program with no optimizer shows of them."""
    if job.rule.has_optimizer:
        return
    final = [
        {key: process.state.generators for key in one.progress if (process := one.process_of(key))}
        for one in (job, *fault_free)
    ]
    for key, states in final[0].items():
        for name, state in states.items():
            wanted = {theirs.get(key, {}).get(name) for theirs in final[1:]}
            if len(wanted) == 1 and not wanted & {state, None}:
                twins = [other for other, its in final[1].items() if its.get(name) == state]
                whose = f"the state that belongs to rank {twins[0][1]}" if twins else "another state"
                yield Unrestored(
                    "random state", key, f"{name}'s random generator on rank {key[1]} ended in {whose}"
                )


def is_rounding(job: Training, fault_free: Sequence[Training]) -> bool:
    """Whether the weights first differ only because DDP summed the gradients in another order.

    DDP lays out its buckets anew after its first iteration. With more than two ranks, a number's place in its
    bucket decides the order of the sum, so the first step after a resume rounds differently.
    """
    departure = first_departure(job, fault_free)
    if departure is None or not any(_is_early_in(attempt, departure.step) for attempt in job.attempts[1:]):
        return False
    ours, theirs = (one.progress[departure.rank][departure.step - 1].weights for one in (job, fault_free[0]))
    if not (
        ours and theirs and ours.step and theirs.step and ours.step["gradient"] and theirs.step["gradient"]
    ):
        return False
    (found, _), (wanted, size) = ours.step["gradient"], theirs.step["gradient"]
    is_large_group = any(group and group.size > 2 for group in ours.parameters.groups)
    is_close = abs(found - wanted) <= _ROUNDING * size and size > 0
    return is_large_group and is_close and not unrestored(job, fault_free)


def _is_early_in(attempt: Attempt, step: int) -> bool:
    return 0 < step - attempt.resumed_from <= 2


_MOST_NAMED = 3


class Unfinished(NamedTuple):
    folder: str
    files: list[File]  # those that were written
    lacking: list[str]  # names
    stale: list[str]  # the names that still have their content from an earlier save

    def text(self) -> str:
        """Such as "checkpoint-4 lacks rng_1.pt"."""
        parts = [f"lacks {_some(self.lacking)}"] if self.lacking else []
        parts += [f"has {_some(self.stale)} from an earlier save"] if self.stale else []
        return f"{self.folder or 'the checkpoint'} {listed(parts)}"


def unfinished_save(job: Training) -> Unfinished | None:
    """The last save before the last attempt, if it lacks files that a whole one has in the same folder."""
    if len(job.attempts) < 2:
        return None
    last = job.attempts[-1]
    latest = set(last.processes.values())
    own = ([file for file in save.files if file.write.process not in latest] for save in job.saves)
    earlier = [files for files in own if files]
    if not earlier:
        return None
    files, loaded = earlier[-1], job.loaded_by(last)
    folder = os.path.dirname(next((file for file in files if file in loaded), files[-1]).path)
    models = [job.reference.saved_at(job.turn_of(files[0]))] if job.reference else []
    model = next(filter(None, models + earlier[-2:-1]), [])
    whole = [file for file in model if pattern_of(os.path.dirname(file.path)) == pattern_of(folder)]
    written = {_kind(file) for file in files if file.content and not file.is_torn}
    absent = [file.name for file in whole if _kind(file) not in written]
    older = {file.name for file in loaded if file not in files and os.path.dirname(file.path) == folder}
    # A folder that is not this save's own also holds files which no resume needs, such as the best model.
    read = {pattern_of(file.name) for file in loaded}
    lacking = [
        name for name in absent if name not in older and (is_numbered(folder) or pattern_of(name) in read)
    ]
    stale = [name for name in absent if name in older]
    return Unfinished(folder, files, lacking, stale) if lacking or stale else None


def _kind(file: File) -> tuple[int | None, str]:
    return file.write.process.rank, pattern_of(file.name)


def _some(names: list[str]) -> str:
    more = [counted(len(names) - _MOST_NAMED, "more file")] if len(names) > _MOST_NAMED else []
    return listed(names[:_MOST_NAMED] + more)
