"""What a run recorded. Times are seconds since the start of the launch.

What a run recorded of a job's training state: digests of its weights, and of the files that it wrote.

Which of a process's calls a fault can strike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple

from faultlab.history.output import Output
from faultlab.history.rank_identity import last_attempts
from faultlab.protocol import events
from faultlab.protocol.events import (
    DIGEST_LENGTH,
    DumpState,
    EndedAs,
    Format,
    HandlerKind,
    HoldEnd,
    How,
    Needed,
    NonFinite,
    Origin,
    RefusalKind,
    Role,
    Samples,
)

Ended = Literal["completed", "aborted", "raised", "pending"]


class Site(NamedTuple):
    """The innermost line of the user's own code, or of a library if the stack holds no other."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Error:
    """An exception."""

    type: str  # without its module: "RuntimeError"
    message: str
    bases: tuple[str, ...] = ()  # its class and all base classes, dotted: "builtins.RuntimeError"
    traceback: str = ""
    site: Site | None = None
    # "injected": raised by a fault. "communication": came out of a wait, a store or a group.
    origin: Origin | None = None
    cause: Error | None = None  # `raise ... from cause` only
    members: tuple[Error, ...] = ()  # of an exception group or a CheckpointException
    library: Site | None = None  # as in a Form
    on_purpose: bool = False  # a `raise` or `assert` statement of the user's own code made it


@dataclass(frozen=True)
class Refusal:
    """Something that the sandbox kept a process from doing."""

    kind: RefusalKind
    target: str  # a path, HOST:PORT, a host's name, or a process
    program: str  # the name of the process that tried it


@dataclass(frozen=True)
class Exit:
    """How a process ended. Neither code nor signal is set if that could not be observed."""

    t: float
    code: int | None
    signal: str | None
    # Set if faultlab ended it: "stopped" indefinitely by a fault, "stuck" (see Launch.stuck),
    # "leaked" (see Launch.leaks), or "over" (a helper no longer needed; an interrupted run).
    ended_as: EndedAs | None = None
    needed: Needed | None = None  # what it took faultlab to end it


@dataclass(frozen=True)
class Census:
    """What of torch.distributed was natively alive in a process at one moment."""

    threads: tuple[str, ...] = ()
    sockets: int = 0
    stores: tuple[str, ...] = ()  # in words: "FileStore /tmp/x"
    holders: tuple[str, ...] = ()  # in words: what still refers to a group

    def __bool__(self) -> bool:
        return bool(self.threads or self.sockets or self.stores)


@dataclass(frozen=True)
class Leaving:
    """The last look inside a process. One that a signal from outside ended has none."""

    t: float
    # "ordinary": returned, raised or sys.exit, seen after its atexit handlers.
    # "forced": the program's own os._exit, os.abort or fatal signal to itself.
    # "injected": a `do: exit` fault. "teardown": faultlab ended it when the launch was stuck.
    how: How
    alive: Census
    via: str | None = None  # "os._exit(3)"
    site: Site | None = None
    remained: tuple[str, ...] = ()  # what an "injected" or "teardown" clean-up failed to delete


@dataclass(frozen=True)
class Store:
    """A store that a process opened."""

    t: float
    kind: str  # "TCPStore" or "FileStore"
    address: str  # the port, or the file's absolute path
    hosted: bool  # this process runs the server
    world_size: int | None


@dataclass(frozen=True)
class SignalHandler:
    """What a process does on a signal from `t` on. A native one is seen only at a signal fault or at exit."""

    t: float
    signal: str
    kind: HandlerKind
    site: Site | None = None

    @property
    def runs_code(self) -> bool:
        return self.kind in ("python", "native")


