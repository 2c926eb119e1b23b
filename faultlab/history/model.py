"""The model of what a run recorded. The checks and reports read nothing else.

A `History` has one `Launch` for each start of the job. A launch has `Process`es, and each of those makes
`Call`s, which are its arrivals at points. A thread that blocks on a call is in a `Wait`. A fault that takes
effect is a `Firing`. Facts that a single event states, such as an `Exit`, are the classes of
`protocol/events.py` themselves. All times are seconds since the start of the launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

from faultlab.c10d import backends
from faultlab.history.output import Output
from faultlab.history.rank_identity import last_attempts
from faultlab.protocol import events
from faultlab.protocol.events import DIGEST_LENGTH, HoldEnd, NonFinite, Samples, Site
from faultlab.protocol.nodes import Storage
from faultlab.protocol.options import Option

Ended = Literal["completed", "aborted", "raised", "pending"]


@dataclass(frozen=True, eq=False)
class Parameters:
    """The parameters of one optimizer, or a set of parameters that was read outside a step."""

    names: tuple[str, ...]
    groups: tuple[Group | None, ...]  # for each parameter, the group over which DDP replicates it
    shapes: tuple[tuple[int, ...], ...] = ()  # of each parameter's local shard
    sites: tuple[Site | None, ...] = ()  # for each parameter, the line that built its model
    buffers: tuple[str, ...] = ()  # the names of those models' buffers that are meant to hold no NaN


def split_digests(joined: str) -> list[str]:
    """Return the digest of each parameter, from the one string in which an event has them."""
    return [joined[start : start + DIGEST_LENGTH] for start in range(0, len(joined), DIGEST_LENGTH)]


@dataclass(frozen=True, eq=False, slots=True)
class Weights:
    """Digests of a set of parameters at one moment."""

    t: float
    parameters: Parameters
    digests: str  # They are joined into one string to save memory, because every step has a record.
    non_finite: dict[str, NonFinite]  # by the parameter's name
    step: Samples | None  # None if no optimizer step produced these weights
    gradients: str = ""  # a digest of a sample of each gradient; empty if DDP replicates all the parameters

    @property
    def by_name(self) -> dict[str, str]:
        return dict(zip(self.parameters.names, split_digests(self.digests), strict=True))

    def are_in(self, content: events.FileContent) -> bool:
        """Return whether a file has any of these parameters, by value or by its name in a state_dict."""
        if not set(content.digests.values()).isdisjoint(self.by_name.values()):
            return True
        splits = [name.split(".") for name in content.tensors]
        suffixes = {".".join(parts[start:]) for parts in splits for start in range(len(parts))}
        names = [name.split(".")[1:] for name in self.parameters.names if "." in name]
        # The job may save a module that lies inside others, which its state_dict then does not name.
        alike = sum(".".join(parts[-2:]) in suffixes for parts in names)
        return 2 * alike > len(names) or any(".".join(parts) in suffixes for parts in names)


@dataclass(eq=False)
class State:
    """The training state that one process recorded. It is empty unless `Launch.records_state` is set."""

    weights: list[Weights] = field(default_factory=list)
    batches: dict[Weights, Sequence[events.Batch]] = field(default_factory=dict)  # what each step trained on
    contents: dict[Call, events.FileContent] = field(default_factory=dict)  # by the `write:` call
    generators: dict[str, str] = field(default_factory=dict)  # digests of the random generators at exit
    snapshots: list[events.Snapshot] = field(default_factory=list)
    restores: list[events.Restore] = field(default_factory=list)
    wholes: list[events.Wholes] = field(default_factory=list)  # only if the run changes the world size


@dataclass(eq=False, kw_only=True)
class Process(events.Identity):
    """One process. Its rank number does not identify it, because restarts and replica groups reuse those."""

    id: int
    parent: int | None = None  # the id of its nearest recorded ancestor
    started: float = 0.0
    rank_identity: int = -1  # All attempts of a rank share this.
    output: Output = field(default_factory=Output)
    stacks: str = ""  # the text of faulthandler or py-spy, taken when the launch was stuck
    calls: list[Call] = field(default_factory=list)
    stores: list[events.Store] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # from record(), and `result` and `weights`
    children: list[int] = field(default_factory=list)  # the pids that it forked from Python
    unresolved: dict[str, tuple[str, ...]] = field(default_factory=dict)  # `call:` point -> similar names
    files: dict[str, bool] = field(default_factory=dict)  # glob in expect.ranks -> whether a file matched
    slow_imports: dict[str, float] = field(default_factory=dict)  # module -> seconds
    options: list[Option] = field(default_factory=list)  # the command-line options that it has parsed
    unseen_rendezvous: bool = False  # gloo's own store calls are missing from `calls`.
    transports: set[str] = field(default_factory=set)  # what it used outside any recorded group: "RPC"
    torch: str | None = None  # the version, once the process has begun to make a group
    simulates_nccl: bool = False  # A group that is recorded as gloo stands for NCCL.
    unsimulated: list[tuple[str, Site | None]] = field(default_factory=list)  # calls that need a real GPU
    file_failures: dict[Call, str] = field(default_factory=dict)  # see Call.failure
    closed_files: dict[Call, events.FileClosed] = field(default_factory=dict)  # see Call.closed
    state: State = field(default_factory=State)
    signal_handlers: list[events.HandlerSet] = field(default_factory=list)
    handled: list[tuple[float, str]] = field(default_factory=list)  # when a Python handler ran, and for what
    sent: list[tuple[float, str]] = field(default_factory=list)  # the signals that the scheduler sent to it
    missed: list[events.Missed] = field(default_factory=list)
    dump: events.Dump | None = None
    error: events.Error | None = None  # the uncaught exception
    # The time and the error that ended another thread, or a task whose result nobody read, by event number.
    thread_errors: dict[int, tuple[float, events.Error]] = field(default_factory=dict)
    exiting: events.Exiting | None = None
    leaving: events.Leaving | None = None
    exit: events.Exit | None = None  # None only if the history was cut off

    def handler_of(self, signal: str, t: float = inf) -> events.HandlerSet | None:
        """Return the Python or native handler that the signal had at time `t`, if it had one."""
        for handler in reversed(self.signal_handlers):
            if handler.signal == signal and handler.t <= t:
                return handler if handler.runs_code else None
        return None

    @property
    def has_failed(self) -> bool:
        """Whether it has ended with an error code or by a signal, other than in faultlab's clean-up."""
        return bool(self.exit and not self.exit.ended_as and (self.exit.code or self.exit.signal))

    @property
    def was_cut_off(self) -> bool:
        """Whether the process was still at work when faultlab stopped the job because of `stop_after`."""
        return self.exit is not None and self.exit.ended_as == "stop_after"

    def ever_handles(self, signal: str) -> bool:
        return any(handler.signal == signal and handler.runs_code for handler in self.signal_handlers)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def calls_as_rank(process: Process) -> list[Call]:
    """Return the calls at which a fault on this rank can fire: those from its last `start` on.

    A spawned process is part of the launcher until it joins a group. It then reaches `start` again, as a
    rank, and the faults of that rank count arrivals only from there.
    """
    starts = [index for index, call in enumerate(process.calls) if call.op == "start"]
    return process.calls[starts[-1] :] if len(starts) > 1 else process.calls


