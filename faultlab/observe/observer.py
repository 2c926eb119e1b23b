"""The interface through which the taps report the program's calls.

A tap calls `arrive` before the real call, `issued` once that has started, `wait` around any blocking, and
`done` when it is over. The rank's recorder implements this interface, so the taps need not import `rank`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, TypeVar

from faultlab.c10d.backends import Backend, ErrorHandling
from faultlab.protocol.plan import FaultPlan, Settings

P = ParamSpec("P")
T = TypeVar("T")
Detail = dict[str, Any]


@dataclass(frozen=True)
class Timeout:
    """A timeout, both as it applies after `comm_timeout` and as the program asked for it."""

    seconds: float
    asked_s: float

    @property
    def duration(self) -> timedelta:
        """The timeout as torch takes it. `timedelta.max` overflows on its way back from seconds."""
        return (
            timedelta(seconds=self.seconds) if self.seconds < timedelta.max.total_seconds() else timedelta.max
        )

    @functools.cached_property
    def members(self) -> bytes:
        """The timeout's fields in a `wait` event, encoded once because every wait needs them."""
        return b',"timeout":%.3f,"asked":%.3f' % (self.seconds, self.asked_s)


@dataclass(eq=False)
class GroupView:
    """What this process knows of a group. It holds no reference to the group itself."""

    n: int  # the number of its `group` event
    ranks: tuple[int, ...]
    timeout: Timeout
    backends: dict[str, Backend] = field(default_factory=dict)  # by device type; empty if all are gloo
    handling: ErrorHandling | None = None  # only if one of them is NCCL
    # If NCCL connects on first use: the peers of the transfers so far, and None after the first collective.
    connected: set[int | None] | None = None


class Progress(Protocol):
    """Tracks an operation whose call only queues it on a stream."""

    is_blocking: bool  # The call itself makes the stream wait.
    needs_work: bool = False  # `issued` needs a Work even if the call is blocking.

    def issued(self, work: Any) -> None: ...

    def is_over(self) -> bool: ...

    def stream(self) -> Hashable | None:
        """Return the calling thread's stream, or None while it is being captured into a graph."""

    def mark(self, stream: Any, *, is_end: bool) -> Callable[[], bool]:
        """Mark the start or end of a wait. Return a function that says whether the stream has got there."""


@dataclass(eq=False, slots=True)
class ObservedCall:
    """An arrival at a point, while the program is making the call."""

    n: int  # the number of its `call` event
    op: str
    group: GroupView | None
    timeout: Timeout | None = None
    faults: Sequence[FaultPlan] = ()  # the faults that are due at this arrival and have not fired yet
    instead: str | None = None  # "skip" or "timeout", which the tap must do in place of the call
    corruptions: tuple[FaultPlan, ...] = ()  # These fired before the call, and the tap must apply them.
    corrupt_output: Callable[[FaultPlan], None] | None = None  # The tap sets this for `when: after`.
    polling: int | None = None  # the watch that the program's first poll began
    progress: Progress | None = None
    hides_work: bool = False  # The backend was asked for a Work that the program would not have got.
    paths: tuple[str, ...] = ()  # the absolute paths of a file operation


class OpenWait(Protocol):
    """A thread blocking on a call."""

    def end(self, ended: str, error: BaseException | None = None) -> None: ...


class RecordedWait(OpenWait, Protocol):
    n: int

    def has_faults_to_fire(self) -> bool:
        """Return whether ending the wait may fire a fault. If not, any thread may call `end_at`."""

    def end_at(self, ended: str, t_s: float) -> None:
        """End the wait as of `t_s`, an earlier reading of the monotonic clock."""


class Observer(Protocol):
    """Records calls, and fires the faults that are due.

    So `arrive`, `issued`, `done`, `perform` and `OpenWait.end` may raise, or may never return.
    """

    settings: Settings

    def emit(self, kind: Callable[P, object], /, *_: P.args, **fields: P.kwargs) -> int:
        """Record an event of a class in `protocol/events.py`, and return its number."""

    def ask(self, request: str, /, **fields: Any) -> dict[str, Any]:
        """Send a request to the harness, and wait for the answer."""

    def capped(self, asked_s: float) -> Timeout: ...

    def arrive(
        self,
        op: str,
        detail: Callable[[], Detail] = dict,
        key: Hashable = None,
        group: GroupView | None = None,
        keys: Sequence[str] = (),
        to: str | None = None,
    ) -> ObservedCall | None:
        """Record an arrival at a point. Return None if faultlab itself makes the call.

        `detail` is called only once for each `key`. `keys` are the keys of a store call, and `to` is the new
        name in a rename.
        """

    def reach(self, op: str) -> None:
        """Arrive at a point that takes no time."""

    def issued(self, call: ObservedCall) -> None: ...

    def wait(self, call: ObservedCall, timeout: Timeout | None) -> RecordedWait: ...

    def quiet_wait(self, call: ObservedCall, timeout: Timeout | None, thread: int) -> RecordedWait:
        """Begin a wait that fires no `when: blocked` fault. Any thread may begin it for `thread`."""

    def watch(self, how: str, call: ObservedCall | None = None) -> int | None:
        """Record that this thread may now be blocked outside any wait. Return None if faultlab is calling.

        With a call, `how` is "poll", "callback" or "then". Without one, it names what the thread blocks in.
        """

    def end_watch(self, watch: int | None) -> None:
        """End a watch. Any thread may call this."""

    def done(self, call: ObservedCall) -> None: ...

    def perform(self, call: ObservedCall, work: Callable[[], T], *, waits: bool = True) -> T:
        """Run a call that is issued, waited for and over in one go."""

    def enclosing(self) -> ObservedCall | None:
        """Return the init, new_group or destroy that this thread is in."""

    def aborting(self, via: str, group: GroupView | None, call: ObservedCall | None) -> None: ...
