"""Explains why a resumed job ended in another state than an uninterrupted one.

With each optimizer step, a rank records samples of everything that decides the step: the weights, the
optimizer's state, the learning rate, the batch and the random generators. The first sample that differs
shows what the job had not restored. Rounding in DDP, which is harmless, is found here too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from faultlab.protocol.events import Samples
from faultlab.training.model import RankKey, Training
from faultlab.training.sizes import relative_distance
from faultlab.training.steps import Step

# Gradients that differ by less than this, relative to the sum of their magnitudes, differ only by rounding.
_ROUNDING = 1e-6


class State(Enum):
    """What a job must restore. Each member can explain a difference in those below it.

    The values appear in messages and in signatures.
    """

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer state"
    SCHEDULER = "scheduler state"
    DATA = "data position"
    RANDOM = "random state"


class Unrestored(NamedTuple):
    state: State
    rank: RankKey
    evidence: str


class Departure(NamedTuple):
    """The first step after which a parameter differs from that of the fault-free runs."""

    step: int  # from 1
    rank: RankKey
    tensor: str


def first_departure(training: Training, fault_free: Sequence[Training]) -> Departure | None:
    """Return the earliest departure of any rank, among the parameters on which the fault-free runs agree."""
    found = []
    for key, steps in training.progress.items():
        expected = [run.progress.get(key, []) for run in fault_free]
        for number, (step, first, *others) in enumerate(zip(steps, *expected, strict=False), 1):
            if step.weights and first.weights and step.weights.digests != first.weights.digests:
                held = step.weights.by_name
                repeats: list[dict[str, str]] = [
                    other.weights.by_name if other.weights else {} for other in others
                ]
                differing = [
                    name
                    for name, digest in first.weights.by_name.items()
                    if held.get(name) != digest and all(repeat.get(name) == digest for repeat in repeats)
                ]
                if differing:
                    found.append(Departure(number, key, differing[0]))
                    break
    return min(found, default=None)


def unrestored(training: Training, fault_free: Sequence[Training]) -> list[Unrestored]:
    """Return what the job did not restore when it resumed, with the most basic state first."""
    found = [*_not_loaded(training), *_changed_inputs(training, fault_free)]
    if not training.rule.has_optimizer:
        found += _changed_final_generators(training, fault_free)
    return sorted(found, key=lambda item: list(State).index(item.state))


def _not_loaded(training: Training) -> Iterator[Unrestored]:
    """Find ranks that began an attempt with other weights or optimizer state than they had left off with.

    This compares the job with itself, so it works for a job that sets no seed.
    """
    for attempt in training.attempts[1:]:
        for key, taken in attempt.taken.items():
            inherited = attempt.inherited[key]
            first = taken[0].weights if taken else None
            if not (first and first.step and inherited and inherited[-1].weights and training.uninterrupted):
                continue
            names = first.parameters.names
            earlier = _samples_of_optimizer(inherited, names)
            usual = _samples_of_optimizer(training.uninterrupted.progress.get(key, []), names)
            for state, field in ((State.WEIGHTS, "weights"), (State.OPTIMIZER, "optimizer")):
                span = itemgetter(field)  # the digests before a step and after it
                # A jump proves nothing if the program also changes the state between steps, as by clipping.
                never_jumps = all(span(step)[1] == span(following)[0] for step, following in pairwise(usual))
                if earlier and never_jumps and span(first.step)[0] != span(earlier[-1])[1]:
                    began = f"rank {key[1]} began step {attempt.resumed_from + 1} with other {state.value}"
                    yield Unrestored(state, key, f"{began} than it had after step {attempt.resumed_from}")


def _samples_of_optimizer(steps: Sequence[Step], names: tuple[str, ...]) -> list[Samples]:
    records = (step.weights for step in steps if step.weights)
    return [weights.step for weights in records if weights.step and weights.parameters.names == names]


def _changed_inputs(training: Training, fault_free: Sequence[Training]) -> Iterator[Unrestored]:
    """Find ranks whose learning rate, batch or random state departs from that of the fault-free runs."""
    for key, steps in training.progress.items():
        runs = [steps, *(run.progress.get(key, []) for run in fault_free)]
        if change := _first_change(runs, itemgetter("rates")):
            step, rate, wanted = change
            evidence = f"the learning rate in step {step} was {rate}, and not {wanted}"
            yield Unrestored(State.SCHEDULER, key, evidence)
        if change := _first_change(runs, itemgetter("batch")):
            yield Unrestored(State.DATA, key, f"rank {key[1]} got another batch in step {change[0]}")
        for name in ("torch", "Python", "NumPy"):

            def generator(samples: Samples, name: str = name) -> str:
                return samples["generators"].get(name, "")

            states = [generator(step.samples) for step in runs[1] if step.samples]
            is_in_use = 2 * len(set(states)) > len(states) > 1  # Most steps draw from it.
            if is_in_use and (change := _first_change(runs, generator)):
                whose = f"{name}'s random generator on rank {key[1]}"
                yield Unrestored(State.RANDOM, key, f"{whose} was in another state in step {change[0]}")


def _first_change(runs: list[list[Step]], value_of: Callable[[Samples], str]) -> tuple[int, str, str] | None:
    """Return the first step in which the first run has another value than the rest, and the two values."""
    for number, steps in enumerate(zip(*runs, strict=False), 1):
        found, *wanted = (value_of(step.samples) if step.samples else "" for step in steps)
        if len(set(wanted)) > 1:  # The value is not repeatable, so later steps would agree only by chance.
            return None
        if found and wanted[0] and found != wanted[0]:
            return number, found, wanted[0]
    return None


def _changed_final_generators(training: Training, fault_free: Sequence[Training]) -> Iterator[Unrestored]:
    """Compare the random generators at exit, the only record of them in a program with no optimizer."""
    found, *expected = (
        {key: rank.state.generators for attempt in run.attempts for key, rank in attempt.processes.items()}
        for run in (training, *fault_free)
    )
    for key, states in found.items():
        for name, state in states.items():
            wanted = {run.get(key, {}).get(name) for run in expected}
            if len(wanted) == 1 and not wanted & {state, None}:
                owners = [other for other, theirs in expected[0].items() if theirs.get(name) == state]
                ending = f"the state that belongs to rank {owners[0][1]}" if owners else "another state"
                yield Unrestored(
                    State.RANDOM, key, f"{name}'s random generator on rank {key[1]} ended in {ending}"
                )


def is_rounding(training: Training, fault_free: Sequence[Training]) -> bool:
    """Return whether the weights first differ only because DDP summed the gradients in another order.

    DDP lays out its buckets anew after its first iteration. With more than two ranks, a number's place in its
    bucket decides the order of the sum, so the first step after a resume rounds differently.
    """
    departure = first_departure(training, fault_free)
    resumes = [attempt.resumed_from for attempt in training.attempts[1:]]
    if not (departure and any(0 < departure.step - turn <= 2 for turn in resumes)):
        return False
    ours, theirs = (run.progress[departure.rank][departure.step - 1] for run in (training, fault_free[0]))
    gradients = [step.samples["gradients"] if step.samples else () for step in (ours, theirs)]
    if not (ours.weights and all(gradients)):
        return False
    is_large_group = any(group and group.size > 2 for group in ours.weights.parameters.groups)
    is_close = relative_distance(*gradients) <= _ROUNDING
    return is_large_group and is_close and not unrestored(training, fault_free)