@dataclass(eq=False)
class Group:
    """One process group, as seen by all the members that began to create it."""

    name: str  # torch's name for it: "0" for the default group
    store: str  # the store's address
    prefix: str  # of the group's keys in that store
    size: int
    ranks: tuple[int, ...]  # the rank numbers of its members, as the first member gave them
    members: dict[int, Member] = field(default_factory=dict)  # by rank within the group
    imitates: str | None = None  # With simulated GPUs, the backend that this gloo group stands for.

    @property
    def spans_nodes(self) -> bool:
        return len({member.process.node for member in self.members.values()}) > 1

    @property
    def is_queued(self) -> bool:
        """Whether one of its backends is NCCL, real or simulated."""
        names = (self.imitates or member.backend for member in self.members.values())
        return any(backend.is_queued for each in names for backend in backends.listed_in(each))


@dataclass(eq=False)
class Member:
    """One process's view of a group. The views differ only if the program has a bug."""

    process: Process
    t: float
    index: int  # its rank within the group
    size: int
    ranks: tuple[int, ...]
    timeout_s: float
    asked_s: float  # the timeout before `comm_timeout` capped it
    call: Call | None  # the init or new_group that made the group; None if built by hand, as torchft does
    ready: bool = False  # The group's constructor has returned.
    backend: str | None = None  # once ready: "gloo", "gloo,nccl", or the class of a group written in Python
    has_blocking_wait: bool = False  # TORCH_NCCL_BLOCKING_WAIT was set.

    @property
    def has_default_timeout(self) -> bool:
        """Whether the group was made with no timeout. torch's default depends on how its backend is named."""
        return bool(self.call and self.call.detail.get("default_timeout"))


