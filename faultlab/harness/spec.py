"""Describes one launch to the harness. The runner builds this description from a scenario."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from faultlab.protocol.events import Refused
from faultlab.protocol.nodes import Scheduler, Storage
from faultlab.protocol.plan import FaultPlan, Program, Settings
from faultlab.system.sockets import LOOPBACK
from faultlab.warm.parent_pool import Learner


class Ports:
    """Reserves free loopback ports by name.

    Each port stays bound here, without listening. The kernel then gives it to nobody who asks for any free
    port. A server that names the port and sets SO_REUSEADDR, as nearly all do, can still listen on it.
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
        """Unbind a port just before its server starts, because that server may not set SO_REUSEADDR."""
        if holder := self._held.pop(name, None):
            holder.close()

    def close(self) -> None:
        for name in list(self._held):
            self.let_go(name)


@dataclass(frozen=True)
class Expected:
    """What the harness must wait for or look at, so that the checks can judge one rank."""

    within_s: float | None = None
    files: tuple[str, ...] = ()
    dump: str | None = None


@dataclass(frozen=True)
class Service:
    name: str
    argv: tuple[str, ...]
    ports: tuple[str, ...]  # The names of its ports. The service is ready when the first one accepts.


@dataclass
class Guard:
    """What the keeper has reported while it answered the system calls of a sandbox or a private copy."""

    refusals: list[Refused] = field(default_factory=list)  # These are yet to be recorded.
    must_start_over: bool = False  # A write was refused, and a wider copy could keep it private.


@dataclass(frozen=True)
class Host:
    """A simulated machine."""

    number: int
    temporary: str
    moved: Callable[[str], str]  # It makes each path into the run's folder one into the host's own disk.


@dataclass(frozen=True)
class Submission:
    """A batch script as `sbatch` was given it."""

    script: str
    args: list[str]
    options: dict[str, str]
    env: dict[str, str]
    cwd: str
    folder: str  # that of the launch which has submitted it


@dataclass(frozen=True)
class Cluster:
    """Where a launch runs. By default that is this machine as it is."""

    host_at: Callable[[int], Host]  # It takes the number of a node.
    submissions: dict[object, Submission]  # by the commands that have made them, in all launches of the run
    nodes: int | None = None
    storage: Storage = "shared"
    scheduler: Scheduler | None = None
    ranks: int | None = None  # the world size that a command's launchers are made to start
    gpus: int | None = None  # the simulated GPUs of all nodes together, if the warm parent has another number
    sets_temporary: bool = False  # The scenario has its own TMPDIR.

    @property
    def is_on_nodes(self) -> bool:
        return bool(self.nodes or self.scheduler)


class StopRule(Protocol):
    """Says from the history so far where a job with `stop_after` stands. A process is given by its id."""

    def arrivals_left(self, process: int, arrivals: int, files: int, cpu_s: float) -> int:
        """Return after how many arrivals at its gate a rank is to ask again, or 0 if it is at the stop.

        The rank has passed its gate `arrivals` times, written so many `files`, and used `cpu_s` of CPU time.
        """

    def has_reacted(self) -> bool:
        """Return whether the job has had enough steps since each harmful fault to show its reaction."""

    def saves_in_background(self) -> bool: ...

    def is_saving(self) -> bool:
        """Return whether a file of a checkpoint is open for writing."""

    def is_blocked(self, process: int) -> bool:
        """Return whether a process is waiting for another."""

    def stop_soon(self) -> bool:
        """Give up waiting for a job's end, and return whether it has saved often enough to be stopped."""


@dataclass(frozen=True)
class LaunchSpec:
    """Everything that the harness needs for one launch. Text with placeholders must go through `fill`."""

    number: int
    folder: Path
    seed: int
    settings: Settings
    time_limit_s: float
    virtual_clock: bool  # The run asks for it, but the machine may not have one.
    real_limit_s: float | None  # The launch is cut short, and not judged, after this much real time.
    deadlines_s: tuple[float, ...]  # The checks count these from each fault.
    leak_grace_s: float | None  # This is None if leaks are not judged.
    ports: Ports
    cluster: Cluster
    fill: Callable[[str, int | None, int], str]  # It takes a text, a rank and a node.
    expected: Callable[[int, bool], Expected]  # It takes a rank, and whether that is a victim.
    faults: tuple[FaultPlan, ...]
    env: dict[str, str]
    services: tuple[Service, ...]
    commands: tuple[tuple[str, ...], ...]
    cold: bool
    guard: Guard | None
    learner: Learner  # It learns which modules this program imports.
    stop_rule: StopRule | None
    # The rest applies only where there are no commands.
    program: Program | None
    ranks: int
    external_store: bool
    preload: tuple[str, ...]
    imports: tuple[str, ...]  # faultlab itself needs these in the ranks, so the warm parent imports them.
    # This is asked now and then, with the real seconds so far. Once it says yes, the launch is cut short.
    has_seen_enough: Callable[[float], bool] | None = None
