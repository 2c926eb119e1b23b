"""Optimizer steps that a program takes before it loads a checkpoint, as to allocate the optimizer's state."""

from __future__ import annotations

from collections.abc import Sequence

from faultlab.training.steps import Step

_MOST_STEPS = 4


def warm_up_steps(own: Sequence[Step], earlier: Sequence[Step], *, had_finished: bool) -> int:
    """How many of an attempt's steps came before it took over the weights that an earlier one had left.

    With `had_finished`, it loaded the final checkpoint, so no later step shows the weights changing.
    """
    first = [(w.parameters, w.step) for step in own[: _MOST_STEPS + 1] if (w := step.weights) and w.step]
    samples = [step.weights.step for step in earlier if step.weights and step.weights.step]
    left = {one["weights"][1] for one in samples}
    ended_with: dict[object, str] = {}
    for index, (optimizer, one) in enumerate(first):
        before, after = one["weights"]
        if before in left and ended_with.get(optimizer, before) != before:
            return index
        ended_with[optimizer] = after
    is_idle = all(
        (one["gradient"] and not one["gradient"][1]) or one["weights"] == same["weights"]
        for (_, one), same in zip(first, samples, strict=False)
    )
    return (
        len(first) if had_finished and is_idle and len(own) <= _MOST_STEPS and len(own) < len(earlier) else 0
    )
