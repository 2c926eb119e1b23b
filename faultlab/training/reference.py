"""Compares a job's final state with that of its fault-free runs.

The program runs twice without faults. The parts of the final state on which those runs agree are *stable*,
and only they are compared. `Reference.compare` then goes through these steps:

1. It lists the differences in the stable parts.
2. It drops those in reports, which a launch writes about itself and the job never reads back.
3. It drops those that rounding in DDP explains.
4. If only the random state and the number of steps still differ, it drops what had no effect.
5. It adds a note for whatever it left out, and an `Untested` if a pass would mean too little.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from faultlab.findings import Untested
from faultlab.history.model import History, Launch
from faultlab.training import causes
from faultlab.training.differences import Difference, Part, differences, file_differences, parts_of
from faultlab.training.model import Training, has_succeeded
from faultlab.training.saves import is_named_as_log, is_numbered, pattern_of, words_of
from faultlab.wording import first_few, listed

NOT_COMPARABLE = "the final state was not tested"
NO_FAULT_FREE_RUN = Untested("no-fault-free-run", "no fault-free run is stored with this one")
FAULT_FREE_FAILED = Untested("fault-free-failed", "a fault-free run did not end well")
_MOST_NAMED = 3  # More file names would bury the rest of the sentence.
# A shell or a tracking library writes such files.
_LOG_SUFFIXES = (".txt", ".out", ".err", ".csv", ".jsonl", ".db")
_ROUNDING_NOTE = (
    "the weights were compared only up to the first step after the resume, where DDP sums the gradients of "
    "more than two ranks in another order; all that was sampled had been restored"
)


@dataclass
class Comparison:
    """The outcome of comparing a job with its reference."""

    training: Training
    reference: Reference
    differences: list[Difference] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_short: bool = False  # The job left steps undone.
    went_past_end: bool = False  # The job resumed after its last step, and took more.


class Reference:
    """The final state on which a program's fault-free runs agree."""

    def __init__(self, runs: Sequence[Sequence[Launch]]) -> None:
        self.first = Training(runs[0])
        self.runs = [self.first, *(Training(launches, self.first) for launches in runs[1:])]
        self._state = self.first.final_state
        self._unstable = {
            found.part for run in self.runs[1:] for found in differences(self._state, run.final_state)
        }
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
        for file in self._state.checkpoint:
            names = [part.name for part in self._unstable if part.file is file]
            if names:
                found.append(f"{first_few(names)} in {file.name}" if all(names) else file.name)
        return found

    @property
    def is_repeatable(self) -> bool:
        """Return whether the fault-free runs agree on all but loose numbers and random states."""
        return all(part.kind == "number" or _is_random_state(part) for part in self._unstable)

    @property
    def has_weights(self) -> bool:
        """Return whether the final weights can be compared."""
        has_unstable_weights = any(part.kind == "weights" for part in self._unstable)
        return not has_unstable_weights and any(part.kind == "weights" for part in self._stable)

    @property
    def compares_training(self) -> bool:
        """Return whether a comparison covers the weights, or else the saved data that holds them."""
        is_opaque = any(part.name == "bytes" for part in self._unstable)
        return self.has_weights or (self.is_repeatable and (self._has_tensors or not is_opaque))

    @property
    def _has_tensors(self) -> bool:
        return any(part.kind in ("weights", "tensor") and not _is_random_state(part) for part in self._stable)

    def compare(self, training: Training) -> Comparison:
        """Compare a job's final state with this one, as the module's docstring describes."""
        result = Comparison(training, self)
        if left_out := self.left_out:
            result.notes.append(f"not compared, as two fault-free runs differ in them: {'; '.join(left_out)}")
        found = [
            diff for diff in differences(self._state, training.final_state) if self._is_stable(diff.part)
        ]
        found = self._without_reports(found, result)
        if found and causes.is_rounding(training, self.runs):
            found = [diff for diff in found if diff.part.kind in ("steps", "file") or _is_integer(diff.part)]
            result.notes.append(_ROUNDING_NOTE)
        wanted, done = self._state.turns, training.final_state.turns
        miscounted = [diff.part.rank for diff in found if diff.part.rank and diff.part.kind == "steps"]
        result.is_short = any(done.get(rank, 0) < wanted[rank] for rank in miscounted)
        result.went_past_end = bool(miscounted) and self._went_past_end(training)
        if all(diff.part.kind == "steps" or _is_random_state(diff.part) for diff in found):
            # A generator that nothing drew from is harmless. So are extra steps, if tensors would have shown
            # their effect, or if they are a rollback within a single attempt.
            excuses_extra_steps = self._has_tensors or len(training.attempts) == 1
            steps_matter = result.is_short or result.went_past_end or not excuses_extra_steps
            found = [diff for diff in found if diff.part.kind == "steps" and steps_matter]
        result.differences = [diff for diff in found if diff.is_certain]
        if unreadable := next((diff for diff in found if not diff.is_certain), None):
            result.untested.append(not_compared("unreadable-checkpoint", unreadable.text))
        self._add_limits(result)
        return result

    def _went_past_end(self, training: Training) -> bool:
        """Return whether a finished job trained on. Collectives do not count, as it may evaluate again."""
        resumed_at_end = any(
            0 < self.first.turns <= attempt.resumed_from for attempt in training.attempts[1:]
        )
        return resumed_at_end and training.rule.has_optimizer and training.turns > self.first.turns

    def _without_reports(self, found: list[Difference], result: Comparison) -> list[Difference]:
        """Drop the differences in what a launch writes about itself beside its checkpoint, and note them."""
        read_back = {pattern_of(read.file.name) for read in result.training.folder.reads if read.file}
        checkpoint = self._state.checkpoint
        with_tensors = (file for file in checkpoint if file.content and file.content.tensors)
        models = [file for file in with_tensors if not is_named_as_log(file.path)]
        unread = {
            file
            for file in checkpoint
            if self.first.rule.has_optimizer or any(model is not file for model in models)
            if pattern_of(file.name) not in read_back and not self.first.holds_weights(file)
        }
        reports = {diff.part for diff in found if diff.part.file in unread and _looks_like_report(diff)}
        if names := sorted({part.file.name for part in reports if part.file}):
            result.notes.append(
                f"taken for logs, as the job never reads them back: {listed(names[:_MOST_NAMED])}"
            )
        return [diff for diff in found if diff.part not in reports]

    def _add_limits(self, result: Comparison) -> None:
        """Add what faultlab could not see or could not compare."""
        if not self._stable and self.left_out:
            why = "fault-free runs differ in all of it; seed the program"
            result.untested.append(not_compared("not-repeatable", why))
        elif not self._stable:
            result.untested.append(not_compared("no-state", "the job has no steps and saves nothing"))
        if not self._has_tensors and (path := self._uncompared_checkpoint(result.training)):
            why = f"the job resumes from {path}, which faultlab cannot tell from a log"
            result.untested.append(not_compared("text-checkpoint", why))
        paths = (path for launch in self.first.launches for path in launch.unobserved_files)
        if unseen := [path for path in paths if not (is_named_as_log(path) or path.endswith(_LOG_SUFFIXES))]:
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

    def first_differing_save(self, training: Training) -> tuple[int, Difference] | None:
        """Return the step of the first save with a tensor that differs, and the difference.

        This stands in for `causes.first_departure` in a program whose weights show only in what it saves.
        """
        for save in self.first.saves:
            turn = self.first.turn_of(save.files[0])
            expected = dict.fromkeys(save.files, turn)
            noise, found = (
                file_differences(save.files, expected, dict.fromkeys(run.saved_at(turn), turn))
                for run in (self.runs[-1], training)
            )
            unstable = {diff.part for diff in noise}
            tensors = [diff for diff in found if diff.part.kind == "tensor" and diff.part not in unstable]
            if tensors:
                return save.step, min(tensors, key=lambda diff: _is_random_state(diff.part))
        return None


def _is_random_state(part: Part) -> bool:
    words = words_of(f"{part.name} {part.file.name}") if part.file else set()
    return part.kind in ("tensor", "number") and bool(words & {"rng", "random"})


def _looks_like_report(difference: Difference) -> bool:
    """Return whether what differs is a log by its name, a loose number, or the length of a series."""
    file, name = difference.part.file, difference.part.name
    assert file
    if is_named_as_log(file.path):
        return True
    if difference.part.kind == "number":
        return difference.is_certain and not is_numbered(os.path.dirname(file.path))
    found = difference.file.content if difference.file else None
    return bool(file.content and found and found.shape_of(name) not in ("", file.content.shape_of(name)))


def _is_integer(part: Part) -> bool:
    """Return whether a part is made of whole numbers, in which rounding explains no difference."""
    content = part.file.content if part.file else None
    if content is None:
        return False
    return content.numbers.get(part.name, "").isdigit() or content.shape_of(part.name).startswith("int")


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
