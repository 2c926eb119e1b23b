"""Every kind of event in a history, with its fields. docs/how-it-works.md says what each one means.

An event is written as `emit(events.Value, name=..., value=...)` and read as the same class, so mypy checks
both ends. Its name in the file is the name of its class in snake case, and fields that are None are left out.

There are two sorts of class. An event that states a whole fact, such as `Exit`, is a dataclass, and the
history's model keeps it as it is. An event that is one step of something longer, such as `Return`, or that
refers to other processes by id, is a TypedDict. The reader applies the parsed JSON to the model and drops it,
which is much faster for the millions of calls and waits that a run can have.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from faultlab.protocol.nodes import Storage
    from faultlab.protocol.options import Option

HISTORY_VERSION = 1
UNREADABLE = "unreadable: "  # The text that replaces a value that cannot be compared begins with this.
DIGEST_LENGTH = 12  # in hexadecimal digits
MOST_ROWS = 128  # A batch lists at most so many of its samples.
UNREADABLE_DIGEST = "?" * DIGEST_LENGTH
UNIFORM = "="  # The digest of a gradient begins with this if all its sampled elements are equal.

Line = tuple[str, int]  # a source file and a line number
Role = Literal["rank", "launcher", "service", "store"]
Ended = Literal["completed", "aborted", "raised", "passed"]
HoldEnd = Literal["blocked", "duration", "timeout"]
HandlerKind = Literal["python", "native", "ignored", "default"]
RefusalKind = Literal["write", "connect", "signal"]
NonFinite = Literal["NaN", "infinity"]

# An "injected" error was raised by a fault. A "communication" error came from a wait, a store or a group.
Origin = Literal["injected", "communication"]

# Why faultlab ended a process: a fault had "stopped" it indefinitely, the launch was "stuck", it had "leaked"
# from its rank, it was "over" (a helper that was no longer needed, or part of an interrupted run), or the job
# had come as far as "stop_after" says.
EndedAs = Literal["stopped", "stuck", "leaked", "over", "stop_after"]
Needed = Literal["teardown", "kill"]

# How a process left:
# - "ordinary": it returned, raised or called sys.exit. This is recorded after its atexit handlers.
# - "forced": the program called os._exit or os.abort, or sent itself a fatal signal.
# - "injected": a `do: exit` fault fired.
# - "teardown": faultlab ended it because the launch was stuck.
How = Literal["ordinary", "forced", "injected", "teardown"]

# With "replace", a library writes a temporary file and renames it. With "update", the old content stays.
WriteMode = Literal["truncate", "append", "create", "update", "replace", "link"]

# A "stale" dump is older than the launch.
DumpState = Literal["whole", "torn", "stale", "missing"]

# What a written file holds:
# - "shard": only the `.metadata` file of its checkpoint can say what is in it.
# - "numbers": JSON, or a single number.
# - "marker": at most one line of text.
# - "binary": data in no known format.
# - "damaged": data in a known format that cannot be parsed.
Format = Literal["tensors", "shard", "numbers", "marker", "binary", "damaged", "other"]


class Site(NamedTuple):
    """The innermost line of the user's own code, or of a library if the stack has no user code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


# Events that the model keeps as they are. Every rank imports this module, and each generated method adds to
# that time, so only the classes that are compared by value are frozen.


@dataclass(eq=False, kw_only=True, slots=True)
class Record:
    """The time and the process of an event. In the model, `t` counts from the start of the launch."""

    t: float = 0.0
    p: int = -1  # the process's id


@dataclass(frozen=True)
class Error:
    """An exception."""

    type: str  # without its module: "RuntimeError"
    message: str
    bases: Sequence[str] = ()  # its class and all base classes, with their modules: "builtins.RuntimeError"
    traceback: str = ""
    site: Site | None = None
    origin: Origin | None = None
    cause: Error | None = None  # only from `raise ... from cause`
    members: Sequence[Error] = ()  # of an exception group or a CheckpointException
    library: Site | None = None  # the line of a library, such as Trainer, that `site` had called
    on_purpose: bool = False  # A `raise` or `assert` statement in the user's own code raised it.
    # The type of a fault's or a peer's error that a handler was dealing with, when it failed with this one.
    hides: str | None = None


