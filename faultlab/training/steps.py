"""Decides what counts as a step of a program, and lists the steps that a process completed.

A step is an optimizer step or, in a program with no optimizer, a collective. Collectives alone are a poor
measure of progress: a job that resumes correctly may never repeat the barrier after a save, and may add
collectives in order to load. So one collective of the training loop is chosen to mark a *turn* of that loop.
Jobs are compared by their turns, while users are told about steps. Every optimizer step is a turn.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from faultlab.history.model import Call, Launch, Parameters, Process, Weights
from faultlab.protocol.events import Samples
from faultlab.protocol.points import COLLECTIVES, OPERATIONS
from faultlab.wording import listed

_CallSite = tuple[str, str]  # an operation and its source line

MOST_WARM_UP_STEPS = 4  # A longer series of steps is more likely to be real training.


class Step(NamedTuple):
    t: float  # when the step was complete
    is_turn: bool
    weights: Weights | None = None  # the weights after the step, if it is an optimizer step

    @property
    def samples(self) -> Samples | None:
        return self.weights.step if self.weights else None


UNSEEN = Step(-inf, True)  # A step that a rank did not take, but loaded from another rank's checkpoint.


class StepRule:
    """The definition of a step and of a turn for one program, inferred from the given launches."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        ranks = [process for launch in launches for process in launch.ranks]
        self.has_optimizer = any(weights.step for rank in ranks for weights in rank.state.weights)
        self._ops, self._turn_sites = COLLECTIVES, set[_CallSite]()
        if self.has_optimizer or max(self._count_turns_by(COLLECTIVES, ranks), default=0) > 1:
            return
        # A pipeline's loop only sends and receives. Those calls can serve if all ranks count the same turns.
        if len(self._count_turns_by(OPERATIONS, ranks)) > 1:
            self._count_turns_by(COLLECTIVES, ranks)

    @property
    def turn_name(self) -> str:
        """Return the calls that mark a turn, such as "all_reduce at train.py:3"."""
        return listed(sorted(f"{op} at {site}" for op, site in self._turn_sites), "or")

    def steps_of(self, process: Process) -> list[Step]:
        if self.has_optimizer:
            return [Step(weights.t, True, weights) for weights in process.state.weights if weights.step]
        return [Step(call.t, _call_site(call) in self._turn_sites) for call in self._completed(process)]

    def _count_turns_by(self, ops: frozenset[str], ranks: list[Process]) -> set[int]:
        """Make `ops` the steps, choose the turns among them, and return the ranks' numbers of turns."""
        self._ops = ops
        self._turn_sites = {site for rank in ranks for site in _choose_turn_sites(self._completed(rank))}
        return {count_turns(self.steps_of(rank)) for rank in ranks}

    def _completed(self, process: Process) -> list[Call]:
        return [
            call
            for call in process.calls
            if call.op in self._ops and not (call.left_out or call.parent)
            if all(wait.ended == "completed" for wait in call.waits)
        ]


def _call_site(call: Call) -> _CallSite:
    return call.op, str(call.site)  # This omits the folder, as each run may have its own copy of the file.


def _choose_turn_sites(calls: list[Call]) -> set[_CallSite]:
    """Choose one collective of the main loop, and one of each loop that follows it."""
    sites = [_call_site(call) for call in calls]
    counts, last = Counter(sites), {site: index for index, site in enumerate(sites)}

    def preference(site: _CallSite) -> tuple[bool, bool, bool, int]:
        return "barrier" not in site[0], counts[site] > 1, "reduce" in site[0], counts[site]

    chosen: set[_CallSite] = set()
    for site in sorted(counts, key=preference, reverse=True):
        marks_loop = "barrier" not in site[0] and counts[site] > 1
        if not chosen or (marks_loop and sites.index(site) > max(last[other] for other in chosen)):
            chosen.add(site)
    return chosen


def count_turns(steps: Sequence[Step]) -> int:
    return sum(step.is_turn for step in steps)


def first_turns(steps: Sequence[Step], count: int) -> list[Step]:
    """Return the steps up to, but not including, the turn that follows the first `count` turns."""
    starts = [index for index, step in enumerate(steps) if step.is_turn]
    return list(steps[: starts[count]] if count < len(starts) else steps)


def count_warm_up_steps(taken: Sequence[Step], earlier: Sequence[Step], *, had_finished: bool) -> int:
    """Return how many of the `taken` steps came before the rank loaded the weights of an `earlier` step.

    Some programs take a few steps before they load a checkpoint, to allocate the optimizer's state. The load
    shows as a jump in the weights between two steps. With `had_finished`, the rank loaded the final
    checkpoint and no later step can show the jump. Its steps then count as a warm-up if they had no
    gradient, or only repeated the job's first steps.
    """
    records = (step.weights for step in taken[: MOST_WARM_UP_STEPS + 1] if step.weights)
    first = [(weights.parameters, weights.step) for weights in records if weights.step]
    earlier_samples = [step.samples for step in earlier if step.samples]
    loadable = {samples["weights"][1] for samples in earlier_samples}
    latest: dict[Parameters, str] = {}
    for index, (parameters, samples) in enumerate(first):
        before, after = samples["weights"]
        if before in loadable and latest.get(parameters, before) != before:
            return index
        latest[parameters] = after
    is_idle = all(
        (samples["gradients"] and not samples["gradients"][0]) or samples["weights"] == original["weights"]
        for (_, samples), original in zip(first, earlier_samples, strict=False)
    )
    is_brief = len(taken) <= MOST_WARM_UP_STEPS and len(taken) < len(earlier)
    return len(first) if had_finished and is_idle and is_brief else 0