@dataclass(eq=False, slots=True)
class Form:
    """What the calls of a loop have in common. Many calls share it, so replace it rather than change it."""

    site: Site | None
    thread: int
    detail: dict[str, Any]
    group: Group | None = None
    parent: Call | None = None  # the init, new_group or destroy during which the call was made
    callers: tuple[Site, ...] = ()  # the user's lines that led to `site`, innermost first; only in a survey
    library_callers: tuple[Site, ...] = ()  # likewise, the lines of libraries other than torch on the stack
    library: Site | None = None  # the line of a library, such as Trainer, that made the call for `site`


@dataclass(eq=False, slots=True)
class Call:
    """An arrival at a point.

    `op` is the point's most exact name: "all_reduce", "store.get", "init", "step", "start",
    "point:saved", "call:os.replace" or "write:ckpt/state.pt". Calls share `detail`, so do not change it.

    | op | detail |
    |---|---|
    | operations | `variant` (the operator), `dtype`, `shapes` (of inputs), `out_shapes`, `reduce`, \
`root`, `peer` (both as ranks within the group; no `peer` on a recv from any source), `tag`, `splits`, \
`out_splits`, `native` (issued from C++, as by DDP) |
    | store.* | `method`, `keys` (full), `store` (address) |
    | new_group | `ranks`, `local` (only members need to call it), `default_timeout` (none was given) |
    | init | `world_size`, `default_timeout` |
    | reconfigure | `ranks` (the members, by their first numbers) |
    | destroy | `after_error` (the class of an exception that was being handled) |
    | connect | `store` (address), `hosted`. This is a TCPStore's constructor outside an init |
    | write: | `mode` (see `events.WriteMode`); on any file operation, `compiler` if a compiler made it |
    | rename: | `to`; `op` has the old name |
    | any | `by`, the wrapper that issued it, such as DDP; `handler` and `handler_raised`, as \
`rank/recording/handlers.py` describes |
    """

    process: Process
    op: str
    t: float
    nth: int  # counts this process's calls of this `op`, from 1
    form: Form  # A run can hold millions of calls, so put a new field in the form if you can.
    done: float | None = None  # when the call was seen to be over, with or without a wait
    left_out: bool = False  # A fault before it (skip, timeout, kill, hang, raise) kept it from being issued.
    _waits: Wait | tuple[Wait, ...] = ()  # Most calls have one wait, and a tuple for it would cost 48 bytes.

    @property
    def waits(self) -> tuple[Wait, ...]:
        return self._waits if isinstance(self._waits, tuple) else (self._waits,)

    @waits.setter
    def waits(self, waits: tuple[Wait, ...]) -> None:
        self._waits = waits[0] if len(waits) == 1 else waits

    @property
    def site(self) -> Site | None:
        return self.form.site

    @property
    def thread(self) -> int:
        return self.form.thread

    @property
    def detail(self) -> dict[str, Any]:
        return self.form.detail

    @property
    def group(self) -> Group | None:
        return self.form.group

    @property
    def member(self) -> Member | None:
        """The calling process's view of the group."""
        members = self.group.members.values() if self.group else ()
        return next((member for member in members if member.process is self.process), None)

    @property
    def backend(self) -> backends.Backend:
        """The backend that an operation runs on, or that the simulation imitates for it."""
        group = self.form.group
        return backends.named(self.form.detail.get("backend") or (group and group.imitates) or "gloo")

    @property
    def parent(self) -> Call | None:
        return self.form.parent

    @property
    def callers(self) -> tuple[Site, ...]:
        return self.form.callers

    @property
    def library(self) -> Site | None:
        return self.form.library

    @property
    def failure(self) -> str | None:
        """Why this file operation failed, even if only halfway: "ENOENT", or a library's error class."""
        return self.process.file_failures.get(self)

    @property
    def closed(self) -> events.FileClosed | None:
        """When the file of this `write:` was closed, or None if it never was. `done` is when it opened."""
        return self.process.closed_files.get(self)

    def __repr__(self) -> str:
        return f"<{self.process.name}: {self.op} #{self.nth}>"


