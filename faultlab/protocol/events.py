"""Every kind of event in a history, with its fields. docs/command-line.md says what each means.

An event is written as `emit(events.Value, name=..., value=...)`, and read as the same class, so mypy checks
both ends. A kind's name in the file is its class's, in snake case. A field that is None is left out.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

HISTORY_VERSION = 1
UNREADABLE = "unreadable: "  # begins the text that stands for a value, or a part, that cannot be compared
DIGEST_LENGTH = 12  # in hexadecimal digits
UNREADABLE_DIGEST = "?" * DIGEST_LENGTH

Line = tuple[str, int]  # of source
Origin = Literal["injected", "communication"]
Role = Literal["rank", "launcher", "service", "store"]
Ended = Literal["completed", "aborted", "raised", "passed"]
EndedAs = Literal["stopped", "stuck", "leaked", "over"]
Needed = Literal["teardown", "kill"]
How = Literal["ordinary", "forced", "injected", "teardown"]
# "replace": the library writes a temporary file and renames it. "update": what is there stays.
WriteMode = Literal["truncate", "append", "create", "update", "replace", "link"]
HoldEnd = Literal["blocked", "duration", "timeout"]
HandlerKind = Literal["python", "native", "ignored", "default"]
DumpState = Literal["whole", "torn", "stale", "missing"]
RefusalKind = Literal["write", "connect", "signal"]
NonFinite = Literal["NaN", "infinity"]
# Of a file. "shard": only its checkpoint's `.metadata` can say what it holds. "numbers": JSON, or one number.
# "marker": at most one line of text. "binary": in no known format. "damaged": in one, but cannot be parsed.
Format = Literal["tensors", "shard", "numbers", "marker", "binary", "damaged", "other"]


class Event(TypedDict, total=False):
    e: str  # its kind
    t: float
    p: int  # the process's id
    n: int  # its number within that process; other events refer to it by that


class Error(TypedDict):
    type: str
    message: str
    bases: NotRequired[Sequence[str]]
    traceback: NotRequired[str]
    site: NotRequired[Line | None]
    library: NotRequired[Line | None]
    origin: NotRequired[Origin | None]
    on_purpose: NotRequired[bool]
    cause: NotRequired[Error]
    members: NotRequired[Sequence[Error]]


class Census(TypedDict, total=False):
    threads: Sequence[str]
    sockets: int
    stores: Sequence[str]
    holders: Sequence[str]


class Samples(TypedDict):
    """Digests of a few elements of all that decides an optimizer step."""

    weights: tuple[str, str]  # before the step, and after
    optimizer: tuple[str, str]
    rates: str
    gradient: Sequence[float]  # a sum with mixed signs, and the sum of the sizes; empty if not finite
    batch: str
    generators: dict[str, str]


# Written by an observed process.


class Form(Event):
    op: str
    thread: int
    detail: dict[str, Any]
    site: NotRequired[Line | None]
    library: NotRequired[Line | None]
    callers: NotRequired[Sequence[Line] | None]
    group: NotRequired[int | None]
    parent: NotRequired[int | None]
    timeout: NotRequired[float]  # of a `block`
    asked: NotRequired[float]


class Call(Event):
    form: int


class Block(Call):
    """Only read: stored histories have it."""

    key: NotRequired[str]


class LeftOut(Event):
    call: int


class Issued(Event):
    call: int


class Done(Event):
    call: int


class FileFailed(Event):
    call: int
    error: str


class FileClosed(Event):
    call: int
    size: NotRequired[int | None]


class FileContent(Event):
    call: int
    format: Format
    tensors: dict[str, str]
    numbers: dict[str, str]
    non_finite: dict[str, NonFinite]


class Parameters(Event):
    names: Sequence[str]
    groups: Sequence[int | None]


class Weights(Event):
    parameters: int
    digests: str
    non_finite: Sequence[tuple[int, NonFinite]]
    step: NotRequired[Samples | None]
    age: NotRequired[float]  # since the step: a GPU's weights are read without waiting for it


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


class HandlerSet(Event):
    signal: str
    kind: HandlerKind
    site: NotRequired[Line | None]


class Caught(Event):
    """The harness writes it too."""

    signals: Sequence[str]


class Corrupted(Event):
    index: int
    what: str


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


class GroupReady(Event):
    group: int
    backend: NotRequired[str | None]


class Transport(Event):
    name: str


class SimulatedNccl(Event):
    pass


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


class Store(Event):
    kind: str
    address: str
    hosted: bool
    world_size: NotRequired[int | None]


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


class Uncaught(Event, Error):
    pass


class ThreadError(Event, Error):
    pass


class ThreadErrorRead(Event):
    error: int


class Leaving(Event, Census):
    how: How
    via: NotRequired[str | None]
    site: NotRequired[Line | None]
    remained: NotRequired[Sequence[str]]


class Unresolved(Event):
    point: str
    near: Sequence[str]


class Resolved(Event):
    point: str


class SlowImport(Event):
    module: str
    seconds: float


# Written by the harness. It also writes `fault_over` and `blind`, as a process does.


class Launch(Event):
    launch: int
    time_limit: float
    state: NotRequired[bool | None]


class End(Event):
    pass


class Process(Event):
    role: Role
    name: str
    pid: int
    rank: NotRequired[int | None]
    world_size: NotRequired[int | None]
    launcher: NotRequired[int | None]
    attempt: NotRequired[int]
    slot: NotRequired[int | None]
    rank_identity: NotRequired[int | None]
    parent: NotRequired[int | None]
    argv: NotRequired[Sequence[str]]
    files: NotRequired[str]


class Exit(Event):
    code: NotRequired[int | None]
    signal: NotRequired[str | None]
    ended_as: NotRequired[EndedAs | None]
    needed: NotRequired[Needed | None]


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


class Link(Event):
    target: int
    state: str
    store: bool
    fault: int


class File(Event):
    glob: str
    found: bool


class Dump(Event):
    path: str
    state: DumpState


class StoreFile(Event):
    path: str
    left: bool


class ChangedFiles(Event):
    paths: Sequence[str]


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


class Refused(Event):
    kind: RefusalKind
    target: str
    program: str


class ColdStart(Event):
    reason: str


class Clock(Event):
    skipped: float
    reasons: Sequence[str]
    cut_short: bool


class Blind(Event):
    reason: str


KINDS: dict[object, str] = {
    kind: re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
    for name, kind in list(globals().items())
    if kind is not Event and isinstance(kind, type) and "e" in getattr(kind, "__optional_keys__", ())
}

_encode = json.JSONEncoder(separators=(",", ":")).encode


def line(kind: object, t_s: float, fields: Mapping[str, object]) -> bytes:
    """One event. The text is ASCII, so that no name or message can break a line."""
    members = _encode({name: value for name, value in fields.items() if value is not None})[1:-1]
    return f'{{"e":"{KINDS[kind]}","t":{t_s:.6f}{"," if members else ""}{members}}}\n'.encode()