@dataclass(eq=False)
class Process:
    """One process. A rank number is not an identity: restarts and replica groups reuse it."""

    id: int
    role: Role
    name: str  # unique in the launch: "rank 1", "rank 1 (launcher 1, attempt 2)", "launcher 0"
    pid: int
    started: float
    rank: int | None = None
    world_size: int | None = None
    launcher: int | None = None  # which `command`; None under `run`
    attempt: int = 1
    slot: int | None = None  # its LOCAL_RANK below a command
    rank_identity: int = -1  # of a rank: what all its attempts have in common
    parent: int | None = None  # id of the nearest recorded ancestor
    argv: tuple[str, ...] = ()
    output: Output = field(default_factory=Output)
    stacks: str = ""  # faulthandler's or py-spy's text, taken when the launch was stuck
    calls: list[Call] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # record(), `result`, `weights`
    children: list[int] = field(default_factory=list)  # pids that it forked from Python
    unresolved: dict[str, tuple[str, ...]] = field(default_factory=dict)  # `call:` point -> near names
    files: dict[str, bool] = field(default_factory=dict)  # glob of expect.ranks, as written -> matched
    slow_imports: dict[str, float] = field(default_factory=dict)  # module -> seconds
    unseen_rendezvous: bool = False  # gloo's own store calls are missing from `calls`
    transports: set[str] = field(default_factory=set)  # that it used outside any recorded group: "RPC"
    simulates_nccl: bool = False  # a group that is recorded as gloo's stands for NCCL's
    unsimulated: list[tuple[str, Site | None]] = field(default_factory=list)  # calls that need a real GPU
    file_failures: dict[Call, str] = field(default_factory=dict)  # see Call.failure
    closed_files: dict[Call, Closed] = field(default_factory=dict)  # see Call.closed
    state: State = field(default_factory=lambda: State())
    signal_handlers: list[SignalHandler] = field(default_factory=list)
    dump: Dump | None = None
    error: Error | None = None  # uncaught
    # What ended other threads, or tasks whose result nobody read, and when. By the event's number.
    thread_errors: dict[int, tuple[float, Error]] = field(default_factory=dict)
    leaving: Leaving | None = None
    exit: Exit | None = None  # None only if the history was cut off

    def handler_of(self, signal: str, t: float = inf) -> SignalHandler | None:
        """The Python or native handler that was installed at `t`."""
        earlier = (one for one in reversed(self.signal_handlers) if one.signal == signal and one.t <= t)
        latest = next(earlier, None)
        return latest if latest and latest.runs_code else None

    def ever_handles(self, signal: str) -> bool:
        return any(one.signal == signal and one.runs_code for one in self.signal_handlers)

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Closed(NamedTuple):
    """A written file when it was closed."""

    t: float
    size: int | None  # None if it was gone by then


@dataclass(frozen=True)
class Dump:
    """What lay at a rank's `dump` path when the launch was over."""

    path: str
    state: DumpState  # a stale one is older than the launch


@dataclass(eq=False)
class Group:
    """One process group, seen from all its members that began to create it."""

    name: str  # torch's own: "0" for the default group
    store: str  # the store's address
    prefix: str  # of its keys there
    size: int
    ranks: tuple[int, ...]  # its members' rank numbers, as its first member gave them
    members: dict[int, Member] = field(default_factory=dict)  # by rank within the group


@dataclass(eq=False)
class Member:
    """One process's view of a group. Views differ where a program is wrong."""

    process: Process
    t: float
    index: int  # its rank within the group
    size: int
    ranks: tuple[int, ...]
    timeout_s: float
    asked_s: float  # the timeout before `comm_timeout` capped it
    call: Call | None  # the init or new_group that made it; None if built by hand, as torchft does
    ready: bool = False  # its constructor returned
    backend: str | None = None  # once ready: "gloo", "gloo,nccl", or the class of a group written in Python


@dataclass(eq=False, slots=True)
class Form:
    """What the calls of a loop have in common. It is shared: replace it rather than change it."""

    site: Site | None
    thread: int
    detail: dict[str, Any]
    group: Group | None = None
    parent: Call | None = None  # the init, new_group or destroy that it happened in
    callers: tuple[Site, ...] = ()  # the user's lines that led to `site`, innermost first; only in a survey
    library: Site | None = None  # the line of a library such as Trainer that made the call for `site`


@dataclass(eq=False, slots=True)
class Call:
    """An arrival at a point.

    `op` is the point's most exact name: "all_reduce", "store.get", "init", "step", "start",
    "point:saved", "call:os.replace", "write:ckpt/state.pt". `detail` is shared: do not change it.

    | op | detail |
    |---|---|
    | operations | `variant` (the operator), `dtype`, `shapes` (of inputs), `out_shapes`, `reduce`, \
`root`, `peer` (both as ranks within the group; no `peer` on a recv from any source), `tag`, `splits`, \
`out_splits`, `native` (issued from C++, as by DDP) |
    | store.* | `method`, `keys` (full), `store` (address) |
    | new_group | `ranks`, `local` (only members need call), `default_timeout` (none was given) |
    | init | `world_size` |
    | connect | `store` (address), `hosted`: a TCPStore's constructor outside an init |
    | write: | `mode` (see `events.WriteMode`); on any file operation, `compiler` if one made it |
    | rename: | `to`; `op` has the old name |
    """

    process: Process
    op: str
    t: float
    nth: int  # among this process's calls of this `op`, from 1
    form: Form  # a run can hold millions of calls, so a field belongs there if it can
    done: float | None = None  # when it was seen to be over, with a wait or without
    left_out: bool = False  # never issued: a fault before it (skip, timeout, kill, hang, raise) kept it back
    _waits: Wait | tuple[Wait, ...] = ()  # most have one wait, and a tuple for it would cost 48 bytes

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
        """Of a file operation that failed, even halfway: "ENOENT", or the class of a library's error."""
        return self.process.file_failures.get(self)

    @property
    def closed(self) -> Closed | None:
        """Of a `write:`, whose `done` is only the opening. None if the process ended with the file open."""
        return self.process.closed_files.get(self)

    def __repr__(self) -> str:
        return f"<{self.process.name}: {self.op} #{self.nth}>"


