"""Reads from a launch how fast the job trains, and foresees how long it will take to save often enough.

A forecast rests on the saves so far and on the values of the job's options, and may be wrong. It decides
only whether a run is worth waiting for.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from faultlab.audit.option_roles import Options, Role, counts, number_of
from faultlab.audit.options import options_of
from faultlab.findings import Judgement
from faultlab.history.model import History, Launch
from faultlab.protocol import events
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.training.model import Training
from faultlab.training.stops import save_turns

FEW_STEPS = 7  # A job that saves after every second step has then made three saves, and taken one more step.
_MANY_STEPS = 16  # If the saves need more steps than this, a shorter interval would help.
_LEAST_TURNS = 20  # With no optimizer step, fewer collectives of one line may be part of the set-up.
_SLACK = 4  # An interval counts the job's steps, and each of those may step several optimizers.
_LISTED_SAMPLES = 128  # The history lists no more of one batch.


@dataclass(frozen=True)
class Pace:
    """How far one launch has come. All times are real ones."""

    options: Options
    ranks: int
    steps: int
    step_s: float  # the usual time from one step to the next; 0 until there have been two
    training_s: float  # since the first batch or step
    saves: tuple[int, ...]  # the steps after which the job has saved
    epoch_ends: tuple[int, ...]  # the steps that were followed by a new pass over the data
    samples: int  # in the data set; 0 if that is unknown
    samples_in_step: int  # on one rank
    has_rotated: bool  # A file of an earlier save has been removed.

    @property
    def epoch_steps(self) -> int | None:
        if self.epoch_ends:
            return self.epoch_ends[0]
        if not (self.samples and self.samples_in_step):
            return None
        return max(self.steps, math.ceil(self.samples / (self.samples_in_step * self.ranks)))

    def steps_needed(self, saves: int) -> float | None:
        """Return after how many steps the job may have saved so often or have ended, if that can be told."""
        if len(self.saves) >= saves:
            return self.saves[saves - 1]
        forecasts = [*self._steps_to_save(saves), *self._steps_to_end()]
        return min((steps for steps in forecasts if steps * _SLACK >= self.steps), default=None)

    def saves_rarely(self, saves: int) -> bool:
        return max(self.steps_needed(saves) or 0, self.steps) > _MANY_STEPS

    def seconds_needed(self, saves: int) -> float:
        """Return how long the job will have trained, at least, before it can be stopped."""
        return self.training_s + max((self.steps_needed(saves) or 0) - self.steps, 0) * self.step_s

    def _steps_to_save(self, saves: int) -> Iterator[float]:
        epoch, intervals = self.epoch_steps, self.options.in_use(Role.SAVE_INTERVAL)
        if self.saves:
            gap = max(later - earlier for earlier, later in pairwise((0, *self.saves)))
            if self.steps <= self.saves[-1] + gap:
                yield self.saves[-1] + gap * (saves - len(self.saves))
                return
        for option in intervals:
            if not counts(option, "epoch"):  # It may count batches, of which a step has several.
                yield saves * number_of(option) / self.options.number(Role.ACCUMULATION, 1)
            if epoch:
                yield saves * number_of(option) * epoch
        if epoch:
            yield saves * epoch
        elif self.options[Role.SAVE_INTERVAL] and not (intervals or self.saves or self.options[Role.EPOCHS]):
            yield math.inf

    def _steps_to_end(self) -> Iterator[float]:
        yield from map(number_of, self.options.in_use(Role.STEPS))
        if epoch := self.epoch_steps:
            yield from (number_of(option) * epoch for option in self.options.in_use(Role.EPOCHS))


def pace_of(run: Run) -> Pace:
    launch, options = run.history.launches[0], Options(options_of(run))
    training = Training([launch])
    progress = max(training.progress.values(), key=len, default=[])
    turns = [step for step in progress if step.is_turn and step.t >= 0]
    if not (training.rule.has_optimizer or is_complete(run) or len(turns) >= _LEAST_TURNS):
        turns = []
    fetches = (call.t for call in launch.calls if call.op == "batch")
    end_s = launch.stuck.t if launch.stuck else launch.end
    began_s = min(next(fetches, end_s), turns[0].t if turns else end_s)
    # Neither the time that the clock has skipped nor that which other programs have taken is the job's.
    lost_s = launch.clock.skipped + sum(max(end - max(start, began_s), 0) for start, end in launch.starved)
    training_s = max(end_s - began_s - lost_s, 0)
    gaps = [later.t - earlier.t for earlier, later in pairwise(turns)]
    trained = {weights: batches for rank in launch.ranks for weights, batches in rank.state.batches.items()}
    batches = [trained.get(step.weights, ()) if step.weights else () for step in turns]
    passes = [(number, each[0]["loader_pass"]) for number, each in enumerate(batches) if _is_loaded(each)]
    sizes = [
        len(batch.get("indices") or batch["rows"]) for batch in (batches[passes[0][0]] if passes else ())
    ]
    full_size = max(options.number(Role.BATCH_SIZE, 0), _LISTED_SAMPLES)
    return Pace(
        options=options,
        ranks=max(len(launch.last_attempts), 1),
        steps=len(turns),
        step_s=statistics.median_low(gaps) * training_s / (end_s - began_s) if gaps and training_s else 0.0,
        training_s=training_s,
        saves=tuple(save_turns(training) or save_turns(training, any_kind=True)),
        epoch_ends=tuple(
            steps for (_, old), (steps, new) in pairwise(passes) if old["number"] != new["number"]
        ),
        samples=_samples_in(passes[0][1]) if passes else 0,
        samples_in_step=sum(size if size < _LISTED_SAMPLES else full_size for size in sizes),
        has_rotated=any(
            file.changes[-1].kind == "remove"
            and file.is_serialized
            and all(other.path != file.path for other in training.saves[-1].files)
            for save in training.saves[:-1]
            for file in save.files
        ),
    )


def _is_loaded(batches: Sequence[events.Batch]) -> bool:
    return bool(batches) and "loader_pass" in batches[0]


def _samples_in(facts: events.LoaderPass) -> int:
    size = facts["dataset"].rpartition(" of ")[2]
    return facts["split"][0] if "split" in facts else int(size) if size.isdecimal() else 0


def run_so_far(scenario: Scenario, launch: Launch, real_s: float) -> Run:
    """Return a launch whose program has been running for `real_s` as if it had been cut short just now."""
    now_s = min((process.started for process in launch.processes), default=0.0) + real_s
    clock = events.Clock(skipped=max(launch.end - now_s, 0), cut_short=True)
    history = History([replace(launch, end=max(launch.end, now_s), clock=clock)])
    return Run(scenario, "invalid", (), real_s, 0, None, history, Judgement("invalid"))


def is_complete(run: Run) -> bool:
    """Return whether a run has ended by itself or has reached its stop, whether well or not."""
    launch = run.history.launches[0]
    return launch.finished and not (is_too_long(run) or launch.out_of_memory)


def is_too_long(run: Run) -> bool:
    """Return whether the job was still at work, and not just waiting, when faultlab stopped it."""
    launch = next(iter(run.history.launches), None)
    if not (launch and launch.stuck) or launch.stuck.early:
        return False
    has_just_called = bool(launch.calls) and launch.calls[-1].t > 0.9 * launch.stuck.t
    return has_just_called or launch.clock.cut_short or launch.clock.skipped < launch.stuck.t / 2