class Uncaught(Error):
    """An exception that ended the main thread."""


class ThreadError(Error):
    """An exception that ended another thread, or a task of an executor."""


@dataclass(frozen=True)
class Census:
    """The native parts of torch.distributed that were alive in a process at one moment."""

    threads: Sequence[str] = ()
    sockets: int = 0
    stores: Sequence[str] = ()  # in words: "FileStore /tmp/x"
    holders: Sequence[str] = ()  # in words: whatever still refers to a group

    def __bool__(self) -> bool:
        return bool(self.threads or self.sockets or self.stores)


@dataclass(eq=False, kw_only=True)
class Exiting(Record):
    """A SystemExit has ended the program with a status other than 0. The shutdown is still to come."""

    code: int


@dataclass(eq=False, kw_only=True)
class Leaving(Record):
    """How a process began to exit, and what was still alive in it. A signal from outside leaves none."""

    how: How
    alive: Census  # In the file, its fields lie directly in the event.
    via: str | None = None  # "os._exit(3)"
    site: Site | None = None
    remained: Sequence[str] = ()  # what an "injected" or "teardown" clean-up failed to delete


@dataclass(eq=False, kw_only=True)
class Exit(Record):
    """How a process ended. If that could not be observed, neither `code` nor `signal` is set."""

    code: int | None = None
    signal: str | None = None
    ended_as: EndedAs | None = None  # set if faultlab ended the process
    needed: Needed | None = None  # what faultlab had to do to end it


@dataclass(eq=False, kw_only=True)
class Store(Record):
    """A store that a process opened."""

    kind: str  # "TCPStore" or "FileStore"
    address: str  # the port, or the file's absolute path
    hosted: bool  # This process runs the server.
    world_size: int | None = None


@dataclass(eq=False, kw_only=True)
class HandlerSet(Record):
    """How a process handles a signal from `t` on. Native handlers are seen only at signal faults and exit."""

    signal: str
    kind: HandlerKind
    site: Site | None = None

    @property
    def runs_code(self) -> bool:
        return self.kind in ("python", "native")


@dataclass(eq=False, kw_only=True, slots=True)
class FileClosed(Record):
    """A file that was open for writing has been closed."""

    call: int
    size: int | None = None  # None if the file was gone by then


@dataclass(eq=False, kw_only=True)
class FileContent(Record):
    """What a written file held when it was closed."""

    call: int
    format: Format
    tensors: dict[str, str]  # name -> "float32[4, 2] DIGEST"
    numbers: dict[str, str]
    non_finite: dict[str, NonFinite]
    sketches: dict[str, Sequence[float]] = field(default_factory=dict)  # see training/sizes.py
    unreadable: Sequence[str] = ()  # the entries that faultlab cannot interpret, and so cannot compare
    cast: Site | None = None  # the line that cast tensors of this file to fewer bits

    def shape_of(self, name: str) -> str:
        """Return a tensor's dtype and shape, or an empty string if the file has no such tensor."""
        return self.tensors.get(name, "").rpartition(" ")[0]

    @property
    def digests(self) -> dict[str, str]:
        """Return the digest of each tensor, by its name."""
        return {name: text[-DIGEST_LENGTH:] for name, text in self.tensors.items()}


@dataclass(eq=False, kw_only=True, slots=True)
class Snapshot(Record):
    """The variables of a rank as it enters an optimizer step. See `protocol/variables.py`."""

    changed: dict[str, Any]  # by name: those that are new since the rank's previous snapshot, or differ
    gone: Sequence[str] = ()
    age: float = 0.0  # as in `Weights`


