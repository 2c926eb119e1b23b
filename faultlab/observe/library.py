"""Everything that a rank asks of the communication library.

A rank must not import torch before its program does. So `current` starts as this `Library`, which does
nothing, and `rank.torch_library` replaces it once torch is loaded.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from faultlab.observe.observer import GroupView, ObservedCall, Observer
from faultlab.protocol.events import Census


class Watchdog(NamedTuple):
    """The thread that keeps the deadlines of simulated NCCL."""

    thread: int
    deadline_s: float  # It does nothing before this time, unless another thread acts.


class Threads(NamedTuple):
    """The native thread ids that the harness needs in order to tell a hang from a long wait."""

    serving: tuple[int, ...] = ()  # These act only when other threads do.
    about_to_wake: tuple[int, ...] = ()  # These are in a wait that will end with no further event.
    waiting_indefinitely: tuple[int, ...] = ()
    watchdog: Watchdog | None = None


class Abortable(NamedTuple):
    group: GroupView | None
    abort: Callable[[], object]


class Library:
    """The answers for a process that has not imported torch."""

    is_loaded = False

    def census(self, *, name_holders: bool = False) -> Census:
        """Return the library's live native threads, sockets and stores, without changing their lifetimes."""
        return Census()

    def store_files(self) -> list[str]:
        return []

    def store_ports(self) -> list[int]:
        """Return the ports of stores that the program chose itself."""
        return []

    def in_flight(self) -> list[ObservedCall]:
        return []

    def leaving(self, *, shuts_down: bool) -> None:
        """Record whatever is still pending. Nothing is observed after this call."""

    def catch_up(self) -> None:
        """Wait until the steps that a GPU has been given so far are recorded."""

    def record_at_stop(self) -> None:
        """Record the training state that is otherwise read at exit, as the process is about to be killed."""

    def group_timeouts_s(self) -> list[float]:
        return []

    def tap_state(self) -> None:
        """Record the training state at each optimizer step."""

    def record_content(self, observer: Observer, write: ObservedCall, path: str) -> None:
        """Record the tensors and numbers in a file that has been written."""

    def threads(self, *, find_waiting: bool) -> Threads:
        return Threads()

    def note_timeout(self, store: str) -> None:
        """Learn that an operation of simulated NCCL has timed out on a rank that uses this store."""

    def abortable(self, call: ObservedCall | None, *, scope: str, via: str) -> Abortable | None:
        """Return how to abort the group or the work of a call, or the default group if there is no call."""
        return None

    def exit_after_teardown(self, code: int, grace_s: float, report: Callable[[list[str]], None]) -> NoReturn:
        """Delete the groups and stores, call `report` with what could not be deleted, and exit."""
        report([])
        os._exit(code)


current = Library()
