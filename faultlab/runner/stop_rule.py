"""Works out, while a launch runs, how far each rank has to go before `stop_after` is met.

It reads the history so far with the same model as the checks do, so it knows where a relaunch has resumed and
what is a save. Reading takes time, so a rank is told to ask again only when it could first be at the stop.
"""

from __future__ import annotations

import time
from itertools import pairwise
from pathlib import Path

from faultlab.history import reader
from faultlab.history.model import Process
from faultlab.protocol.plan import Gated
from faultlab.protocol.points import is_on_files
from faultlab.scenario import Scenario, StopAfter
from faultlab.training.model import Attempt, RankKey, Training
from faultlab.training.steps import MOST_WARM_UP_STEPS, count_turns
from faultlab.training.stops import save_turns

# A job is short if it ends within so many steps, or soon after the save at which it would be stopped.
_SHORT_STEPS = 12
_SHORT_SAVES, _SHORT_CPU_S = 8, 5.0
_NEGLIGIBLE_CPU_S = 1.0  # However many saves fit into this, it is not worth leaving the end untested.
_SHORT_REAL_S = 20.0  # CPU time does not depend on the machine's load, but a job may mostly wait.
_OTHER_SAVES_SHARE = 0.25  # After this share of the time limit, saves in which no weights are seen count too.
_STRIDE_SHARE = 16  # While the stop is far off, the gaps between questions grow by one part in so many.
_READ_SHARE = 4  # The same holds for the gaps between readings of the history that find no new save.
_LEAST_REACTION_STEPS = 12  # A job may look at a signal's flag, or talk to its peers, only every few steps.


def gated(stop: StopAfter) -> Gated:
    return "steps" if stop.steps else "operations" if stop.iterations else "either"


