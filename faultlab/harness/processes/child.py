"""What the harness knows of one process of a launch."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from faultlab.protocol.events import EndedAs, Needed, Role
from faultlab.protocol.plan import STACKS_SIGNAL
from faultlab.protocol.wire import Message


@dataclass(eq=False)
class Child:
    id: int
    role: Role
    name: str
    files: str  # its output and stacks go to this path plus a suffix
    rank: int | None = None
    world_size: int | None = None
    launcher: int | None = None
    attempt: int = 1
    slot: int | None = None  # its LOCAL_RANK below a command
    rank_identity: int = -1  # of a rank: what all its attempts have in common
    round: list[str | None] | None = None  # what tells the rendezvous rounds of an elastic launcher apart
    parent: Child | None = None  # None if faultlab started it
    argv: list[str] = field(default_factory=list)
    service: str | None = None

    pid: int = 0
    pidfd: int | None = None
    started: float = 0.0
    ended: float | None = None
    code: int | None = None  # as it said itself, until it has ended
    last_signal: int | None = None

    plans: int = 0  # how many plans it was sent; 0 if it is not observed
    is_agent: bool = False  # a plain torchrun, which torch calls the elastic agent
    control_thread: int | None = None
    forks: set[int] = field(default_factory=set)
    hosts: set[int] = field(default_factory=set)  # ports of TCPStores
    uses: list[int] = field(default_factory=list)

    victim: bool = False
    stopped: bool = False  # indefinitely, by a fault
    frozen: bool = False
    hung_threads: set[int] = field(default_factory=set)
    holds_gil: bool = False
    last_look: Message = field(default_factory=dict)  # its answer to a probe, when it was hung
    signalled: bool = False  # by another process of the launch
    leaked: bool = False
    ended_as: EndedAs | None = None
    needed: Needed | None = None

    @property
    def live(self) -> bool:
        return bool(self.pid) and self.ended is None

    @property
    def answers(self) -> bool:
        """Whether its control thread can take a command."""
        return self.live and bool(self.plans) and not self.frozen and not self.holds_gil

    def note_signal(self, number: int) -> None:
        """Where the kernel does not say how a process ended, it was by the last signal that could."""
        if number not in (signal.SIGSTOP, signal.SIGCONT, STACKS_SIGNAL):
            self.last_signal = number
