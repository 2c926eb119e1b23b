"""Follows a job's steps beside those of its fault-free runs, and tells a departure from mere rounding.

The same sum may be rounded differently after a restart. DDP, for one, lays out its buckets anew after its
first iteration, and a number's place in its bucket decides the order in which the ranks are added. Such a
difference begins at the precision of the gradients and grows from step to step. Anything that the job has
lost makes a large difference at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faultlab.history.model import Weights
from faultlab.training.model import RankKey, Training
from faultlab.training.sizes import relative_distance, rounding_of

# Once rounding has begun, a difference is a departure if it is this large, and this many times the last one.
# The floor allows for autocast, which turns a change in the last bit of a weight into one of a 16-bit number.
_SMALLEST_JUMP, _JUMP_FACTOR = 0.05, 30


class Departure(NamedTuple):
    """The first step after which a parameter differs from that of the fault-free runs."""

    step: int  # from 1
    rank: RankKey
    tensor: str


class _Gap(NamedTuple):
    """How one step of one rank differs from that of the fault-free runs."""

    at: Departure
    gradients: float
    weights: float
    rounding: float  # the largest difference that a single rounding error explains


class Trajectory:
    """How the weights of a job compare with those of its fault-free runs, step by step."""

    def __init__(self, training: Training, fault_free: Sequence[Training]) -> None:
        self.departure: Departure | None = None
        self.drift = 0.0  # the largest relative difference that rounding has caused
        gaps = sorted(gap for key in training.progress for gap in _gaps(training, fault_free, key))
        self.inexact_from = gaps[0].at.step if gaps else None
        before: dict[int, float] = {}  # the drift with which each step began
        for gap in gaps:
            drift, size = before.setdefault(gap.at.step, self.drift), max(gap.gradients, gap.weights)
            # Adam scales up a gradient that is all rounding error, so the gradients decide, if any differ.
            is_large = (gap.gradients or gap.weights) > gap.rounding
            if is_large and (not drift or size > max(_SMALLEST_JUMP, _JUMP_FACTOR * drift)):
                self.departure = gap.at
                break
            self.drift = max(self.drift, size)
        else:
            if not self.drift:  # Weights that differ by an unknown amount are not excused.
                self.departure = next((gap.at for gap in gaps if gap.at.tensor), None)

    def holds_until(self, step: int) -> bool:
        """Return whether the job had not departed before this step."""
        return self.departure is None or self.departure.step >= step


def _gaps(training: Training, fault_free: Sequence[Training], key: RankKey) -> Iterator[_Gap]:
    """Yield the steps that differ in anything on which the fault-free runs agree."""
    expected = [run.progress.get(key, []) for run in fault_free]
    for number, steps in enumerate(zip(training.progress[key], *expected, strict=False), 1):
        ours, first, *others = (step.weights for step in steps)
        if not (ours and ours.step and first and first.step):
            continue
        is_repeatable = all(other and other.digests == first.digests for other in others)
        tensor = _first_differing(ours, first, others) if ours.digests != first.digests else ""
        gradients = weights = 0.0
        if is_repeatable:
            gradients = _distance(ours.step["gradients"], first.step["gradients"])
            sketches = (step.get("weight_sketches", ((), ()))[1] for step in (ours.step, first.step))
            weights = _distance(*sketches)
        if tensor or gradients:
            yield _Gap(Departure(number, key, tensor), gradients, weights, rounding_of(ours.step["epsilon"]))


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Return the relative distance of two sketches. An empty one stands for numbers that are not finite."""
    return relative_distance(one, other) if one and other else float(bool(one or other))


def _first_differing(ours: Weights, first: Weights, others: Sequence[Weights | None]) -> str:
    held, repeats = ours.by_name, [other.by_name if other else {} for other in others]
    differing = (
        name
        for name, digest in first.by_name.items()
        if held.get(name) != digest and all(repeat.get(name) == digest for repeat in repeats)
    )
    return next(differing, "")
