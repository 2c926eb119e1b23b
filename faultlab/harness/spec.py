"""Free loopback ports that stay free.

One launch, as the harness needs to know it.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from faultlab.protocol.events import Refused
from faultlab.protocol.plan import FaultPlan, Program, Settings
from faultlab.system.loopback import LOOPBACK
from faultlab.warm.learning import Learner


class Ports:
    """Each port stays bound here, without listening. The kernel then gives it to nobody who asks for
    any free port, while a server that names it and sets SO_REUSEADDR, as nearly all do, can listen on it.
    """

    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}
        self._numbers: dict[str, int] = {}

    @property
    def numbers(self) -> set[int]:
        return set(self._numbers.values())

    def get(self, name: str) -> int:
        if name not in self._numbers:
            holder = self._held[name] = socket.socket()
            holder.bind((LOOPBACK, 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._numbers[name] = holder.getsockname()[1]
        return self._numbers[name]

    def let_go(self, name: str) -> None:
        """For a server that may not set SO_REUSEADDR, just before it starts."""
        if holder := self._held.pop(name, None):
            holder.close()

    def close(self) -> None:
        for name in list(self._held):
            self.let_go(name)


@dataclass(frozen=True)
class Expected:
    """What must be waited for or looked at, for the checks to judge one rank."""

    within_s: float | None = None
    files: tuple[str, ...] = ()
    dump: str | None = None


@dataclass(frozen=True)
class Service:
    name: str
    argv: tuple[str, ...]
    ports: tuple[str, ...]  # their names. It is ready when the first accepts


@dataclass
class Guard:
    """The news from the keeper, which answers the system calls of a run with a sandbox or a private copy."""

    refusals: list[Refused] = field(default_factory=list)  # that are yet to be recorded
    must_start_over: bool = False  # a write was refused that a wider copy can keep private


@dataclass(frozen=True)
class LaunchSpec:
    """Text that may hold placeholders is left as written, and goes through `fill`."""

    number: int
    folder: Path
    seed: int
    settings: Settings
    time_limit_s: float
    virtual_clock: bool  # is asked for
    real_limit_s: float | None  # see `Case.run`
    deadlines_s: tuple[float, ...]  # that the checks count from a fault
    leak_grace_s: float | None  # None if leaks are not judged
    ports: Ports
    fill: Callable[[str, int | None], str]  # text, rank
    expected: Callable[[int, bool], Expected]  # rank, victim
    faults: tuple[FaultPlan, ...]
    env: dict[str, str]
    services: tuple[Service, ...]
    commands: tuple[tuple[str, ...], ...]
    cold: bool
    guard: Guard | None
    learner: Learner  # of this program's imports
    # The rest applies only where there are no commands.
    program: Program | None
    ranks: int
    external_store: bool
    preload: tuple[str, ...]
    imports: tuple[str, ...]  # what faultlab itself needs in these ranks, to be imported once
