"""The interface through which the taps report the program's calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, TypeVar

from faultlab.protocol.plan import FaultPlan, Settings

P = ParamSpec("P")
T = TypeVar("T")
Detail = dict[str, Any]

MOST_FORMS = 4096  # bounds the memory of a program whose shapes or keys keep changing


@dataclass(frozen=True)
class Timeout:
    """A timeout as it applies, and as the program asked for it."""

    seconds: float
    asked_s: float

    @property
    def duration(self) -> timedelta:
        """As torch takes it. In seconds, `timedelta.max` rounds up to more than a timedelta can hold."""
        return (
            timedelta(seconds=self.seconds) if self.seconds < timedelta.max.total_seconds() else timedelta.max
        )

    @functools.cached_property
    def members(self) -> bytes:
        """As a `wait` event has it."""
        return b',"timeout":%.3f,"asked":%.3f' % (self.seconds, self.asked_s)


@dataclass(eq=False)
class GroupView:
    """A group as this process knows it. It holds no reference to the group."""

    n: int
    ranks: tuple[int, ...]
    timeout: Timeout
    backends: dict[str, str] | None = None  # by type of device, from its first operation on; {} for gloo


class Progress(Protocol):
    """Tells how far an operation has got whose call only queues it on a stream."""

    is_blocking: bool  # the call itself makes the stream wait, and gives the program no Work
    needs_work: bool = False  # even of such a call

    def issued(self, work: Any) -> None: ...

    def is_over(self) -> bool: ...

    def stream(self) -> Hashable | None:
        """The calling thread's. None while it is being captured into a graph."""

    def mark(self, stream: Any, *, is_end: bool) -> Callable[[], bool]:
        """Marks the start or the end of a wait. The result tells whether the stream has got there."""


@dataclass(eq=False, slots=True)
class ObservedCall:
    """An arrival at a point."""

    n: int
    op: str
    group: GroupView | None
    timeout: Timeout | None = None
    faults: Sequence[FaultPlan] = ()  # due at this arrival, and not yet fired
    instead: str | None = None  # "skip" or "timeout": do that in place of the call
    corruptions: tuple[FaultPlan, ...] = ()  # have fired before it, and are for its tap to apply
    corrupt_output: Callable[[FaultPlan], None] | None = None  # set by the tap, for those that fire after it
    polling: int | None = None  # the watch that the program's first poll began
    progress: Progress | None = None


class OpenWait(Protocol):
    """A thread blocking on a call."""

    def end(self, ended: str, error: BaseException | None = None) -> None: ...


class RecordedWait(OpenWait, Protocol):
    n: int

    def has_faults_to_fire(self) -> bool:
        """If not, any thread may call `end_at`."""

    def end_at(self, ended: str, t_s: float) -> None:
        """As of an earlier reading of the monotonic clock."""


class Observer(Protocol):
    """Records calls and fires the faults that are due. Any of `arrive`, `issued`, `done`,
    `perform` and `Wait.end` may therefore raise, or never return."""

    settings: Settings

    def emit(self, kind: Callable[P, object], /, *_: P.args, **fields: P.kwargs) -> int: ...

    def ask(self, request: str, /, **fields: Any) -> dict[str, Any]: ...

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
        """None if the call is faultlab's own. `detail` is asked only once for each `key`.

        `keys` are those of a store call, and `to` is the new name in a rename.
        """

    def reach(self, op: str) -> None:
        """Arrives at a point that takes no time."""

    def issued(self, call: ObservedCall) -> None: ...

    def wait(self, call: ObservedCall, timeout: Timeout | None) -> RecordedWait: ...

    def quiet_wait(self, call: ObservedCall, timeout: Timeout | None, thread: int) -> RecordedWait:
        """One that fires no `when: blocked` fault. Any thread may begin it for `thread`."""

    def watch(self, how: str, call: ObservedCall | None = None) -> int | None:
        """From now on this thread may be blocked outside any wait. None if the caller is faultlab itself.

        With a call, `how` is "poll", "callback" or "then". Without one, it names what the thread blocks in.
        """

    def end_watch(self, watch: int | None) -> None:
        """Any thread may call it."""

    def done(self, call: ObservedCall) -> None: ...

    def perform(self, call: ObservedCall, work: Callable[[], T], *, waits: bool = True) -> T:
        """Runs a call that is issued, waited for and over in one go."""

    def enclosing(self) -> ObservedCall | None:
        """The init, new_group or destroy that this thread is in."""

    def aborting(self, via: str, group: GroupView | None, call: ObservedCall | None) -> None: ...