@dataclass(eq=False, kw_only=True, slots=True)
class Restore(Record):
    """A call that puts state back, such as `load_state_dict` or `torch.set_rng_state`."""

    what: str  # see `Restored` in protocol/variables.py
    site: Site | None = None
    library: Site | None = None


@dataclass(eq=False, kw_only=True, slots=True)
class Missed(Record):
    """A path that a process on a simulated node has looked for, and has not found."""

    path: str  # its first part that is missing
    site: Site | None = None
    library: Site | None = None
    stale_s: float | None = None  # If it does exist: how long ago the node's NFS client saw that it did not.
    is_listing: bool = False  # The path is a folder that it has listed, which may lack what other nodes have.


class Piece(NamedTuple):
    """Sums over one rank's part of a tensor."""

    size: int
    total: float
    squares: float
    by_place: float  # Each element has a factor that depends on its place in the whole tensor.
    offsets: Sequence[int] | None  # where the part begins in each dimension, if that is known


@dataclass(eq=False, kw_only=True, slots=True)
class Wholes(Record):
    """Sums over a rank's part of one optimizer's tensors. See `training/recording/wholes.py`."""

    parameters: int  # the number of the event that names the optimizer's parameters
    is_after_step: bool  # Otherwise the rank enters a step, of this optimizer or of another.
    pieces: dict[str, Piece | None]


@dataclass(eq=False, kw_only=True)
class Dump(Record):
    """What was at a rank's `dump` path when the launch was over."""

    path: str
    state: DumpState


@dataclass(frozen=True)
class Refused:
    """Something that the sandbox kept a process from doing."""

    kind: RefusalKind
    target: str  # a path, HOST:PORT, a host name, or a process
    program: str  # the name of the process that tried it


@dataclass(eq=False)
class Clock:
    """What the virtual clock did during a launch."""

    skipped: float = 0.0  # in seconds
    reasons: Sequence[str] = ()  # why some or all of the waiting took real time
    cut_short: bool = False  # The launch was ended because it took too much real time.


@dataclass(eq=False, kw_only=True)
class Identity:
    """Who a process is. The `process` event, the model's `Process` and the harness's `Child` share this."""

    role: Role
    name: str  # unique in the launch: "rank 1", "rank 1 (launcher 1, attempt 2)", "launcher 0"
    pid: int
    rank: int | None = None
    world_size: int | None = None
    launcher: int | None = None  # the index of its `command`; None under `run`
    attempt: int = 1
    slot: int | None = None  # its LOCAL_RANK, below a command
    argv: Sequence[str] = ()
    node: int | None = None  # These two are set on simulated nodes. See `protocol/nodes.py`.
    host: int | None = None
    is_top: bool | None = None  # A scheduler has started it, or would have.
    is_elastic: bool | None = None  # It is a worker of torch's elastic agent, as under torchrun.


@dataclass(eq=False, kw_only=True)
class Process(Identity):
    """A process has started. A later event with the same `p` says what it turned out to be."""

    p: int
    parent: int | None = None  # the id of its nearest recorded ancestor
    rank_identity: int | None = None  # see history/rank_identity.py
    files: str | None = None  # the name of its output files, without a suffix


# Events that an observed process writes, and that the reader applies to the model.


class Event(TypedDict, total=False):
    e: str  # the kind
    t: float
    p: int  # the process's id
    n: int  # the event's number within that process, by which other events refer to it


class Form(Event):
    op: str
    thread: int
    detail: dict[str, Any]
    site: NotRequired[Line | None]
    library: NotRequired[Line | None]
    callers: NotRequired[Sequence[Line] | None]
    library_callers: NotRequired[Sequence[Line] | None]
    group: NotRequired[int | None]
    parent: NotRequired[int | None]


class Call(Event):
    form: int


class LeftOut(Event):
    call: int


class Issued(Event):
    call: int


class Done(Event):
    call: int


class FileFailed(Event):
    call: int
    error: str