@dataclass(eq=False, slots=True)
class Pause:
    """A Python signal handler running in a thread, whose waits do not block it meanwhile."""

    start: float
    end: float = inf  # if it never returned


@dataclass(eq=False, slots=True)
class Wait:
    """A thread blocking on a call. One that its process died in stays `pending`."""

    call: Call = field(repr=False)
    start: float
    thread: int
    timeout_s: float | None  # None: it has none, or that is unknown
    asked_s: float | None  # the timeout before `comm_timeout` capped it
    end: float | None = None
    ended: Ended = "pending"
    error: str | None = None  # the message, if it raised
    pauses: tuple[Pause, ...] = ()  # none overlaps another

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
    how: str  # with a call: "poll", "callback" or "then". Without: what the thread blocked in
    call: Call | None
    start: float
    end: float | None = None


@dataclass(eq=False)
class Firing:
    """A fault taking effect."""

    index: int  # into the launch's `faults`
    t: float
    process: Process  # where it was triggered
    targets: list[Process]  # who was hit
    call: Call | None  # None for one that only `follows`
    until: float | None = None  # when a delay, freeze or network fault was over
    thread: int | None = None  # the one that a hang or delay holds; None if it holds the whole process
    ended_by: HoldEnd | None = None  # of a hold: all else was blocked, or a limit came first
    killed: tuple[Process, ...] = ()  # by a preempt at `until`, as its grace ran out
    damaged: str | None = None  # what a corrupt changed, in words

    @property
    def spares_main_thread(self) -> bool:
        """Whether the main thread goes on."""
        return self.thread not in (None, self.process.pid)


@dataclass(frozen=True)
class Abort:
    """A call to an abort API, with the waits that it met."""

    t: float
    process: Process
    via: str  # "torch" or "faultlab"
    fault: int | None  # its index if injected; None for the program's own
    waits: tuple[Wait, ...]  # open on its group or work at that moment
    group: Group | None  # None for the abort of a work
    site: Site | None


@dataclass(frozen=True)
class Signal:
    """A signal that one recorded process sent to another, from Python."""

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
    state: str  # "open", "partitioned", "reset", "slow"
    store: bool  # the link is a store connection
    fault: int


@dataclass(frozen=True)
class Leak:
    """A process that outlived its rank or launcher by the grace."""

    t: float
    pid: int
    command: str
    owner: Process | None
    process: Process | None  # set if it is itself recorded, as an orphaned worker is


@dataclass(frozen=True)
class Stuck:
    """faultlab gave up on the launch: at the time limit, or early as nothing could move before it."""

    t: float
    early: bool
    running: tuple[Process, ...]  # ranks and launchers still there, stopped ones included


@dataclass(frozen=True)
class ClockUse:
    """What the virtual clock did in a launch."""

    skipped_s: float = 0.0
    reasons: tuple[str, ...] = ()  # why some or all waiting took real time
    cut_short: bool = False  # the launch was ended for taking too much real time


@dataclass(eq=False)
class Launch:
    """One launch of a run."""

    number: int  # from 1
    time_limit_s: float
    records_state: bool = False  # see Process.state
    processes: list[Process] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # in order of time, as are the lists below
    waits: list[Wait] = field(default_factory=list)
    watches: list[Watch] = field(default_factory=list)
    firings: list[Firing] = field(default_factory=list)
    aborts: list[Abort] = field(default_factory=list)
    signals: list[Signal] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    # Operations that the program did wait for, though they may have no wait as they were over by then.
    awaited: set[Call] = field(default_factory=set)
    # (start, end) of spans in which the machine kept the launch's processes from running.
    starved: list[tuple[float, float]] = field(default_factory=list)
    # A FileStore's path -> whether the file is left. Files from before the launch are not listed.
    store_files: dict[str, bool] = field(default_factory=dict)
    # Files of the working folder that changed with no observed write. Empty unless those are recorded.
    unobserved_files: tuple[str, ...] = ()
    blind: list[str] = field(default_factory=list)  # what could not be done or seen; each makes it invalid
    cold_starts: list[str] = field(
        default_factory=list
    )  # what a warm launch had to start or import cold, and why
    refusals: list[Refusal] = field(default_factory=list)
    stuck: Stuck | None = None
    clock: ClockUse = ClockUse()
    end: float = 0.0  # the last event's time
    finished: bool = False  # False if it was interrupted, or faultlab broke

    @property
    def ranks(self) -> list[Process]:
        """Every attempt of every rank."""
        return [process for process in self.processes if process.role == "rank"]

    @property
    def commands(self) -> list[Process]:
        """The launchers that faultlab itself started."""
        return [p for p in self.processes if p.role == "launcher" and p.parent is None]

    @property
    def last_attempts(self) -> list[Process]:
        """The last attempt of each rank, by launcher and rank."""
        return sorted(last_attempts(self.ranks), key=lambda p: (p.launcher or 0, p.rank or 0))


