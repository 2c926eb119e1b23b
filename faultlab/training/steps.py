"""What counts as a step of a program, and which steps a process has done.

Optimizer steps that a program takes before it loads a checkpoint, as to allocate the optimizer's state.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from faultlab.history.model import Call, Launch, Process, Weights
from faultlab.protocol.points import COLLECTIVES, OPERATIONS
from faultlab.wording import listed

_Key = tuple[str, str]  # an operation and its line


class Step(NamedTuple):
    t: float  # when it was complete
    # Whether it marks a turn of the training loop. A job that resumes rightly leaves out none of these,
    # whereas it may never repeat the barrier after a save, and may add collectives in order to load.
    is_turn: bool
    weights: Weights | None = None


UNSEEN = Step(-inf, True)  # one that a rank took over from a checkpoint which another rank had saved


class StepRule:
    """A step is an optimizer step or, in a program with none, a collective."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        ranks = [process for launch in launches for process in launch.ranks]
        self.has_optimizer = any(weights.step for process in ranks for weights in process.state.weights)
        self._ops, self._turns = COLLECTIVES, set[_Key]()
        if self.has_optimizer:
            return
        self._turns = self._turns_of(ranks)
        if max((turns(self.steps_of(process)) for process in ranks), default=0) <= 1:
            # A pipeline's loop only sends and receives. That can stand in if all ranks count alike.
            fallback, self._ops = self._turns, OPERATIONS
            self._turns = self._turns_of(ranks)
            if len({turns(self.steps_of(process)) for process in ranks}) > 1:
                self._ops, self._turns = COLLECTIVES, fallback

    @property
    def turn_name(self) -> str:
        """Such as "all_reduce at train.py:3"."""
        return listed(sorted(f"{op} at {site}" for op, site in self._turns), "or")

    def steps_of(self, process: Process) -> list[Step]:
        if self.has_optimizer:
            return [Step(weights.t, True, weights) for weights in process.state.weights if weights.step]
        return [Step(call.t, _key(call) in self._turns) for call in self._completed(process)]

    def _turns_of(self, ranks: list[Process]) -> set[_Key]:
        return {key for process in ranks for key in _turn_keys(self._completed(process))}

    def _completed(self, process: Process) -> list[Call]:
        return [
            call
            for call in process.calls
            if call.op in self._ops and not (call.left_out or call.parent)
            if all(wait.ended == "completed" for wait in call.waits)
        ]


def turns(steps: Sequence[Step]) -> int:
    return sum(step.is_turn for step in steps)


def before_turn(steps: Sequence[Step], count: int) -> list[Step]:
    """The steps before the turn that follows `count` turns."""
    starts = [index for index, step in enumerate(steps) if step.is_turn]
    return list(steps[: starts[count]] if count < len(starts) else steps)


def _key(call: Call) -> _Key:
    return call.op, str(call.site)  # not its path, as each run may have its own copy of the file


def _turn_keys(calls: list[Call]) -> set[_Key]:
    """One collective of the main loop, and one of each loop after it. Reductions come first."""
    counts = Counter(map(_key, calls))
    spans: dict[_Key, tuple[int, int]] = {}
    weight: dict[_Key, tuple[bool, bool, bool, int]] = {}
    for index, call in enumerate(calls):
        key = _key(call)
        spans[key] = spans.get(key, (index,))[0], index
        weight[key] = "barrier" not in call.op, counts[key] > 1, "reduce" in call.op, counts[key]
    chosen: list[_Key] = []
    for key in sorted(counts, key=weight.__getitem__, reverse=True):
        is_later_loop = weight[key][:2] == (True, True) and all(
            spans[key][0] > spans[one][1] for one in chosen
        )
        if not chosen or is_later_loop:
            chosen.append(key)
    return set(chosen)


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