class Parameters(Event):
    names: Sequence[str]
    groups: Sequence[int | None]
    shapes: NotRequired[Sequence[Sequence[int]]]
    sites: NotRequired[Sequence[Line | None]]
    buffers: NotRequired[Sequence[str]]


class Samples(TypedDict):
    """Digests of a few elements of everything that decides an optimizer step."""

    weights: tuple[str, str]  # before the step, and after it
    optimizer: tuple[str, str]
    rates: str
    gradients: Sequence[float]  # a sketch (see training/sizes.py); empty if they are not finite
    # These are sketches of the same elements, before the step and after it. Earlier releases have none.
    weight_sketches: NotRequired[tuple[Sequence[float], Sequence[float]]]
    optimizer_sketches: NotRequired[tuple[Sequence[float], Sequence[float]]]
    began_with: NotRequired[str]  # the `digests` before an optimizer's first step
    epsilon: float  # the relative rounding error of the gradients' dtype
    generators: dict[str, str]


class Weights(Event):
    parameters: int
    digests: str
    non_finite: Sequence[tuple[int, NonFinite]]
    step: NotRequired[Samples | None]
    gradients: NotRequired[str | None]
    age: NotRequired[float]  # seconds since the step, because weights on a GPU are read without waiting


class LoaderPass(TypedDict):
    """One iteration over a DataLoader."""

    number: int  # unique in the process
    dataset: str  # the class and size of the data set, below any `Subset`
    epoch: NotRequired[int]  # the sampler's, if it has one
    set_epoch: NotRequired[Line | None]  # the user's line that set it
    is_epoch_unset: NotRequired[bool]  # whether `set_epoch` was never called; absent if that is unknown
    with_replacement: NotRequired[bool]
    split: NotRequired[tuple[int, int]]  # the size of a `Subset`, and a hash of which samples it has


class Batch(TypedDict):
    """A batch that was trained on. Only the first samples of a large batch are listed."""

    rows: Sequence[int]  # a hash of each sample's content
    is_fed: bool  # The rows are those that a module was called with, and not those that a loader returned.
    is_drawn: bool  # The program drew random numbers just before, outside of any module.
    indices: NotRequired[Sequence[int]]
    loader_pass: NotRequired[LoaderPass]
    position: NotRequired[int]  # how many batches the pass had returned before
    # The module's input matched no fetched batch, so this is the newest one, and older ones went unused.
    is_ambiguous: NotRequired[bool]
    bypass: NotRequired[
        Line
    ]  # the user's line that called the module inside a DDP wrapper, and not the wrapper


class Trained(Event):
    """The batches of the optimizer step whose `weights` event came last."""

    batches: Sequence[Batch]


class Generators(Event):
    states: dict[str, str]


class Wait(Event):
    call: int
    thread: NotRequired[int]
    timeout: NotRequired[float]
    asked: NotRequired[float]


class Return(Event):
    wait: int
    ended: Ended
    error: NotRequired[str]


class Queued(Event):
    wait: int
    seconds: float


class Unseen(Event):
    wait: int
    seconds: NotRequired[float]


class Handler(Event):
    signal: str
    thread: int


class Handled(Event):
    handler: int
    error: NotRequired[str | None]


class Caught(Event):
    """The signals that the kernel lists as caught. The harness writes this event too."""

    signals: Sequence[str]


class Corrupted(Event):
    index: int
    what: str


class NothingToCorrupt(Event):
    """No tensor at the point of a `corrupt` can hold its value."""

    index: int
    reason: str


class Group(Event):
    name: str
    store: str
    prefix: str
    index: int
    size: int
    ranks: Sequence[int]
    timeout: float
    asked: float
    call: NotRequired[int | None]
    torch: NotRequired[str]  # its version


class GroupReady(Event):
    group: int
    backend: NotRequired[str | None]
    blocking_wait: NotRequired[bool | None]  # TORCH_NCCL_BLOCKING_WAIT was set.


class Transport(Event):
    name: str


class SimulatedNccl(Event):
    group: NotRequired[int]
    backend: NotRequired[str]  # the one that this group imitates


