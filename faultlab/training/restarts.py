"""Sets what a rank began an attempt with beside what it had at that step before the restart.

The best witness is the job's own earlier attempt, which needs no seed. If that did not reach the step, the
fault-free runs stand in for it, as far as they agree with each other and with the job.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from faultlab.findings import Severity
from faultlab.history.model import Weights
from faultlab.protocol.events import Restore, Site
from faultlab.protocol.variables import Restored, Variable
from faultlab.training.differences import Part, is_random_state, parts_in
from faultlab.training.files import File, title_of
from faultlab.training.model import Attempt, RankKey, Training
from faultlab.training.saves import pattern_of
from faultlab.training.trajectory import Trajectory

Line = tuple[Site | None, Site | None]  # the user's line, and the library's below it


@dataclass(frozen=True)
class Loss:
    """One thing that ranks did not get back when the job resumed."""

    code: str
    subject: str  # This is the same at whichever step the job resumes.
    attempt: Attempt
    ranks: Sequence[RankKey]
    clause: str  # This continues "the relaunch resumed after step 2".
    evidence: Sequence[str]
    hint: str
    line: Line = (None, None)  # the line to change
    severity: Severity = "failure"
    moves_weights: bool = True  # False if it cannot be why the weights depart
    may_skip_steps: bool = False  # A GradScaler with a new scale skips steps until it has found the old one.
    claims: Sequence[str] = ()  # the parts of the names of those entries in a checkpoint that it explains
    # The name of a number that was saved and read back, and the other value that it then had.
    overwritten: tuple[str, str] | None = None


@dataclass(frozen=True, eq=False)
class Restart:
    """An attempt that resumed from an earlier one's step, and took a step of its own."""

    training: Training
    attempt: Attempt
    fault_free: Sequence[Training]
    trajectory: Trajectory
    _expected: dict[RankKey, dict[str, Variable]] = field(default_factory=dict)
    _fresh: dict[RankKey, dict[str, Variable]] = field(default_factory=dict)

    @property
    def step(self) -> int:
        """Return how many steps the attempt inherited."""
        return self.attempt.steps_inherited

    @property
    def ranks(self) -> list[RankKey]:
        return sorted(key for key, taken in self.attempt.taken.items() if taken and taken[0].samples)

    @functools.cached_property
    def loaded(self) -> list[File]:
        return self.training.loaded_by(self.attempt)

    def reads_back(self, file: File) -> bool:
        """Return whether the attempt loaded a file like this one, or a shard that this one describes."""
        wanted = pattern_of(title_of(file.path))
        return any(wanted in map(pattern_of, (f.path, os.path.dirname(f.path))) for f in self.loaded)

    @property
    def was_exact(self) -> bool:
        """Return whether the job had equalled the fault-free runs bit for bit, up to the restart."""
        return self.trajectory.inexact_from is None or self.trajectory.inexact_from > self.step

    def found(self, key: RankKey) -> dict[str, Variable]:
        return self.attempt.variables(key).at(0)

    def fresh(self, key: RankKey) -> dict[str, Variable]:
        """Return the variables with which the rank had entered the job's first step."""
        if key not in self._fresh:
            self._fresh[key] = self.training.attempts[0].variables(key).at(0)
        return self._fresh[key]

    def expected(self, key: RankKey) -> dict[str, Variable]:
        """Return the variables with which the rank had entered the step that it now takes first."""
        if key not in self._expected:
            self._expected[key] = next(filter(None, self._witnesses(key)), {})
        return self._expected[key]

    def _witnesses(self, key: RankKey) -> Iterator[dict[str, Variable]]:
        step = len(self.attempt.inherited[key])
        for earlier in reversed(self.training.attempts[: self.training.attempts.index(self.attempt)]):
            if key in earlier.processes and (entry := step - len(earlier.inherited[key])) > 0:
                yield earlier.variables(key).at(entry)
                break
        if self.was_exact:
            first, *others = (run.attempts[0].variables(key).at(step) for run in self.fault_free)
            yield {name: value for name, value in first.items() if all(o.get(name) == value for o in others)}

    def restore(self, what: Restored, key: RankKey, step: Weights | None = None) -> Restore | None:
        """Return the rank's last call of this kind, from a line at which a fault-free run makes none.

        With a `step`, only a load into the optimizer which took that step counts, or into its parameters.
        """
        ranks = (process for attempt in self.fault_free[0].attempts for process in attempt.processes.values())
        usual = {_identity(call) for process in ranks for call in process.state.restores}
        made = self.attempt.processes[key].state.restores if key in self.attempt.processes else []
        if step:  # Such a load is recorded as the step is entered.
            since = max((each.t for each in self.attempt.taken[key] if each.t < step.t), default=-math.inf)
            made = [call for call in made if since < call.t <= step.t]
        return next((c for c in reversed(made) if c.what == what and _identity(c) not in usual), None)

    def has_saved(self, key: RankKey, *, generators: bool = False) -> bool:
        """Return whether a rank itself wrote tensors in the loaded save, or else its `generators`."""
        saves = (save for save in self.training.saves if any(file in self.loaded for file in save.files))
        files = (file for save in saves for file in save.files if file.writer.rank == key[1])
        parts = (part for file in files for part in parts_in(file) if generators or part.kind == "tensor")
        return any(is_random_state(part) == generators for part in parts)

    def count_entries(self, is_wanted: Callable[[Part], bool]) -> int:
        """Count the tensors and numbers of some sort in the files that the attempt loaded."""
        return sum(is_wanted(part) for file in self.loaded for part in parts_in(file))

    @property
    def save_line(self) -> Line:
        """Return the line that wrote the largest file with tensors that the attempt loaded."""
        file = max(self.loaded, key=lambda f: len(f.content.tensors) if f.content else 0, default=None)
        return (file.write.site, file.write.library) if file else (None, None)


def _identity(call: Restore) -> tuple[str, str, str]:
    return call.what, str(call.site), str(call.library)  # Each run may have its own copy of the source.


def line_of(call: Restore | None) -> Line:
    return (call.site, call.library) if call else (None, None)


def restarts_of(training: Training, fault_free: Sequence[Training], trajectory: Trajectory) -> list[Restart]:
    restarts = (Restart(training, attempt, fault_free, trajectory) for attempt in training.attempts[1:])
    return [restart for restart in restarts if restart.step and restart.ranks and fault_free[0].attempts]
