"""Keeps track of the processes of a launch: who each one is, and when and how it ended.

faultlab starts some processes itself, and the keeper or a warm parent reports their ends. Others, such as
torchrun's workers, join the table by making a request. Their own parent reaps them, so their exit status has
to be found out in other ways (see `returncode_of`).
"""

from __future__ import annotations

import fcntl
import os
import signal
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from faultlab.harness.journal import Journal
from faultlab.harness.loop import Loop
from faultlab.history import rank_identity
from faultlab.protocol import events
from faultlab.protocol.events import EndedAs, Needed, Role
from faultlab.protocol.plan import STACKS_SIGNAL, STATUS_FILE
from faultlab.protocol.wire import Message
from faultlab.system import linux

_SUFFIXES = (".stdout", ".stderr", ".stacks")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_UNWRITTEN = b"\x80" * 4  # A status file holds this until its process exits.


@dataclass(eq=False, kw_only=True)
class Child(events.Identity):
    """What the harness knows about one process of a launch."""

    id: int
    files: str  # Its output and stacks go to this path plus a suffix.
    rank_identity: int = -1  # All attempts of a rank have the same identity.
    round: list[str | None] | None = None  # This tells the rendezvous rounds of an elastic launcher apart.
    parent: Child | None = None  # This is None if faultlab started the process.
    service: str | None = None
    # This is set if a scheduler would have started it. A "client" has only submitted the job.
    top: Literal["task", "batch", "client"] | None = None
    step: int | None = None  # the call of `srun` for which it was started
    is_srun: bool = False  # The command has turned into `srun` itself, which no scheduler signals.

    pid: int = 0  # This is 0 until the process has started.
    pidfd: int | None = None
    started: float = 0.0
    ended: float | None = None
    code: int | None = None  # Until the process has ended, this is the code that it announced.
    last_signal: int | None = None

    plans: int = 0  # How many plans it was sent. A process with none is not observed.
    is_agent: bool = False  # It is a plain torchrun, which torch calls the elastic agent.
    control_thread: int | None = None
    forks: set[int] = field(default_factory=set)
    hosts: set[int] = field(default_factory=set)  # The ports of the TCPStores that it hosts.
    uses: list[int] = field(default_factory=list)  # The ports of the TCPStores that it opened, in order.

    victim: bool = False
    stopped: bool = False  # A fault has stopped it indefinitely.
    frozen: bool = False
    hung_threads: set[int] = field(default_factory=set)
    holds_gil: bool = False
    snapshot_at_hang: Message = field(default_factory=dict)  # What it said about its threads as it was hung.
    signalled: bool = False  # Another process of the launch has signalled it.
    leaked: bool = False
    ended_as: EndedAs | None = None
    needed: Needed | None = None

    @property
    def live(self) -> bool:
        return bool(self.pid) and self.ended is None

    @property
    def topmost(self) -> Child:
        """The top process that this one descends from, or is."""
        return self.parent.topmost if self.parent and not self.top else self

    @property
    def takes_orders(self) -> bool:
        """Whether the process has a control thread that is able to run."""
        return self.live and bool(self.plans) and not self.frozen and not self.holds_gil

    def note_signal(self, number: int) -> None:
        """Remember a signal that could end the process, in case the kernel does not say how it ended."""
        if number not in (signal.SIGSTOP, signal.SIGCONT, STACKS_SIGNAL):
            self.last_signal = number


class Naming(NamedTuple):
    """What the names of a launch's processes and of their files depend on."""

    folder: Path  # the run's
    launch: int = 1
    commands: int = 1


