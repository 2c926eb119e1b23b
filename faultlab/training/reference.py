"""Compares a job's final state with that of its fault-free runs.

The program runs twice without faults. The parts of the final state on which those runs agree are *stable*,
and only they are compared. `Reference.compare` then goes through these steps:

1. It lists the differences in the stable parts, and follows the weights step by step (`trajectory.py`).
2. It finds what the job lost in each restart (`losses.py`).
3. It grades each difference in a file (`relevance.py`).
4. It drops the differences in the weights that rounding explains, or generators that the job never restores.
5. It adds a note for whatever it left out, and an `Untested` if a pass would mean too little.

If `stop_after` has stopped the runs, the state at the stop stands for the final one (`stops.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from faultlab.findings import Untested
from faultlab.grouping import by_key
from faultlab.history.model import Call, History, Launch
from faultlab.training import lost_generators, stops
from faultlab.training.differences import (
    Difference,
    Part,
    differences,
    entry_name,
    file_differences,
    is_random_state,
    is_unknown,
    parts_of,
)
from faultlab.training.files import File
from faultlab.training.losses import losses_of, may_stop_early
from faultlab.training.model import Training, has_succeeded
from faultlab.training.relevance import Grade, Relevance
from faultlab.training.restarts import Loss, Restart
from faultlab.training.trajectory import Trajectory
from faultlab.wording import first_few, listed

NOT_COMPARABLE = "the final state was not tested"
NO_FAULT_FREE_RUN = Untested("no-fault-free-run", "no fault-free run is stored with this one")
FAULT_FREE_FAILED = Untested("fault-free-failed", "a fault-free run did not end well")
_MOST_NAMED = 3  # More file names would bury the rest of the sentence.


@dataclass
class Comparison:
    """The outcome of comparing a job with its reference."""

    training: Training
    reference: Reference
    trajectory: Trajectory
    is_read_back: Callable[[File], bool]
    differences: list[Difference] = field(default_factory=list)  # those that are failures
    minor: list[Difference] = field(default_factory=list)  # those that leave training as it was
    losses: list[Loss] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_short: bool = False  # The job left steps undone.
    went_past_end: bool = False  # The job resumed after its last step, and took more.
    failed_save: Call | None = None  # The job went on after this failed, and was stopped with no later save.


class Reference:
    """The final state on which a program's fault-free runs agree."""

    def __init__(self, runs: Sequence[Sequence[Launch]]) -> None:
        self.first = Training(runs[0])
        self.runs = [self.first, *(Training(launches, self.first) for launches in runs[1:])]
        self._state = self.first.final_state
        self.saves_vary = self.first.is_stopped and stops.save_at_other_steps(self.runs)
        if self.saves_vary:
            self._state = replace(self._state, checkpoint=[], files={})
        self._unstable = {
            found.part for run in self.runs[1:] for found in differences(self._state, run.final_state)
        }
        # What cannot be read equals nothing, and must be reported and not left out.
        self._unstable -= {part for part in self._unstable if is_unknown(part)}
        self._stable = [part for part in parts_of(self._state) if self._is_stable(part)]

    def _is_stable(self, part: Part) -> bool:
        return part not in self._unstable and Part("file", file=part.file) not in self._unstable

    @property
    def left_out(self) -> list[str]:
        """Describe what differs between the fault-free runs."""
        kinds = {part.kind for part in self._unstable}
        found = ["the number of steps"] if "steps" in kinds else []
        if "weights" in kinds:
            found.append("the weights")
        for file in (*self._state.checkpoint, *self._state.other_results):
            names = [part.name for part in self._unstable if part.file is file]
            if names:
                found.append(f"{first_few(names)} in {file.name}" if all(names) else file.name)
        return found

    @property
    def is_repeatable(self) -> bool:
        """Return whether the fault-free runs agree on all but loose numbers and random states."""
        return all(part.kind == "number" or is_random_state(part) for part in self._unstable_state)

    @property
    def _unstable_state(self) -> list[Part]:
        return [part for part in self._unstable if part.file is None or part.file in self._state.checkpoint]

    @property
    def has_weights(self) -> bool:
        """Return whether the final weights can be compared."""
        has_unstable_weights = any(part.kind == "weights" for part in self._unstable)
        return not has_unstable_weights and any(part.kind == "weights" for part in self._stable)

    @property
    def compares_training(self) -> bool:
        """Return whether a comparison covers the weights, or else the saved data that holds them."""
        is_opaque = any(part.name == "bytes" for part in self._unstable_state)
        return self.has_weights or (self.is_repeatable and (self._has_tensors or not is_opaque))

    @property
    def _has_tensors(self) -> bool:
        return any(part.kind in ("weights", "tensor") and not is_random_state(part) for part in self._stable)

    def compare(self, training: Training, least_turns: int = 0) -> Comparison:
        """Compare a job's final state with this one, as the module's docstring describes.

        If the fault-free runs were stopped, the whole job is known to have `least_turns`.
        """
        trajectory = Trajectory(training, self.runs)
        found = self._differences(training, trajectory, least_turns)
        failed_save = stops.failed_save(training) if any(diff.part.file for diff in found) else None
        if failed_save:
            found = [diff for diff in found if not diff.part.file]
        miscounts = [diff for diff in found if diff.part.kind == "steps"]
        weights = [diff for diff in found if diff.part.kind == "weights"]
        is_redrawn = lost_generators.started_over_with_other_numbers(training, self.runs)
        if is_redrawn or (trajectory.drift and not (trajectory.departure or miscounts)):
            weights = []
        is_seeded = (self.has_weights or not self.first.rule.has_optimizer) and not is_redrawn
        is_alike = is_seeded and not (weights or trajectory.departure)
        relevance = Relevance(training, self.first, trajectory, is_alike=is_alike)
        graded = by_key((diff for diff in found if diff.part.file), relevance.grade)
        result = Comparison(training, self, trajectory, relevance.is_read_back, minor=graded[Grade.WARNING])
        result.failed_save = failed_save

        wanted, done = self._state.turns, training.final_state.turns
        result.is_short = any(
            done.get(d.part.rank, 0) < wanted[d.part.rank] for d in miscounts if d.part.rank
        )
        if self.first.is_stopped:
            result.is_short = bool(miscounts) and not training.is_stopped
        else:
            result.went_past_end = bool(miscounts) and self._went_past_end(training)
        # Extra steps are harmless if tensors would have shown their effect, or if they are a rollback within
        # a single attempt.
        excuses_extra_steps = (is_seeded and self._has_tensors) or len(training.attempts) == 1
        is_harmed = result.is_short or result.went_past_end or weights or graded[Grade.FAILURE]
        if excuses_extra_steps and not (is_harmed or self.first.is_stopped):
            miscounts = []
        entries = {diff.part.name for diff in found if diff.part.file in self._state.checkpoint}
        is_miscounted = bool(miscounts) and not (
            is_redrawn or may_stop_early(training, self.runs, trajectory)
        )
        result.losses = losses_of(
            training, self.runs, trajectory, entries.__contains__, is_miscounted=is_miscounted
        )
        result.differences = [*miscounts, *weights, *graded[Grade.FAILURE]]
        draws_others = not is_seeded or any(loss.severity == "warning" for loss in result.losses)
        if miscounts and draws_others and not (is_miscounted or result.went_past_end):
            why = (
                "the job drew other random numbers and ended at another step, as with early stopping: "
                f"{miscounts[0].text}; seed the program and restore its generators"
            )
            result.untested.append(not_compared("random-state", why))
            result.differences = []
        self._excuse_random_numbers(result)
        if is_redrawn:
            result.notes.append("the weights were not compared, as the job started over and sets no seed")
        self._add_notes(result, graded[Grade.LEFT_OUT])
        if graded[Grade.UNKNOWN]:
            result.untested.append(not_compared("unreadable-checkpoint", graded[Grade.UNKNOWN][0].text))
        self._add_limits(result)
        return result

    def _differences(self, training: Training, trajectory: Trajectory, least_turns: int) -> list[Difference]:
        """List the differences in the stable parts, as far as both jobs have come if one was stopped."""
        if not self.first.is_stopped:
            return [d for d in differences(self._state, training.final_state) if self._is_stable(d.part)]
        expected, state = self._state, training.final_state
        if not self._compares_files(training):
            turns = min(run.turns for run in (training, *self.runs))
            expected, state = self.first.state_after(turns), training.state_after(turns)
        found = [
            d for d in differences(expected, state) if d.part.kind != "steps" and self._is_stable(d.part)
        ]
        if not training.is_stopped:
            return [*stops.ended_early(training, self.first, least_turns), *found]
        resumed = (Restart(training, a, self.runs, trajectory) for a in training.attempts if a.resumed_from)
        miscount = next(filter(None, (stops.lost_count(restart, found) for restart in resumed)), None)
        return [miscount, *found] if miscount else found

    def _compares_files(self, training: Training) -> bool:
        """Return whether a job's files should equal those that the fault-free runs had at their stop."""
        if not training.is_stopped:
            return training.turns <= self.first.turns
        if self.saves_vary:
            return False
        is_at_stop = all(run.turns == training.turns for run in self.runs)
        return is_at_stop and stops.saves_line_up(training, self.first)

    def _add_limits_of_stop(self, result: Comparison) -> None:
        training = result.training
        if training.attempts and training.attempts[-1].resumed_from >= self.first.turns:
            result.notes.append("the job resumed at or beyond its stop, so no later step was compared")
            return
        if self._compares_files(training) or result.differences:
            return
        if not training.is_stopped:
            why = "the job ended beyond the point at which the fault-free runs were stopped"
            result.untested.append(not_compared("ended-after-stop", why))
        elif self.has_weights:
            result.notes.append("the checkpoints were not compared, as the job saved at other steps")
        else:
            why = "the job saved at other steps than a fault-free run, and has no weights to compare"
            result.untested.append(not_compared("saved-elsewhere", why))

    def _excuse_random_numbers(self, result: Comparison) -> None:
        """Drop the differences that follow from generators which the job makes no attempt to restore."""
        training = result.training
        entries = [diff for diff in result.differences if diff.part.kind in ("tensor", "number")]
        if entries and not training.rule.has_optimizer and training.attempts[-1].resumed_from:
            restart = Restart(training, training.attempts[-1], self.runs, result.trajectory)
            result.losses = list(lost_generators.losses_at_exit(restart))
        moving = [loss for loss in result.losses if loss.moves_weights]
        if moving and all(loss.severity == "warning" for loss in moving):
            result.differences = [diff for diff in result.differences if diff.part.kind in ("steps", "file")]
            if not training.rule.has_optimizer:
                why = "the job drew other random numbers, and has no optimizer steps to compare it at"
                result.untested.append(not_compared("random-state", why))
        elif len(training.attempts) > 1 and self.has_weights and lost_generators.draws_unseeded(self.first):
            # What the job only writes may come from numbers that each launch draws anew, such as test inputs.
            written = [d for d in entries if d.part.file and not result.is_read_back(d.part.file)]
            result.minor += written
            result.differences = [diff for diff in result.differences if diff not in written]

    def _add_notes(self, result: Comparison, constants: list[Difference]) -> None:
        """List whatever was left out of the comparison."""
        if left_out := self.left_out:
            result.notes.append(f"not compared, as two fault-free runs differ in them: {'; '.join(left_out)}")
        if names := {entry_name(diff.part, diff.file) for diff in constants if diff.file}:
            result.notes.append(
                f"not compared, as they are the same in every save of a run: {first_few(names)}"
            )
        if logs := {file.path for file in self._state.files if file.is_text}:
            result.notes.append(f"not compared, as they are text or are appended to: {first_few(logs)}")
        trajectory = result.trajectory
        if trajectory.drift and not trajectory.departure:
            result.notes.append(
                f"from step {trajectory.inexact_from} on, the job differs from a fault-free run by rounding, "
                f"which grows to {trajectory.drift:.0e} of the values"
            )

    def _went_past_end(self, training: Training) -> bool:
        """Return whether a finished job trained on. Collectives do not count, as it may evaluate again."""
        resumed_at_end = any(
            0 < self.first.turns <= attempt.resumed_from for attempt in training.attempts[1:]
        )
        return resumed_at_end and training.rule.has_optimizer and training.turns > self.first.turns

    def _add_limits(self, result: Comparison) -> None:
        """Add what faultlab could not see or could not compare."""
        if self.first.is_stopped:
            self._add_limits_of_stop(result)
        if not self._stable and self.left_out:
            why = "fault-free runs differ in all of it; seed the program"
            result.untested.append(not_compared("not-repeatable", why))
        elif not self._stable:
            result.untested.append(not_compared("no-state", "the job has no steps and saves nothing"))
        if not self._has_tensors and (path := self._uncompared_checkpoint(result.training)):
            why = f"the job resumes from {path}, which faultlab cannot tell from a log"
            result.untested.append(not_compared("text-checkpoint", why))
        if unseen := [path for launch in self.first.launches for path in launch.unobserved_data]:
            why = f"faultlab cannot see the job write {listed(unseen[:_MOST_NAMED])}"
            sees_tensors = any(file.is_serialized for file in self._state.checkpoint)
            if sees_tensors and not any(path.endswith(".distcp") for path in unseen):
                result.notes.append(f"not compared, as {why}")
            else:
                why += "; save from Python in the rank's own process"
                result.untested.append(not_compared("unobserved-checkpoint", why))

    def _uncompared_checkpoint(self, training: Training) -> str | None:
        """Return a file that the job loaded and that is in no save, unless it ends as in a fault-free run."""
        saved = training.saved_files
        for file in (file for attempt in training.attempts[1:] for file in training.loaded_by(attempt)):
            finals = (run.folder.present.get(file.path) for run in (training, self.first))
            ours, theirs = (final.content.numbers if final and final.content else {} for final in finals)
            if file not in saved and file.mode != "link" and (not ours or ours != theirs):
                return file.path
        return None

    def first_differing_save(self, training: Training, name: str) -> tuple[int, Difference] | None:
        """Return the step of the first save in which a tensor differs, and the difference.

        This stands in for `Trajectory.departure` in a program whose weights show only in what it saves.
        """
        for save in self.first.saves:
            turn = self.first.turn_of(save.files[0])
            expected = dict.fromkeys(save.files, turn)
            noise, found = (
                file_differences(save.files, expected, dict.fromkeys(run.saved_at(turn), turn))
                for run in (self.runs[-1], training)
            )
            unstable = {diff.part for diff in noise}
            for diff in found:
                if diff.part.kind == "tensor" and diff.part.name == name and diff.part not in unstable:
                    return save.step, diff
        return None


