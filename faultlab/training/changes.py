"""Lists the variables that have another value after a restart than before it, with what is known of each."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from faultlab.protocol.variables import GROUPS, TENSOR_KINDS, Variable, last_part
from faultlab.training.files import File
from faultlab.training.model import Attempt, RankKey, Training
from faultlab.training.restarts import Restart
from faultlab.training.sizes import is_nearer, relative_distance, size_text
from faultlab.training.variables import Variables, title_of

_SAME = 1e-6  # Values that differ by less are equal but for rounding.


class Entry(NamedTuple):
    """The place in a checkpoint at which a variable is saved."""

    file: File
    name: str


@dataclass(frozen=True, eq=False)
class Change:
    """A variable that changes during training, and has another value after a restart than before it."""

    restart: Restart
    rank: RankKey
    name: str
    found: Variable
    expected: Variable

    @property
    def title(self) -> str:
        return title_of(self.name)

    @property
    def is_tensor(self) -> bool:
        return self.expected.kind in TENSOR_KINDS

    @property
    def is_whole(self) -> bool:
        return self.expected.text.lstrip("-").isdigit()

    @property
    def usual(self) -> Variables:
        """Return the variables of this rank in a fault-free run."""
        return self.restart.fault_free[0].attempts[0].variables(self.rank)

    @property
    def size(self) -> float | None:
        is_known = self.found.sketch and self.expected.sketch
        return relative_distance(self.found.sketch, self.expected.sketch) if is_known else None

    @property
    def is_rounding(self) -> bool:
        if self.is_tensor:
            return bool(self.size and self.size <= _SAME)
        return not self.is_whole and math.isclose(_number(self.found), _number(self.expected), rel_tol=_SAME)

    @property
    def evidence(self) -> str:
        began = f"rank {self.rank[1]} began step {self.restart.step + 1}"
        if not self.is_tensor:
            return f"{began} with {self.title} = {self.found.text}, and not {self.expected.text}"
        by = f", by {size_text(self.size)}" if self.size else ""
        return f"{began} with other values in {self.title} than it had before the restart{by}"

    @property
    def began_anew(self) -> bool:
        """Return whether the variable is clearly nearer to its value in a new job than to the right one."""
        fresh = self.restart.fresh(self.rank).get(self.name)
        if fresh is None or fresh.value == self.found.value:
            return fresh is not None
        if self.is_tensor:
            sketches = self.found.sketch, fresh.sketch, self.expected.sketch
            return all(sketches) and is_nearer(*sketches)
        found, start, expected = (_number(variable) for variable in (self.found, fresh, self.expected))
        return self.expected.kind == "running" and 2 * abs(found - start) < abs(found - expected)

    @property
    def owner(self) -> RankKey | None:
        """Return the rank that had the value which this one got."""
        theirs = ((key, self.restart.expected(key).get(self.name)) for key in self.restart.ranks)
        return next((key for key, value in theirs if value and value.value == self.found.value), None)

    @property
    def saver(self) -> RankKey | None:
        """Return another rank that alone saves this tensor and has got it back, if this one loads too.

        If the job updates the tensor before each step, `owner` cannot see whose value this rank began with.
        """
        restart, process = self.restart, self.restart.attempt.processes[self.rank]
        if not any(read.call.process is process and read.file for read in restart.training.folder.reads):
            return None
        for key in restart.ranks:
            found, expected = restart.found(key).get(self.name), restart.expected(key).get(self.name)
            if found and expected and found.value == expected.value != self.expected.value:
                entries = Change(restart, key, self.name, found, expected)._entries(lag=1)
                if any(restart.reads_back(entry.file) for entry in entries) and not self._entries(lag=1):
                    return key
        return None

    @property
    def has_healed(self) -> bool:
        """Return whether a tensor ended as in a fault-free run, and so must have been overwritten."""
        ours = self.restart.attempt.variables(self.rank)
        last = len(ours) - 1
        found, usual = ours.get(self.name, last), self.usual.get(self.name, self.restart.step + last)
        if not (found and usual and found.sketch and usual.sketch):
            return False
        return relative_distance(found.sketch, usual.sketch) <= _SAME + self.restart.trajectory.drift

    @property
    def is_copy_of_weights(self) -> bool:
        """Return whether the variable is only ever set to the weights of some step, as a plain copy is."""
        steps = (step.weights for step in self.restart.fault_free[0].progress.get(self.rank, []))
        digests = "".join(w.digests + w.step.get("began_with", "") for w in steps if w and w.step)
        initial, *later = self.usual.values(self.name)  # It may begin as a new model, or as zeros.
        held = {value.text for value in later if value.kind in TENSOR_KINDS and value.value != initial.value}
        return all(text and text in digests for text in held)

    @property
    def follows_weights(self) -> bool:
        """Return whether the variable is ever near the weights. A slow average soon falls behind them."""
        return any(value.kind == "near weights" for value in self.usual.values(self.name))

    @property
    def is_hyperparameter(self) -> bool:
        return self.name.startswith(GROUPS) and not self.is_tensor

    @property
    def is_rate(self) -> bool:
        return self.is_hyperparameter and last_part(self.name) == "lr"

    @functools.cached_property
    def entry(self) -> Entry | None:
        """Return the entry that has the variable's value in every save, before the restart and after it."""
        # A variable that is updated before the step is saved with the value that it had in that step.
        may_be_early = self.began_anew and (self.is_tensor or self.is_whole or self.expected.kind != "number")
        entries = [e for lag in range(1 + may_be_early) for e in self._entries(lag) if GROUPS not in e.name]
        # Counters are often equal by chance, so an entry goes to the variable that it is named after, if any.
        others = {last_part(name) for name in self.restart.expected(self.rank)} - {last_part(self.name)}
        return min(
            (entry for entry in entries if self.is_tensor or last_part(entry.name) not in others),
            key=lambda e: (not self.restart.reads_back(e.file), last_part(e.name) != last_part(self.name)),
            default=None,
        )

    def _entries(self, lag: int) -> list[Entry]:
        usual = self.restart.fault_free[0]
        runs = (usual, usual.attempts[0]), (self.restart.training, self.restart.attempt)
        before, after = (list(self._saved_values(run, attempt, lag)) for run, attempt in runs)
        refuted = {(entry.file.name, entry.name) for entry, is_equal in before + after if not is_equal}
        return [entry for entry, _ in before if (entry.file.name, entry.name) not in refuted]

    def _saved_values(self, run: Training, attempt: Attempt, lag: int) -> Iterator[tuple[Entry, bool]]:
        """Yield each entry that an attempt saved, and whether the variable then had the same value."""
        variables, writers = attempt.variables(self.rank), set(attempt.processes.values())
        for save in run.saves:
            entry = save.step - attempt.steps_inherited - lag
            if not (save.step > attempt.steps_inherited and (variable := variables.get(self.name, entry))):
                continue
            for file in save.files:
                if file.content and file.writer in writers:
                    values = file.content.digests if self.is_tensor else file.content.numbers
                    yield from ((Entry(file, name), text == variable.text) for name, text in values.items())


def _number(variable: Variable) -> float:
    try:
        return float(variable.text)
    except ValueError:
        return math.nan


def changes_in(restart: Restart) -> list[Change]:
    found = []
    for key in restart.ranks:
        expected = restart.expected(key)
        for name, variable in restart.found(key).items():
            if name in expected and variable.value != expected[name].value and variable.kind != "generator":
                change = Change(restart, key, name, variable, expected[name])
                if not change.is_rounding and change.usual.changes(name):
                    found.append(change)
    return found