class ProcessTable:
    def __init__(self, naming: Naming, journal: Journal, loop: Loop, folder: str) -> None:
        self.all: list[Child] = []
        self.on_end: list[Callable[[Child], None]] = []
        self._naming, self._journal, self._loop, self._folder = naming, journal, loop, folder
        self._by_pid: dict[int, Child] = {}

    def live(self, *roles: str) -> list[Child]:
        return [child for child in self.all if child.live and (not roles or child.role in roles)]

    def is_victim(self, child: Child) -> bool:
        """Return whether a fault has made this rank a victim, in any of its attempts."""
        return any(other.victim and other.rank_identity == child.rank_identity for other in self.all)

    def with_pid(self, pid: int) -> Child | None:
        """Return the live process that has this pid."""
        return self._by_pid.get(pid)

    def latest_with_pid(self, pid: int) -> Child | None:
        """Return the newest process that has had this pid, whether or not it has ended."""
        return next((child for child in reversed(self.all) if child.pid == pid), None)

    def add(self, role: Role, name: str, **known: Any) -> Child:
        child = Child(id=len(self.all), role=role, name=name, files=self._files(name), **known)
        child.rank_identity = child.id
        self.all.append(child)
        return child

    def started(self, child: Child, pid: int) -> None:
        child.pid, child.pidfd, child.started = pid, linux.pidfd_open(pid), self._loop.clock.now()
        child.is_top, self._by_pid[pid] = bool(child.top) or None, child
        self._announce(child)
        if child.parent and not child.top and child.pidfd is not None:
            # Its own parent reaps it, and tells us nothing.
            self._loop.watch(child.pidfd, lambda: self._ended(child, returncode_of(child, self._folder)))

    def join(self, pid: int, launcher: int, argv: list[str]) -> Child:
        """Add a Python process below a command. It counts as part of the launcher until it is a rank."""
        if child := self.with_pid(pid):
            return child
        siblings = [child for child in self.all if child.launcher == launcher]
        name = f"launcher {launcher}.{len(siblings)}"
        parent = self.nearest_ancestor(pid) or siblings[0]
        child = self.add("launcher", name, launcher=launcher, parent=parent, argv=argv)
        child.node, child.host = parent.node, parent.host
        self.started(child, pid)
        return child

    def make_rank(self, child: Child, rank: int, world_size: int, slot: int | None) -> None:
        """Turn a joined process into a rank, work out which attempt it is, and rename its files."""
        earlier = [other for other in self.all if other.role == "rank" and other is not child]
        child.role, child.rank, child.world_size, child.slot = "rank", rank, world_size, slot
        replaceable = [old for old in rank_identity.last_attempts(earlier) if _is_replaceable(old, child)]
        if old := rank_identity.predecessor(child, replaceable, lambda old: old.round != child.round):
            child.rank_identity, child.attempt = old.rank_identity, old.attempt + 1
        notes = [f"launcher {child.launcher}"] if self._naming.commands > 1 else []
        if child.attempt > 1:
            notes.append(f"attempt {child.attempt}")
        if any(other.name == _named(rank, notes) for other in earlier):  # One command runs two jobs.
            notes.append(f"process {child.id}")
        child.name, before = _named(rank, notes), child.files
        child.files = self._files(child.name)
        for suffix in _SUFFIXES:
            if os.path.exists(before + suffix):
                os.rename(before + suffix, child.files + suffix)
        self._announce(child)

    def nearest_ancestor(self, pid: int) -> Child | None:
        while pid > 1:
            pid = linux.parent(pid)
            if child := self.with_pid(pid):
                return child
        return None

    def signal(self, child: Child, number: int) -> bool:
        if not child.live or child.pidfd is None:
            return False
        child.note_signal(number)
        return linux.pidfd_signal(child.pidfd, number)

    def reaped(self, pid: int, status: int, t: float) -> None:
        if child := self.with_pid(pid):
            self._ended(child, os.waitstatus_to_exitcode(status), t)

    def close(self) -> None:
        for child in self.all:
            self._release(child)

    def _ended(self, child: Child, returncode: int | None, t: float | None = None) -> None:
        child.ended, child.code = t or self._loop.clock.now(), returncode
        self._release(child)
        del self._by_pid[child.pid]
        by_signal = returncode is not None and returncode < 0
        self._journal.emit(
            events.Exit,
            t=child.ended,
            p=child.id,
            code=None if by_signal else returncode,
            signal=linux.signal_name(-(returncode or 0)) if by_signal else None,
            ended_as=child.ended_as,
            needed=child.needed,
        )
        for callback in self.on_end:
            callback(child)

    def _release(self, child: Child) -> None:
        if child.pidfd is not None:
            self._loop.unwatch(child.pidfd)
            os.close(child.pidfd)
            child.pidfd = None

    def _files(self, name: str) -> str:
        words = name.replace("(", "").replace(")", "").replace(",", "").split()
        launch = [f"launch-{self._naming.launch}"] if self._naming.launch > 1 else []
        return str(self._naming.folder / "-".join(launch + words))

    def _announce(self, child: Child) -> None:
        self._journal.emit(
            events.Process,
            p=child.id,
            parent=child.parent.id if child.parent else None,
            rank_identity=child.rank_identity if child.role == "rank" else None,
            files=os.path.basename(child.files),
            **{shared.name: getattr(child, shared.name) for shared in fields(events.Identity)},
        )


def _is_replaceable(old: Child, new: Child) -> bool:
    """Return whether `new` could be a restart of `old`.

    A rank that still runs, or whose own launcher may yet restart it, belongs to another job beside `new`.
    """
    if old.parent and not _runs(old.parent):
        return True
    return old.parent is new.parent and (not _runs(old) or old.stopped or old.signalled)


def _runs(child: Child) -> bool:
    """Return whether a process really runs. The table hears of an exit a little late."""
    return child.live and linux.is_running(child.pid)


def _named(rank: int, notes: list[str]) -> str:
    return f"rank {rank} ({', '.join(notes)})" if notes else f"rank {rank}"


def returncode_of(child: Child, folder: str) -> int | None:
    """Return how a joined process ended, as `Popen.returncode` would, or None if that is unknown."""
    status = status_from_kernel(child)
    return _reported_returncode(child, folder) if status is None else os.waitstatus_to_exitcode(status)


def status_from_kernel(child: Child) -> int | None:
    return status_of(child.pid, child.pidfd)


def status_of(pid: int, pidfd: int | None) -> int | None:
    """Return the wait status of a process, if the kernel still has it.

    Every kernel shows the status of a zombie. From Linux 6.15, a pidfd keeps it after the process is reaped.
    """
    fields = linux.stat(pid)
    if fields and fields[0] == b"Z" and int(fields[49]):  # The field is 0 if we may not see it.
        return int(fields[49])
    info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
    try:
        fcntl.ioctl(pidfd or -1, _PIDFD_GET_INFO, info)
    except (OSError, ValueError):
        return None
    mask, status = struct.unpack("Q52xi", info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


def _reported_returncode(child: Child, folder: str) -> int | None:
    """Return the exit code that the process itself reported, or else the last signal that it was sent."""
    written = linux.read(os.path.join(folder, STATUS_FILE.format(child.id)))[:4]
    if len(written) == 4 and written != _UNWRITTEN:
        return int(struct.unpack("i", written)[0]) & 0xFF
    if child.code is not None:
        return child.code
    return None if child.last_signal is None else -child.last_signal
