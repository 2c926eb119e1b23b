"""Gives the variables that a rank had as it entered each of its steps, from its snapshots."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from math import inf
from operator import itemgetter

from faultlab.protocol.events import Snapshot
from faultlab.protocol.variables import Variable
from faultlab.training.steps import Step


class Variables:
    """The variables of one process. Entry 0 is that into the first of its `steps`.

    There is one more entry than there are steps if the process was stopped inside a step.
    """

    def __init__(self, snapshots: Sequence[Snapshot], steps: Sequence[Step]) -> None:
        times = [snapshot.t - snapshot.age for snapshot in snapshots]
        ends = [bisect_right(times, t) for t in (-inf, *(step.t for step in steps))]
        # The snapshot of each entry. A step that does not count, such as a warm-up, has a snapshot too.
        self._entries = {n: ends[n + 1] - 1 for n in range(len(steps)) if ends[n + 1] > ends[n]}
        if ends[-1] < len(times):
            self._entries[len(steps)] = ends[-1]
        self._changes: dict[str, list[tuple[int, Variable | None]]] = {}
        for index, snapshot in enumerate(snapshots):
            for name, fields in snapshot.changed.items():
                self._changes.setdefault(name, []).append((index, Variable(*fields)))
            for name in snapshot.gone:
                self._changes.setdefault(name, []).append((index, None))

    def __len__(self) -> int:
        return max(self._entries, default=-1) + 1

    def get(self, name: str, entry: int) -> Variable | None:
        changes = self._changes.get(name, [])
        count = bisect_right(changes, self._entries.get(entry, -1), key=itemgetter(0))
        return changes[count - 1][1] if count else None

    def at(self, entry: int) -> dict[str, Variable]:
        return {name: found for name in self._changes if (found := self.get(name, entry))}

    def values(self, name: str) -> list[Variable]:
        return [found for entry in range(len(self)) if (found := self.get(name, entry))]

    def changes(self, name: str) -> set[int]:
        """Return the numbers of steps after which a variable changed, before the next step was entered."""
        values = [self.get(name, entry) for entry in range(len(self))]
        pairs = enumerate(pairwise(values), 1)
        return {steps for steps, (old, new) in pairs if old and new and old.value != new.value}


def title_of(name: str) -> str:
    """Return a variable's name as the source has it, without the function that a snapshot puts before it."""
    return f"`{name.partition(':')[2] or name}`"
