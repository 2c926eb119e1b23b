"""What the tests of one pytest session share: the warm parents, the deadline, and this machine's ports."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from faultlab.harness.errors import Interrupted
from faultlab.harness.processes import process_tree
from faultlab.runner.case import Case
from faultlab.scenario import SandboxFlags, Scenario
from faultlab.search.flakes import seeds
from faultlab.warm.python_command import fixes_hash_seed

Ports = Literal["unknown", "fixed", "free"]

_POLL_S = 0.02


class OutOfTime(Exception):
    """The session's deadline has come. The run that was going on proves nothing."""


class Suite:
    """All runs use one case, and so the same warm parents and their imports."""

    def __init__(self, out: Path, seed: int, sandbox: SandboxFlags | None = None) -> None:
        self.out, self.seed, self.sandbox = out, seed, sandbox or SandboxFlags()
        # A search gives its processes this hash seed, so that a failure which depends on it can be replayed.
        self.hash_seed = None if fixes_hash_seed(os.environ) else seeds.drawn(random.Random(f"hash {seed}"))
        self.deadline_s = math.inf  # This is a time of the monotonic clock.
        self.has_other_workers = False
        self.on_run: Callable[[str], object] = lambda _: None  # This gets the test's name before each run.
        self.runs = 0
        # This holds a folder for each run, with the request, the reports and pytest's temporary files.
        self.scratch = tempfile.TemporaryDirectory(prefix="pytest-", ignore_cleanup_errors=True)
        self._case: Case | None = None

    def now_s(self) -> float:
        return time.monotonic()

    @property
    def left_s(self) -> float:
        return self.deadline_s - self.now_s()

    def case_for(self, scenario: Scenario) -> Case:
        if not self._case:
            self._case = Case(self.sandbox.apply(scenario), out=self.out, scratch=[Path(self.scratch.name)])
            self._case.keeps_interrupted_runs = False  # The deadline interrupts one in nearly every session.
        return self._case

    def notes(self) -> list[str]:
        return self._case.notes() if self._case else []

    def warnings(self) -> list[str]:
        return self._case.warnings() if self._case else []

    def close(self) -> None:
        self.scratch.cleanup()

    @contextlib.contextmanager
    def around_run(self, test: str, ports: Ports) -> Iterator[None]:
        """Wait until a run may start, and end it at the deadline. Raise OutOfTime in either case."""
        if self.left_s <= 0:
            raise OutOfTime
        self.on_run(test)
        is_over = threading.Event()

        def interrupt_at_deadline() -> None:
            while not is_over.wait(min(max(self.left_s, _POLL_S), threading.TIMEOUT_MAX)):
                process_tree.interrupt_all()  # The run may not have begun yet, so this is repeated.

        timer = threading.Thread(target=interrupt_at_deadline, name="faultlab deadline", daemon=True)
        timer.start()
        try:
            with self._turn_for(ports):
                yield
        except Interrupted:
            raise OutOfTime from None
        finally:
            is_over.set()
            timer.join()
        self.runs += 1

    @contextlib.contextmanager
    def _turn_for(self, ports: Ports) -> Iterator[None]:
        """Keep a run with a fixed port apart from each run of another worker that may use that port too.

        Two runs whose ports are unknown do overlap, so a failure of such a run has to be checked.
        """
        if ports == "free" or not self.has_other_workers:
            yield
            return
        path = os.path.join(tempfile.gettempdir(), f"faultlab-ports-{os.getuid()}.lock")
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            time.sleep(2 * _POLL_S)  # A worker that is waiting goes before one that has just had its turn.
            while not _has_locked(lock, fcntl.LOCK_EX if ports == "fixed" else fcntl.LOCK_SH):
                if self.left_s <= 0:
                    raise OutOfTime
                time.sleep(_POLL_S)
            yield
        finally:
            os.close(lock)


def _has_locked(fd: int, how: int) -> bool:
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
