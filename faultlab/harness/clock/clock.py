"""The clock that the harness reads, which is the one that the processes of its run read."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faultlab.harness.clock.controller import Controller


class Clock:
    """It is real until it is given a controller."""

    def __init__(self) -> None:
        self.controller: Controller | None = None
        self._next_step_s = 0.0

    @property
    def skipped_s(self) -> float:
        return self.controller.offset_s if self.controller else 0.0

    @property
    def memory_path(self) -> str | None:
        """The path at which each process opens the virtual clock."""
        return self.controller.memory_path if self.controller else None

    def now(self) -> float:
        return time.monotonic() + self.skipped_s

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        return self.controller.environment(env) if self.controller else env

    def include(self, pid: int) -> None:
        """A helper of the run that is not below the keeper. It must have been given `environment`."""
        if self.controller:
            self.controller.roots.add(pid)

    def exclude(self, pid: int) -> None:
        if self.controller:
            self.controller.roots.discard(pid)

    def note_event(self) -> None:
        if self.controller:
            self.controller.note_event()

    def advance(self, limit_s: float | None) -> float:
        """Jumps if all processes wait, at most to `limit_s`. Returns the real seconds to the next call."""
        if not self.controller:
            return math.inf
        if time.monotonic() >= self._next_step_s:
            pause_s = self.controller.step(limit_s)
            self._next_step_s = time.monotonic() + pause_s
        return self._next_step_s - time.monotonic()