@dataclass(eq=False, slots=True)
class Pause:
    """A span in which a wait does not block its thread, as while a Python signal handler runs there."""

    start: float
    end: float = inf  # It stays infinite if the handler never returned.


@dataclass(eq=False, slots=True)
class Wait:
    """A thread blocking on a call. If the process died meanwhile, the wait stays `pending`."""

    call: Call = field(repr=False)
    start: float
    thread: int
    timeout_s: float | None  # None if the wait has no timeout, or if that is unknown
    asked_s: float | None  # the timeout before `comm_timeout` capped it
    end: float | None = None
    ended: Ended = "pending"
    error: str | None = None  # the message, if the wait raised
    pauses: tuple[Pause, ...] = ()  # They do not overlap.

    def is_paused(self, t: float) -> bool:
        return any(pause.start <= t < pause.end for pause in self.pauses)

    @property
    def op(self) -> str:
        return self.call.op

    @property
    def process(self) -> Process:
        return self.call.process

    @property
    def rank(self) -> int | None:
        return self.call.process.rank

    @property
    def seconds(self) -> float | None:
        return None if self.end is None else self.end - self.start


@dataclass(eq=False, slots=True)
class Watch:
    """A span in which a thread may have been blocked outside any observed wait."""

    process: Process
    thread: int
    site: Site | None
    how: str  # "poll", "callback" or "then" if there is a call, and otherwise what the thread blocked in
    call: Call | None
    start: float
    end: float | None = None


@dataclass(eq=False)
class Firing:
    """A fault taking effect."""

    index: int  # into the launch's `faults`
    t: float
    process: Process  # where the fault was triggered
    targets: list[Process]  # the processes that it hit
    call: Call | None  # None for a fault that has only `follows`
    until: float | None = None  # when a delay, freeze or network fault was over
    thread: int | None = None  # the thread that a hang or delay holds; None if it holds the whole process
    ended_by: HoldEnd | None = None  # why a hold ended: everything else was blocked, or a limit came first
    killed: tuple[Process, ...] = ()  # the processes that a preempt killed at `until`, when its grace ran out
    damaged: str | None = None  # what a corrupt changed, in words
    why_undamaged: str | None = None  # or else why it found nothing to change

    @property
    def spares_main_thread(self) -> bool:
        return self.thread not in (None, self.process.pid)


@dataclass(frozen=True)
class Abort:
    """A call to an abort API."""

    t: float
    process: Process
    via: str  # "torch" or "faultlab"
    fault: int | None  # the index of the fault that injected it; None if the program made the call
    waits: tuple[Wait, ...]  # the waits that were open on its group or work at that moment
    group: Group | None  # None if a single work was aborted
    site: Site | None


@dataclass(frozen=True)
class Signal:
    """A signal that one recorded process sent to another from Python."""

    t: float
    sender: Process
    target: Process
    signal: str


@dataclass(frozen=True)
class Link:
    """A change in the state of the traffic from `source` to `target`."""

    t: float
    source: Process
    target: Process  # a peer, or the host of a store
    state: str  # "open", "partitioned", "reset" or "slow"
    store: bool  # The link is a connection to a store.
    fault: int


@dataclass(frozen=True)
class Leak:
    """A process that outlived its rank or launcher by more than the grace period."""

    t: float
    pid: int
    command: str
    owner: Process | None
    process: Process | None  # set if the leaked process was itself recorded, as an orphaned worker is