class HistoryRule:
    """Implements `faultlab.harness.spec.StopRule`, which documents the methods."""

    def __init__(self, scenario: Scenario, stop: StopAfter, folder: Path, limit_s: float) -> None:
        self._faults, self._stop, self._folder, self._limit_s = scenario.faults, stop, folder, limit_s
        self._turn = stop.turns  # With `saves`, this is None until they have been made.
        self._training: Training | None = None
        self._size_read = 0
        self._began_s: float | None = None
        self._is_out_of_time = False
        # The rest is for counting saves.
        self._files: dict[int, int] = {}  # how many each process had written when it last asked
        self._has_new_files = False
        self._next_read = self._saves = 0
        self._strides: dict[int, int] = {}
        self._cpu_at_save_s: dict[int, float] = {}  # by process, when the job had made enough saves
        self._saved_at_s = 0.0

    def arrivals_left(self, process: int, arrivals: int, files: int, cpu_s: float) -> int:
        if self._turn is None:
            return self._count_saves(process, arrivals, files, cpu_s)
        if not arrivals:
            return self._least_left(process)
        training = self._read()
        attempt, key = _place_of(training, process)
        taken = attempt.taken[key]
        turns = count_turns(taken)
        left = self._turn - attempt.resumed_from - turns
        if left <= 0 and _has_reached(attempt):
            left = self._reaction_left(training, attempt)
        if attempt is not training.attempts[0] and turns <= MOST_WARM_UP_STEPS and (left > 0 or not turns):
            return 1  # Only its first steps tell where it has resumed.
        if left <= 0 or training.rule.has_optimizer:
            return max(left, 0)
        starts = [index for index, step in enumerate(taken) if step.is_turn]
        return max(1, (left - 1) * min((b - a for a, b in pairwise(starts)), default=1))

    def has_reacted(self) -> bool:
        training = self._read() if self._faults else None
        return not training or self._reaction_left(training, training.attempts[-1]) <= 0

    def saves_in_background(self) -> bool:
        written = self._training.folder.written if self._training else []
        return any(file.is_from_background and not file.is_text for file in written)

    def is_saving(self) -> bool:
        written = self._read().folder.written
        lines = {(file.write.site, file.write.library) for file in written if file.is_serialized}
        begun = (file.write for file in written if not (file.content or file.writer.exit))
        return any((call.site, call.library) in lines and not (call.closed or call.failure) for call in begun)

    def is_blocked(self, process: int) -> bool:
        waits = self._read().launches[-1].waits
        return any(wait.end is None and wait.process.id == process for wait in waits)

    def stop_soon(self) -> bool:
        if not self._stop.unless_short or self._is_out_of_time:
            return False
        self._is_out_of_time = True
        return self._turn is not None or len(save_turns(self._read(), any_kind=True)) >= (
            self._stop.saves or 0
        )

    def _read(self) -> Training:
        size = (self._folder / reader.HISTORY_FILE).stat().st_size
        if self._training is None or size != self._size_read:
            self._training, self._size_read = Training(reader.read_launches(self._folder)), size
        return self._training

    def _least_left(self, process: int) -> int:
        """Return how many steps a new rank takes at least. It cannot resume beyond the job's last save."""
        assert self._turn
        is_known = self._training and any(p.id == process for p in self._training.launches[-1].ranks)
        training = self._training if self._training and is_known else self._read()
        attempt, _ = _place_of(training, process)
        earlier = training.attempts[: training.attempts.index(attempt)]
        done = (each.resumed_from + max(map(count_turns, each.taken.values())) for each in earlier)
        saved = [training.turn_of(file) for file in training.saved_files]
        return max(1, self._turn - max(saved or done, default=0))

    def _reaction_left(self, training: Training, attempt: Attempt) -> int:
        """Return how many more turns the job gets to meet its faults and react, as at its next save."""
        turns = save_turns(training, any_kind=True)
        interval = max((b - a for a, b in pairwise([0, *turns])), default=self._turn or 0)
        firsts = {f.index: f.t for f in reversed(attempt.launch.firings) if f.t > attempt.started_s}
        # A job that saves by the clock may make fewer saves before the stop than it did in another run.
        fired = {firing.index for firing in attempt.launch.firings}
        awaits_save = any(is_on_files(f.at) and index not in fired for index, f in enumerate(self._faults))
        left = min(interval, 2 * (self._turn or 0) - training.turns) if awaits_save else 0
        for index, fired_s in firsts.items():
            effect = self._faults[index].effect
            if not effect.harmless:
                since = max(
                    count_turns([s for s in steps if s.t > fired_s]) for steps in attempt.taken.values()
                )
                left = max(left, max(interval + 2, 0 if effect.corrupts else _LEAST_REACTION_STEPS) - since)
        return left

    def _count_saves(self, process: int, arrivals: int, files: int, cpu_s: float) -> int:
        """Choose the turn of the stop if it is due, and return when to ask again.

        All ranks get the same answer at the same arrival. So whichever of them finds the last save, the
        others ask again before they pass the stop.
        """
        assert self._stop.saves
        self._began_s = self._began_s or time.monotonic()
        self._has_new_files |= files > self._files.get(process, 0)
        self._files[process] = files
        is_near = self._saves == self._stop.saves - 1 > 0 and not self._stop.unless_short
        stride = self._strides.setdefault(arrivals, 1 if is_near else 1 + arrivals // _STRIDE_SHARE)
        has_saved = self._saves >= self._stop.saves
        if has_saved:
            cpu_s -= self._cpu_at_save_s.setdefault(process, cpu_s)
        is_worth_reading = self._has_new_files and arrivals >= self._next_read
        if self._is_out_of_time or (is_worth_reading and (not has_saved or cpu_s > _NEGLIGIBLE_CPU_S)):
            self._update_saves(arrivals)
        if self._saves >= self._stop.saves and not self._may_be_short(arrivals, cpu_s if has_saved else 0.0):
            attempt, key = _place_of(self._read(), process)
            self._turn = attempt.resumed_from + count_turns(attempt.taken[key]) + stride
        return stride

    def _update_saves(self, arrivals: int) -> None:
        assert self._began_s
        training, before = self._read(), self._saves
        is_late = time.monotonic() - self._began_s > _OTHER_SAVES_SHARE * self._limit_s
        turns = save_turns(training)
        if self._is_out_of_time or (is_late and not turns):
            turns = save_turns(training, any_kind=True)
        self._saves, self._has_new_files = len(turns), False
        # A job that writes a log file at every step must not have its history read as often.
        self._next_read = arrivals + (0 if self._saves > before else arrivals // _READ_SHARE)
        if before < (self._stop.saves or 0):
            self._saved_at_s = time.monotonic()

    def _may_be_short(self, arrivals: int, cpu_s: float) -> bool:
        """Return whether a job that has made enough saves is still given the chance to end by itself."""
        if not self._stop.unless_short or self._is_out_of_time:
            return False
        allowed_s = _SHORT_CPU_S if self._saves <= _SHORT_SAVES else _NEGLIGIBLE_CPU_S
        if arrivals < _SHORT_STEPS or (
            cpu_s <= allowed_s and time.monotonic() < self._saved_at_s + _SHORT_REAL_S
        ):
            return True
        return self._read().turns < _SHORT_STEPS


def _place_of(training: Training, process: int) -> tuple[Attempt, RankKey]:
    """Return the attempt and the key of a rank of the running launch, which is given by its id."""

    def is_it(attempt: Attempt, other: Process) -> bool:
        return attempt.launch is training.launches[-1] and other.id == process

    return next((a, key) for a in training.attempts for key, other in a.processes.items() if is_it(a, other))


def _has_reached(attempt: Attempt) -> bool:
    return (attempt.launch.stop_reached or 0.0) > attempt.started_s