def fault_free_runs(
    baselines: Sequence[History], launches: int, ended_well: Callable[[Launch], bool] = has_succeeded
) -> list[Sequence[Launch]] | Untested:
    """Return the first `launches` launches of each fault-free run, or why nothing can be compared with them.

    The message gives only the cause. The caller adds what it could not test.
    """
    runs: list[Sequence[Launch]] = [baseline.launches[:launches] for baseline in baselines]
    if not runs:
        return NO_FAULT_FREE_RUN
    is_cut_off = any(baseline.cut_off for baseline in baselines)
    if is_cut_off or not all(run and all(map(ended_well, run)) for run in runs):
        return FAULT_FREE_FAILED
    return runs


def reference_of(history: History) -> Reference | Untested:
    """Return the reference for the first launch of a run."""
    return reference_from(history.baselines, 1)


def reference_from(baselines: Sequence[History], launches: int) -> Reference | Untested:
    """Return the reference that the first `launches` launches of the fault-free runs make."""
    has_state = all(launch.records_state for baseline in baselines for launch in baseline.launches[:launches])
    runs = fault_free_runs(baselines, launches) if has_state else NO_FAULT_FREE_RUN
    return not_compared(*runs) if isinstance(runs, Untested) else Reference(runs)


def not_compared(code: str, why: str) -> Untested:
    """Return the reason for a final state that could not be compared."""
    return Untested(code, f"{NOT_COMPARABLE}: {why}")
