"""The final state on which fault-free runs agree, and how a job's compares with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from faultlab.checks.analysis.recovery import causes
from faultlab.checks.analysis.recovery.differences import (
    Difference,
    Part,
    differences,
    file_differences,
    parts_of,
)
from faultlab.checks.analysis.recovery.files import File
from faultlab.checks.analysis.recovery.job import Job, has_succeeded
from faultlab.checks.analysis.recovery.saves import words_of
from faultlab.checks.words import listed
from faultlab.history.model import History, Launch

NOT_COMPARABLE = "the final state was not tested"
FAULT_FREE_FAILED = f"{NOT_COMPARABLE}: a fault-free run did not end well"
_MOST_NAMED = 3


@dataclass
class Comparison:
    job: Job
    reference: Reference
    differences: list[Difference] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_short: bool = False  # steps are undone


class Reference:
    def __init__(self, runs: Sequence[Sequence[Launch]]) -> None:
        self.job = Job(runs[0])
        self.jobs = [self.job, *(Job(launches, self.job) for launches in runs[1:])]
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
                more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
                found.append(
                    f"{listed(names[:_MOST_NAMED] + more)} in {file.name}" if all(names) else file.name
                )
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

    def compare(self, job: Job) -> Comparison:
        result = Comparison(job, self)
        found = [one for one in differences(self._state, job.final_state) if self._is_stable(one.part)]
        if left_out := self.left_out:
            result.notes.append(f"not compared, as two fault-free runs differ in them: {'; '.join(left_out)}")
        if found and causes.is_rounding(job, self.jobs):
            found = [one for one in found if one.part.kind in ("steps", "file")]
            result.notes.append(
                "the weights were compared only up to the first step after the resume, where DDP sums the "
                "gradients of more than two ranks in another order; all that was sampled had been restored"
            )
        wanted = self._state.turns
        result.is_short = any(
            one.rank
            and one.part.kind == "steps"
            and job.final_state.turns.get(one.rank, 0) < wanted[one.rank]
            for one in found
        )
        # Steps that were done twice, and a generator that nothing drew from, matter only by their effect.
        has_tensors = any(
            p.kind in ("weights", "tensor") and not _is_generator_state(p) for p in self._stable
        )
        if not any(map(_is_effect, found)):
            is_surplus_harmless = not result.is_short and (has_tensors or len(job.attempts) == 1)
            found = [
                one
                for one in found
                if not (is_surplus_harmless if one.part.kind == "steps" else _is_generator_state(one.part))
            ]
        result.differences = [one for one in found if one.is_certain]
        result.doubts = [f"{NOT_COMPARABLE}: {one.text}" for one in found if not one.is_certain][:1]
        if not self._stable:
            why = (
                "fault-free runs differ in all of it; seed the program"
                if left_out
                else "the job has no steps and saves nothing"
            )
            result.doubts.append(f"{NOT_COMPARABLE}: {why}")
        return result

    def first_differing_save(self, job: Job) -> tuple[int, Difference] | None:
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
        self, files: list[File], expected: dict[File, int], job: Job, turn: int
    ) -> Iterator[Difference]:
        found = {
            file: turn for save in job.saves if job.turn_of(save.files[0]) == turn for file in save.files
        }
        return file_differences(files, expected, found)


def _is_generator_state(part: Part) -> bool:
    words = words_of(part.name) | (words_of(part.owner.name) if isinstance(part.owner, File) else set())
    return part.kind in ("tensor", "number") and bool(words & {"rng", "random"})


def _is_effect(difference: Difference) -> bool:
    return difference.part.kind != "steps" and not _is_generator_state(difference.part)


def reference_of(history: History, launches: int = 1) -> Reference | str:
    """From the first so many launches of the run's fault-free runs; or else the doubt."""
    return reference_from(history.baselines, launches)


def reference_from(baselines: Sequence[History], launches: int) -> Reference | str:
    runs = [baseline.launches[:launches] for baseline in baselines]
    if not runs or not all(launch.records_state for run in runs for launch in run):
        return f"{NOT_COMPARABLE}: no fault-free run is stored with this one"
    if any(b.cut_off for b in baselines) or not all(run and all(map(has_succeeded, run)) for run in runs):
        return FAULT_FREE_FAILED
    return Reference(runs)
