"""Decides which differences in the files that a job leaves are failures, and which are only warnings.

No name decides this. What counts is whether the job reads the file back, whether the entry changes from one
save to the next, how large the difference is, and whether the weights had departed from those of the
fault-free runs, after which everything that is computed from them differs too.
"""

from __future__ import annotations

import math
import os
from enum import Enum, auto
from functools import cached_property

from faultlab.grouping import by_key
from faultlab.training.differences import Difference, Part, is_random_state, thing_of
from faultlab.training.files import File
from faultlab.training.model import Training
from faultlab.training.saves import is_numbered, pattern_of
from faultlab.training.sizes import distance, epsilon_of, rounding_of
from faultlab.training.trajectory import Trajectory

_DRIFT_FACTOR = 30  # What is computed from weights that have drifted may differ so much more than they do.
_NEGLIGIBLE = 1e-3  # A tensor so much smaller than those saved with it may be all rounding error.
_WHOLE = ("int", "uint", "bool")
_TIME_UNITS_S = (1e-3, 1.0, 60.0)


class Grade(Enum):
    FAILURE = auto()
    WARNING = auto()
    UNKNOWN = auto()  # faultlab cannot read what differs.
    LEFT_OUT = auto()  # It describes the launch, and the report lists it.
    EXPLAINED = auto()  # It follows from rounding, or from weights that differ.


