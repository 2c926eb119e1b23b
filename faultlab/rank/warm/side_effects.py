"""What an import does to its process that a fork would not inherit, or would inherit too early."""

from __future__ import annotations

import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from faultlab.c10d import import_effects
from faultlab.system import linux

_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD),
)
_MAY_DRAW = ("rich.",)  # it numbers the links in its output from a random start
_MOST_DRAWS = 16


def _numpys_generator() -> object:
    get_state = getattr(sys.modules.get("numpy.random.mtrand"), "get_state", None)
    return get_state and ((state := get_state())[1].tobytes(), state[2])


def _folder() -> object:
    status = os.stat(".")
    return status.st_ino, status.st_nlink, os.listdir(".")


def _descriptors() -> list[str]:
    """Without the one that lists them."""
    return [fd for fd in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{fd}")]


_USES_RANDOM = "uses Python's global random number generator"
_STATES: dict[str, Callable[[], object]] = {
    _USES_RANDOM: random.getstate,
    "uses torch's global random number generator": import_effects.generator_state,
    "uses NumPy's global random number generator": _numpys_generator,
    "sets a signal handler or a timer": lambda: (
        [signal.getsignal(number) for number in _SIGNALS],
        any(signal.getitimer(signal.ITIMER_REAL)),
    ),
    "changes the current folder or writes to it": _folder,
}
_RESOURCES: dict[str, Callable[[], list[int] | list[str]]] = {
    "starts a thread": lambda: linux.threads(os.getpid()),
    "starts a process": lambda: linux.children(os.getpid()),
    "opens a descriptor": _descriptors,
}


class SideEffects:
    """Each look blames a module for what has changed since the last."""

    def __init__(self) -> None:
        self._states = {problem: read() for problem, read in _STATES.items()}
        self._owners: dict[str, dict[object, str | None]] = {}

    def begin(self) -> None:
        self._owners = {problem: dict.fromkeys(read()) for problem, read in _RESOURCES.items()}

    def harmless_draws(self, module: str) -> int:
        """How often a module that is known to do no harm by it has drawn from `random`. Ask before `look`."""
        if module.startswith(_MAY_DRAW):
            twin, now = random.Random(), random.getstate()
            twin.setstate(cast("Any", self._states[_USES_RANDOM]))
            for draws in range(_MOST_DRAWS):
                if twin.getstate() == now:
                    self._states[_USES_RANDOM] = now
                    return draws
                twin.getrandbits(32)
        return 0

    def look(self, module: str) -> str | None:
        for problem, read in _RESOURCES.items():
            self._owners[problem] = {item: self._owners[problem].get(item, module) for item in read()}
        before, self._states = self._states, {problem: read() for problem, read in _STATES.items()}
        changed = [problem for problem, state in self._states.items() if before[problem] not in (None, state)]
        return f"{changed[0]} when it is imported" if changed else None

    def lasting(self) -> Iterator[tuple[str, str]]:
        """The modules whose threads, processes or descriptors are still there, and their problems."""
        for problem, read in _RESOURCES.items():
            for item in read():
                if module := self._owners[problem].get(item):
                    yield module, f"{problem} when it is imported"
