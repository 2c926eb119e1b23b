"""All that a rank asks of the communication library. `rank.torch_library` answers once torch is loaded."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from faultlab.observe.observer import GroupView, ObservedCall, Observer
from faultlab.protocol.events import Census


class Threads(NamedTuple):
    """Native thread ids, for telling a hang from a long wait."""

    serving: tuple[int, ...] = ()  # they act only when others do
    about_to_wake: tuple[int, ...] = ()  # they are in a wait that will end with no further event
    waiting_indefinitely: tuple[int, ...] = ()


class Abortable(NamedTuple):
    group: GroupView | None
    abort: Callable[[], object]


class Library:
    """These are the answers of a process that has not imported it."""

    is_loaded = False

    def census(self, *, name_holders: bool = False) -> Census:
        """Its live native threads, sockets and stores. It changes no lifetime."""
        return Census()

    def store_files(self) -> list[str]:
        return []

    def store_ports(self) -> list[int]:
        """Those that the program chose itself."""
        return []

    def in_flight(self) -> list[ObservedCall]:
        return []

    def leaving(self, *, shuts_down: bool) -> None:
        """Records what it has yet to. Nothing is observed afterwards."""

    def group_timeouts_s(self) -> list[float]:
        return []

    def tap_batches(self) -> None:
        """Makes `batch` a point."""

    def tap_forwards(self) -> None:
        """Makes `forward` a point."""

    def tap_state(self) -> None:
        """Records the training state at each optimizer step."""

    def record_content(self, observer: Observer, write: ObservedCall, path: str) -> None:
        """Records the tensors and numbers in a file that has been written."""

    def threads(self, *, find_waiting: bool) -> Threads:
        return Threads()

    def abortable(self, call: ObservedCall | None, *, scope: str, via: str) -> Abortable | None:
        """The group or the work of a call; with no call, the default group."""
        return None

    def exit_after_teardown(self, code: int, grace_s: float, report: Callable[[list[str]], None]) -> NoReturn:
        """`report` is told what could not be deleted."""
        report([])
        os._exit(code)


current = Library()