@dataclass(eq=False)
class History:
    """A whole run."""

    launches: list[Launch]
    # Fault-free runs of the same scenario, to compare with.
    # Unless they record state, their calls can only be counted: see `reader.read`.
    baselines: list[History] = field(default_factory=list)
    cut_off: bool = False  # the file ended in mid-line, or held a line that could not be read


@dataclass(frozen=True, eq=False)
class Parameters:
    """Those of one optimizer, or those of a DDP wrapper that no optimizer has."""

    names: tuple[str, ...]
    groups: tuple[Group | None, ...]  # for each, the group over which DDP replicates it


@dataclass(frozen=True, eq=False, slots=True)
class Weights:
    t: float
    parameters: Parameters
    digests: str  # one after the other, as there is a record for every step
    non_finite: dict[str, NonFinite]  # by name
    step: Samples | None  # None if no optimizer step led to it

    @property
    def by_name(self) -> dict[str, str]:
        starts = range(0, len(self.digests), DIGEST_LENGTH)
        digests = (self.digests[start : start + DIGEST_LENGTH] for start in starts)
        return dict(zip(self.parameters.names, digests, strict=True))


@dataclass(frozen=True, eq=False)
class Content:
    """A written file when it was closed."""

    t: float
    format: Format
    tensors: dict[str, str]  # name -> "float32[4, 2] DIGEST"
    numbers: dict[str, str]
    non_finite: dict[str, NonFinite]

    def shape_of(self, name: str) -> str:
        """With the dtype. Empty if there is no such tensor."""
        return self.tensors.get(name, "").rpartition(" ")[0]

    def holds(self, weights: Weights) -> bool:
        """Whether it has one of these parameters, by its value or by its name in a state_dict."""
        if not {text[-DIGEST_LENGTH:] for text in self.tensors.values()}.isdisjoint(weights.by_name.values()):
            return True
        splits = [name.split(".") for name in self.tensors]
        ends = {".".join(parts[start:]) for parts in splits for start in range(len(parts))}
        return any(name.partition(".")[2] in ends for name in weights.parameters.names if "." in name)


@dataclass(eq=False)
class State:
    """One process's records. They are empty unless `Launch.records_state`."""

    weights: list[Weights] = field(default_factory=list)
    contents: dict[Call, Content] = field(default_factory=dict)  # by the `write:`
    generators: dict[str, str] = field(default_factory=dict)  # digests of the random generators at its exit
    _parameters: dict[int, Parameters] = field(default_factory=dict)  # by the event's number

    def add_parameters(self, event: events.Parameters, group_of: Callable[[int], Group]) -> None:
        groups = tuple(None if n is None else group_of(n) for n in event["groups"])
        self._parameters[event["n"]] = Parameters(tuple(event["names"]), groups)

    def add_weights(self, event: events.Weights, t: float) -> None:
        parameters = self._parameters[event["parameters"]]
        non_finite = {parameters.names[index]: value for index, value in event["non_finite"]}
        self.weights.append(Weights(t, parameters, event["digests"], non_finite, event.get("step")))

    def add_content(self, event: events.FileContent, write: Call, t: float) -> None:
        parts = event["tensors"], event["numbers"], event["non_finite"]
        self.contents[write] = Content(t, event["format"], *parts)


def calls_as_rank(process: Process) -> list[Call]:
    """From its last `start` on.

    A spawned process is a part of the launcher until it joins a group. It then reaches `start` again, as a
    rank, and only from there do that rank's faults count arrivals.
    """
    starts = [index for index, call in enumerate(process.calls) if call.op == "start"]
    return process.calls[starts[-1] :] if len(starts) > 1 else process.calls