class Unsimulated(Event):
    call: str
    site: NotRequired[Line | None]


class Watch(Event):
    how: str
    thread: int
    call: NotRequired[int | None]
    site: NotRequired[Line | None]


class WatchOver(Event):
    watch: int


class Awaited(Event):
    call: int


class UnseenRendezvous(Event):
    pass


class Abort(Event):
    via: str
    waits: Sequence[int]
    group: NotRequired[int | None]
    fault: NotRequired[int | None]
    site: NotRequired[Line | None]


class Value(Event):
    name: str
    value: NotRequired[Any]


class ThreadErrorRead(Event):
    error: int


class Unresolved(Event):
    point: str
    near: Sequence[str]


class Resolved(Event):
    point: str


class Options(Event):
    options: list[Option]


class SlowImport(Event):
    module: str
    seconds: float


# Events that the harness writes. A process can write `fault_over` and `blind` too.


class Launch(Event):
    launch: int
    time_limit: float
    state: NotRequired[bool | None]
    storage: NotRequired[Storage | None]  # only on simulated nodes
    defaults: NotRequired[bool]  # Releases in which the checks on training were off by default left this out.


class End(Event):
    pass


class Child(Event):
    pid: int


class Fault(Event):
    index: int
    targets: Sequence[int]
    call: NotRequired[int | None]
    thread: NotRequired[int | None]


class FaultOver(Event):
    index: int
    ended_by: NotRequired[HoldEnd | None]


class GraceOver(Event):
    index: int
    killed: Sequence[int]


class Signal(Event):
    target: int
    signal: str


class Sent(Event):
    """The simulated scheduler has sent a signal to the process `p`."""

    signal: str


class Requeued(Event):
    """The job has called `scontrol requeue`."""


class Link(Event):
    target: int
    state: str
    store: bool
    fault: int


class File(Event):
    glob: str
    found: bool


class StoreFile(Event):
    path: str
    left: bool


class ChangedFiles(Event):
    paths: Sequence[str]
    text: NotRequired[Sequence[str]]  # those of the paths that hold lines of text


class Leak(Event):
    pid: int
    command: str
    owner: NotRequired[int | None]
    process: NotRequired[int | None]


class Starved(Event):
    seconds: float


class Stuck(Event):
    early: bool
    running: Sequence[int]
    from_outside: NotRequired[bool]


class StopReached(Event):
    """The job has come as far as `stop_after` says, but goes on so that it can react to a fault."""


class Stopped(Event):
    """faultlab ends the launch because of `stop_after`."""


class OutOfMemory(Event):
    used: int  # in bytes, by all processes of the launch
    available: int  # what the machine or the container had left


class PeakMemory(Event):
    used: int  # in bytes, by the processes of the launch and their warm parents; only in a survey


class ColdStart(Event):
    reason: str


class Blind(Event):
    reason: str


def _is_kind(value: object) -> bool:
    if not isinstance(value, type) or value in (Event, Record, Error, Census, Identity):
        return False
    return is_dataclass(value) or "e" in getattr(value, "__optional_keys__", ())


# The name of each kind in the file, by its class.
KINDS: dict[object, str] = {
    kind: re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
    for name, kind in list(globals().items())
    if _is_kind(kind)
}


def _without_none(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _nested_error(value: object) -> dict[str, object]:
    if not isinstance(value, Error):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return _without_none(vars(value))


_encode = json.JSONEncoder(separators=(",", ":"), default=_nested_error).encode


def line(kind: object, t_s: float, fields: Mapping[str, object]) -> bytes:
    """Return an event as a line of JSON. It is ASCII, so that no name or message can break the line."""
    given = _without_none(fields)
    if kind is Leaving:
        given |= vars(given.pop("alive"))
    members = _encode(given)[1:-1]
    return f'{{"e":"{KINDS[kind]}","t":{t_s:.6f}{"," if members else ""}{members}}}\n'.encode()