@dataclass(frozen=True)
class Stuck:
    """faultlab gave up on the launch, at the time limit or `early` because nothing could move before it."""

    t: float
    early: bool
    running: tuple[Process, ...]  # the ranks and launchers that had not exited, including stopped ones
    from_outside: bool = False  # faultlab only recorded this launch, and something else ended it.


@dataclass(eq=False)
class Launch:
    """One start of the job within a run."""

    number: int  # from 1
    time_limit_s: float
    records_state: bool = False  # see Process.state
    storage: Storage | None = None  # This is None unless the launch is on simulated nodes.
    requeued: float | None = None  # when the job called `scontrol requeue`
    has_default_checks: bool = True  # If not, the checks on training judge it only if they were asked for.
    processes: list[Process] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # This list and those below are in order of time.
    waits: list[Wait] = field(default_factory=list)
    watches: list[Watch] = field(default_factory=list)
    firings: list[Firing] = field(default_factory=list)
    aborts: list[Abort] = field(default_factory=list)
    signals: list[Signal] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    # The operations that the program waited for. One that was already over by then has no `Wait`.
    awaited: set[Call] = field(default_factory=set)
    # The start and end of each span in which other load kept the launch's processes from running.
    starved: list[tuple[float, float]] = field(default_factory=list)
    # For each FileStore's path, whether the file was left behind. Files older than the launch are not listed.
    store_files: dict[str, bool] = field(default_factory=dict)
    # Files in the working folder that changed with no observed write. Empty unless writes were recorded.
    unobserved_files: tuple[str, ...] = ()
    unobserved_data: tuple[str, ...] = ()  # those of them that are not text, and so may be a checkpoint
    # What faultlab could not do or see. Each entry makes the run invalid.
    blind: list[str] = field(default_factory=list)
    # What a warm launch had to start or import cold, and why.
    cold_starts: list[str] = field(default_factory=list)
    refusals: list[events.Refused] = field(default_factory=list)
    peak_memory: int = 0  # roughly the most bytes that one such run needs; only known in a survey
    out_of_memory: events.OutOfMemory | None = None  # faultlab ended the launch to protect the machine.
    stuck: Stuck | None = None
    stopped: float | None = None  # when faultlab ended the launch because of `stop_after`
    stop_reached: float | None = None  # when the job first came that far, if it then went on after a fault
    clock: events.Clock = field(default_factory=events.Clock)
    end: float = 0.0  # the time of the last event
    finished: bool = False  # False if the launch was interrupted, or if faultlab itself failed

    def seen_until(self, wait: Wait) -> float:
        """Return when a wait ended. One that never did was seen until its process or the launch ended."""
        return wait.end or (wait.process.exit.t if wait.process.exit else self.end)

    @property
    def ranks(self) -> list[Process]:
        """Every attempt of every rank."""
        return [process for process in self.processes if process.role == "rank"]

    @property
    def commands(self) -> list[Process]:
        """The launchers that faultlab itself started."""
        return [
            process for process in self.processes if process.role == "launcher" and process.parent is None
        ]

    def top_of(self, process: Process) -> Process | None:
        """Return the process that a scheduler has started, of which this is a part. Under srun, its task."""
        if process.is_top:
            return process
        parent = next((each for each in self.processes if each.id == process.parent), None)
        return parent and self.top_of(parent)

    @property
    def nodes(self) -> int:
        """How many nodes had a rank."""
        return len({rank.node for rank in self.ranks})

    @property
    def last_attempts(self) -> list[Process]:
        """The last attempt of each rank, sorted by launcher and rank."""
        return sorted(last_attempts(self.ranks), key=lambda last: (last.launcher or 0, last.rank or 0))


@dataclass(eq=False)
class History:
    """A whole run."""

    launches: list[Launch]
    # Fault-free runs of the same scenario, to compare with. Unless they record state, their calls are good
    # only for counting: see `reader.read`.
    baselines: list[History] = field(default_factory=list)
    cut_off: bool = False  # The file ended in mid-line, or had a line that could not be read.
