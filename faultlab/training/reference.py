"""The final state on which fault-free runs agree, and how a job's compares with it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from faultlab.findings import Untested
from faultlab.history.model import History, Launch
from faultlab.training import causes
from faultlab.training.differences import Difference, Part, differences, file_differences, parts_of
from faultlab.training.files import File
from faultlab.training.model import Training, has_succeeded
from faultlab.training.saves import is_named_as_log, is_numbered, pattern_of, words_of
from faultlab.wording import first_few, listed

NOT_COMPARABLE = "the final state was not tested"
NO_FAULT_FREE_RUN = Untested("no-fault-free-run", "no fault-free run is stored with this one")
FAULT_FREE_FAILED = Untested("fault-free-failed", "a fault-free run did not end well")
_MOST_NAMED = 3
_TEXT = (".txt", ".out", ".err", ".csv", ".jsonl", ".db")  # such as a shell or a tracking library writes
_ROUNDING = (
    "the weights were compared only up to the first step after the resume, where DDP sums the gradients of "
    "more than two ranks in another order; all that was sampled had been restored"
)


@dataclass
class Comparison:
    job: Training
    reference: Reference
    differences: list[Difference] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_short: bool = False  # steps are undone
    went_past_end: bool = False  # it resumed after its last step, and took more


class Reference:
    def __init__(self, runs: Sequence[Sequence[Launch]]) -> None:
        self.job = Training(runs[0])
        self.jobs = [self.job, *(Training(launches, self.job) for launches in runs[1:])]
        self._state = self.job.final_state
        self._unstable = {
            one.part for other in self.jobs[1:] for one in differences(self._state, other.final_state)
        }
        self._stable = [part for part in parts_of(self._state) if self._is_stable(part)]

    def _is_stable(self, part: Part) -> bool:
        return not {part, Part("file", part.owner)} & self._unstable

    @property
    def left_out(self) -> list[str]:
        """What differs between fault-free runs, in words."""
        kinds = {part.kind for part in self._unstable}
        found = [
            text
            for kind, text in (("steps", "the number of steps"), ("weights", "the weights"))
            if kind in kinds
        ]
        for file in self._state.checkpoint:
            names = sorted(part.name for part in self._unstable if part.owner is file)
            if names:
                found.append(f"{first_few(names)} in {file.name}" if all(names) else file.name)
        return found

    @property
    def is_repeatable(self) -> bool:
        """Whether fault-free runs agree on their steps, weights and tensors, if not on all their numbers."""
        return all(part.kind == "number" or _is_generator_state(part) for part in self._unstable)

    @property
    def has_weights(self) -> bool:
        """Whether the final weights can be compared."""
        return any(part.kind == "weights" for part in self._stable) and not any(
            part.kind == "weights" for part in self._unstable
        )

    @property
    def compares_training(self) -> bool:
        """False if the weights, or else the tensors or bytes that would show them, had to be left out."""
        is_opaque = any(part.name == "bytes" for part in self._unstable)
        has_tensors = any(p.kind == "tensor" and not _is_generator_state(p) for p in self._stable)
        return self.has_weights or (self.is_repeatable and (has_tensors or not is_opaque))

    def compare(self, job: Training) -> Comparison:
        result = Comparison(job, self)
        if left_out := self.left_out:
            result.notes.append(f"not compared, as two fault-free runs differ in them: {'; '.join(left_out)}")
        found = [one for one in differences(self._state, job.final_state) if self._is_stable(one.part)]
        found = self._without_outputs(found, result)
        if found and causes.is_rounding(job, self.jobs):
            found = [one for one in found if one.part.kind in ("steps", "file") or _is_count(one.part)]
            result.notes.append(_ROUNDING)
        wanted, done = self._state.turns, job.final_state.turns
        steps = [one.rank for one in found if one.rank and one.part.kind == "steps"]
        result.is_short = any(done.get(rank, 0) < wanted[rank] for rank in steps)
        result.went_past_end = bool(steps) and self._went_past_end(job)
        if not any(map(_is_effect, found)):
            # A generator that nothing drew from matters no more than a step that was done twice to no effect.
            keeps_steps = result.is_short or result.went_past_end or not self._shows_repeats(job)
            found = [one for one in found if one.part.kind == "steps" and keeps_steps]
        result.differences = [one for one in found if one.is_certain]
        result.doubts = [f"{NOT_COMPARABLE}: {one.text}" for one in found if not one.is_certain][:1]
        self._add_limits(result)
        return result

    def _went_past_end(self, job: Training) -> bool:
        """Collectives do not count, as a job may well evaluate again."""
        resumed_at_end = any(0 < self.job.turns <= attempt.resumed_from for attempt in job.attempts[1:])
        return resumed_at_end and job.rule.has_optimizer and job.turns > self.job.turns

    def _shows_repeats(self, job: Training) -> bool:
        """Whether a surplus of steps would show in tensors. Within one process it is a rollback."""
        return len(job.attempts) == 1 or self._has_tensors

    @property
    def _has_tensors(self) -> bool:
        tensors = (part for part in self._stable if part.kind in ("weights", "tensor"))
        return not all(map(_is_generator_state, tensors))

    def _differing_text(self, job: Training) -> str | None:
        """A file that the job loaded and that is in no save, unless it ends as in a fault-free run."""
        saved = {file for save in job.saves for file in save.files}
        for file in (file for attempt in job.attempts[1:] for file in job.loaded_by(attempt)):
            ours, theirs = (one.folder.present.get(file.path) for one in (job, self.job))
            numbers = [one.content.numbers if one and one.content else {} for one in (ours, theirs)]
            if file not in saved and file.mode != "link" and (numbers[0] != numbers[1] or not numbers[0]):
                return file.path
        return None

    def _without_outputs(self, found: list[Difference], result: Comparison) -> list[Difference]:
        """Leaves out what a launch writes about itself beside its checkpoint, and never reads back."""
        read = {pattern_of(read.file.name) for read in result.job.folder.reads if read.file}
        models = [
            f
            for f in self._state.checkpoint
            if f.content and f.content.tensors and not is_named_as_log(f.path)
        ]
        unread = {
            file
            for file in self._state.checkpoint
            if (self.job.rule.has_optimizer or any(model is not file for model in models))
            if pattern_of(file.name) not in read and not self.job.holds_weights(file)
        }
        outputs = {one.part: one for one in found if one.part.owner in unread and _is_output(one)}
        if names := sorted({part.owner.name for part in outputs if isinstance(part.owner, File)}):
            result.notes.append(
                f"taken for logs, as the job never reads them back: {listed(names[:_MOST_NAMED])}"
            )
        return [one for one in found if one.part not in outputs]

    def _add_limits(self, result: Comparison) -> None:
        if not self._stable:
            seed = "fault-free runs differ in all of it; seed the program"
            why = seed if self.left_out else "the job has no steps and saves nothing"
            result.doubts.append(f"{NOT_COMPARABLE}: {why}")
        if not self._has_tensors and (path := self._differing_text(result.job)):
            result.doubts.append(
                f"{NOT_COMPARABLE}: the job resumes from {path}, which faultlab cannot tell from a log"
            )
        paths = (path for launch in self.job.launches for path in launch.unobserved_files)
        if unseen := [path for path in paths if not (is_named_as_log(path) or path.endswith(_TEXT))]:
            said = f"faultlab cannot see the job write {listed(unseen[:_MOST_NAMED])}"
            if any(file.is_serialized for file in self._state.checkpoint) and not any(
                p.endswith(".distcp") for p in unseen
            ):
                result.notes.append(f"not compared, as {said}")
            else:
                result.doubts.append(f"{NOT_COMPARABLE}: {said}; save from Python in the rank's own process")

    def first_differing_save(self, job: Training) -> tuple[int, Difference] | None:
        """For a program whose weights show only in what it saves."""
        for save in self.job.saves:
            turn = self.job.turn_of(save.files[0])
            expected = dict.fromkeys(save.files, turn)
            noise, ours = (
                list(self._at_turn(save.files, expected, other, turn)) for other in (self.jobs[-1], job)
            )
            parts = {one.part for one in noise}
            if found := [one for one in ours if one.part.kind == "tensor" and one.part not in parts]:
                return save.step, min(found, key=lambda one: _is_generator_state(one.part))
        return None

    def _at_turn(
        self, files: list[File], expected: dict[File, int], job: Training, turn: int
    ) -> Iterator[Difference]:
        found = dict.fromkeys(job.saved_at(turn), turn)
        return file_differences(files, expected, found)


def _is_generator_state(part: Part) -> bool:
    words = words_of(part.name) | (words_of(part.owner.name) if isinstance(part.owner, File) else set())
    return part.kind in ("tensor", "number") and bool(words & {"rng", "random"})


def _is_output(difference: Difference) -> bool:
    """For a file that is not read back: a log by its name, loose numbers, or a series that is shorter."""
    file, kind, name = difference.part.owner, difference.part.kind, difference.part.name
    assert isinstance(file, File)
    if is_named_as_log(file.path):
        return True
    if kind == "number":
        return difference.is_certain and not is_numbered(os.path.dirname(file.path))
    found = difference.file.content if difference.file else None
    return bool(file.content and found and found.shape_of(name) not in ("", file.content.shape_of(name)))


def _is_count(part: Part) -> bool:
    """Whether it is made of whole numbers, which rounding does not explain."""
    content = part.owner.content if isinstance(part.owner, File) else None
    if content is None:
        return False
    return content.numbers.get(part.name, "").isdigit() or content.shape_of(part.name).startswith("int")


def _is_effect(difference: Difference) -> bool:
    return difference.part.kind != "steps" and not _is_generator_state(difference.part)


def fault_free_runs(
    baselines: Sequence[History], launches: int, ended_well: Callable[[Launch], bool] = has_succeeded
) -> list[Sequence[Launch]] | Untested:
    """Return the first `launches` launches of each fault-free run, or why nothing can be compared with them.

    The message gives only the cause. The caller adds what it could not test.
    """
    runs: list[Sequence[Launch]] = [baseline.launches[:launches] for baseline in baselines]
    if not runs:
        return NO_FAULT_FREE_RUN
    if any(baseline.cut_off for baseline in baselines) or not all(
        run and all(map(ended_well, run)) for run in runs
    ):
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