class Relevance:
    """Grades the differences of one job from the fault-free run `usual`."""

    def __init__(
        self, training: Training, usual: Training, trajectory: Trajectory, *, is_alike: bool
    ) -> None:
        """`is_alike` says that the job computed the same weights as that run, but for rounding."""
        self._training, self._usual, self._drift, self._is_alike = training, usual, trajectory.drift, is_alike
        self._has_optimizer = usual.rule.has_optimizer
        self._has_tensors = self._has_optimizer or any(map(_has_tensors, usual.final_state.files))
        self._versions = by_key(usual.folder.written, lambda file: pattern_of(file.name))

    def is_read_back(self, file: File) -> bool:
        """Return whether a resumed job reads such a file, or other files of the folder of one save."""
        names, folders = self._loaded
        folder = os.path.dirname(file.path)
        return pattern_of(file.name) in names or (is_numbered(folder) and pattern_of(folder) in folders)

    @cached_property
    def _loaded(self) -> tuple[set[str], set[str]]:
        files = [
            file for attempt in self._training.attempts[1:] for file in self._training.loaded_by(attempt)
        ]
        return {pattern_of(f.name) for f in files}, {pattern_of(os.path.dirname(f.path)) for f in files}

    def grade(self, difference: Difference) -> Grade:
        part = difference.part
        assert part.file
        if part.kind == "file":
            return self._grade_file(difference, part.file)
        if not self._is_alike:
            return Grade.EXPLAINED
        if difference.problem == "unreadable":
            is_state = self.is_read_back(part.file) or part.file.is_serialized or not self._has_tensors
            return Grade.UNKNOWN if is_state else Grade.WARNING
        if is_random_state(part):
            return Grade.EXPLAINED  # A generator that nothing has drawn from since is harmless.
        if self._is_rounding(difference):
            return Grade.EXPLAINED
        if part.kind == "tensor" and not _is_scalar(part):
            return self._grade_tensor(difference)
        return self._grade_number(difference)

    def _grade_file(self, difference: Difference, file: File) -> Grade:
        if difference.problem == "unreadable":
            return Grade.UNKNOWN if file in self._usual.final_state.checkpoint else Grade.LEFT_OUT
        if difference.problem in ("missing", "stale") and not (self._is_alike or self.is_read_back(file)):
            # A job with other weights may have its best model at another step.
            left = {pattern_of(other.path) for other in self._training.final_state.files}
            if pattern_of(file.path) in left and self._saved_last_step:
                return Grade.EXPLAINED
        is_result = len(self._versions[pattern_of(file.name)]) == 1 and difference.problem == "missing"
        if file.is_serialized or is_result or self.is_read_back(file) or not self._has_tensors:
            return Grade.FAILURE
        return Grade.WARNING

    @cached_property
    def _saved_last_step(self) -> bool:
        """Return whether the job's newest whole file with weights is as new as that of the fault-free run."""
        ours, usual = (
            max((turn for f, turn in run.final_state.files.items() if run.holds_weights(f)), default=0)
            for run in (self._training, self._usual)
        )
        return ours >= usual

    def _grade_tensor(self, difference: Difference) -> Grade:
        part, other = difference.part, difference.file
        assert part.file
        assert part.file.content
        shapes = {file.content.shape_of(part.name) for file in self._versions_of(part) if file.content}
        found = other.content.shape_of(part.name) if other and other.content else ""
        # A series grows with the steps. Whole numbers that leave training as it was are bookkeeping.
        is_series = len((shapes | {found}) - {""}) > 1
        is_whole = part.file.content.tensors[part.name].startswith(_WHOLE) and self.is_read_back(part.file)
        if (
            is_series
            and (self._has_optimizer or not self.is_read_back(part.file))
            and self._has_other_state(part)
        ):
            return Grade.WARNING
        return Grade.WARNING if is_whole and self._has_optimizer else Grade.FAILURE

    def _has_other_state(self, part: Part) -> bool:
        return self._has_optimizer or any(
            f is not part.file and _has_tensors(f) for f in self._usual.final_state.files
        )

    def _grade_number(self, difference: Difference) -> Grade:
        part = difference.part
        assert part.file
        values = [_entry(file, part) for file in self._versions_of(part)]
        if len(values) > 1 and len(set(values)) == 1:
            return Grade.LEFT_OUT  # It is the same in every save, as an argument or a count of restarts is.
        if len(self._training.attempts) == 1:
            return Grade.WARNING if self._describes_fault(difference) else Grade.FAILURE
        # With an optimizer, the weights show whether training was affected.
        is_state = not self._has_tensors or (self.is_read_back(part.file) and not self._has_optimizer)
        return Grade.FAILURE if is_state else Grade.WARNING

    def _describes_fault(self, difference: Difference) -> bool:
        """Return whether a number counts what never happens without a fault, or is the time it took."""
        wanted, found = _numbers(difference)
        if wanted == 0 and found > 0 and self._has_tensors:
            return True
        extra_s = self._training.launches[-1].end - self._usual.launches[-1].end
        return any(
            extra_s / 2 < (found - wanted) * unit < extra_s * 2 for unit in _TIME_UNITS_S if extra_s > 1
        )

    def _versions_of(self, part: Part) -> list[File]:
        assert part.file
        return [file for file in self._versions[pattern_of(part.file.name)] if _entry(file, part)]

    def _is_rounding(self, difference: Difference) -> bool:
        part, other = difference.part, difference.file
        assert part.file
        assert part.file.content
        ours, theirs = other.content if other else None, part.file.content
        if not ours or not _entry(other, part) or ours.shape_of(part.name) != theirs.shape_of(part.name):
            return False
        epsilon = epsilon_of(theirs.tensors.get(part.name, "float32"))
        allowed = max(rounding_of(epsilon), _DRIFT_FACTOR * self._drift)
        wanted, found = _numbers(difference)
        if not math.isnan(wanted + found):
            is_count = wanted.is_integer() and found.is_integer()
            return not is_count and math.isclose(wanted, found, rel_tol=allowed)
        if not (part.name in ours.sketches and part.name in theirs.sketches):
            return bool(self._drift and epsilon and not theirs.sketches)  # Earlier releases have no sketches.
        thing = thing_of(part.file, part.name)
        norms = (
            s[0]
            for name, s in theirs.sketches.items()
            if thing_of(part.file, name) == thing and name != part.name
        )
        scale = math.hypot(*norms) * (_NEGLIGIBLE if not self._drift else 0.1)
        gap = distance(ours.sketches[part.name], theirs.sketches[part.name])
        is_finite = part.name not in ours.non_finite or part.name in theirs.non_finite
        return is_finite and gap <= allowed * max(theirs.sketches[part.name][0], scale)


def _has_tensors(file: File) -> bool:
    parts = (Part("tensor", file=file, name=name) for name in (file.content.tensors if file.content else ()))
    return not all(map(is_random_state, parts))


def _is_scalar(part: Part) -> bool:
    return bool(part.file and part.file.content and part.file.content.shape_of(part.name).endswith("[]"))


def _entry(file: File | None, part: Part) -> str:
    content = file.content if file else None
    return (
        (content.tensors if part.kind == "tensor" else content.numbers).get(part.name, "") if content else ""
    )


def _numbers(difference: Difference) -> tuple[float, float]:
    """Return the number that was expected and the one that was found, with NaN for anything else."""

    def number(file: File | None) -> float:
        try:
            return float(_entry(file, difference.part))
        except ValueError:
            return math.nan

    return number(difference.part.file), number(difference.file)
