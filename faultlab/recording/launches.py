"""Sorts pytest's children into launches, and samples their stacks.

The processes that a test starts are one launch. It lasts for as long as any of them does, so a Pool's launch
goes on through later tests, beside theirs. A launch that is over is deleted with all its files.

Whatever ends a hang also ends its ranks, and gives no warning. So their stacks are sampled all the time. The
control thread of each process writes them while it holds the GIL, which interrupts no system call and races
with no other thread. Only if that thread cannot get the GIL is it sent `STACKS_SIGNAL`.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from faultlab.harness.control.server import ControlServer, Reports
from faultlab.harness.journal import Journal
from faultlab.harness.loop import Loop
from faultlab.harness.observed import Observed
from faultlab.harness.processes.process_table import Child, Naming
from faultlab.protocol import events
from faultlab.protocol.plan import STACKS_SIGNAL, Settings
from faultlab.protocol.wire import Message
from faultlab.system import linux

if TYPE_CHECKING:
    from faultlab.recording.server import Session, Test

SAMPLE_S = 0.5  # A sample costs a rank about a millisecond.
_GIL_S = 1.0  # A thread that runs Python hands the GIL over far sooner.
_WRITING_S = 0.1  # faulthandler does not say when it has finished.
_MOST_SAMPLES = 64  # of each process, which must reach back over all that it does after its hang
_TOGETHER_S = 1.0  # The workers of one Pool start within this time of each other.


class Sample(NamedTuple):
    """The stacks of one process, which were the same from the first time to the last."""

    first_s: float
    last_s: float
    text: str


class WatchedLaunch:
    """The processes that began to join during one test. pytest stands in for their command."""

    def __init__(self, session: Session, loop: Loop, test: Test, on_problem: Callable[[str], None]) -> None:
        self.test, self._loop, self._on_problem = test, loop, on_problem
        self.variables: set[tuple[str, str]] = set()  # those of all its processes, which may hold secrets
        self.samples: defaultdict[int, deque[Sample]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))
        self.births_s: dict[Child, float] = {}
        self._asked_s: dict[Child, float] = {}  # when each order was given that has no answer yet
        self._signalled_s: dict[Child, float] = {}
        self.files = Path(tempfile.mkdtemp(dir=session.folder))
        self.journal = Journal(self.files)
        self.origin_s = test.since_s or time.monotonic()
        self.journal.emit(events.Launch, t=self.origin_s, launch=1, time_limit=0.0, defaults=True)
        # A rank knows faultlab's own files by their absolute names, also if TMPDIR lies in the project.
        root = os.path.realpath(session.root)
        names = {root: "", session.folder: session.folder}
        settings = Settings(root, os.getpid(), passive=True, survey=True, private=names)
        self._observed = Observed(f"{self.files}-private", Naming(self.files), settings, self.journal, loop)
        self.table = self._observed.table
        self._server = ControlServer(self._observed)
        Reports(self._observed, self._server, lambda child: [])
        self._server.handlers["broken"] = self._on_broken
        self.pytest = self.table.add("launcher", "pytest", launcher=0, argv=session.argv, top="task")
        with self._server.paused():
            self.table.started(self.pytest, session.pid)

    @property
    def children(self) -> list[Child]:
        return self.table.all[1:]

    def join(self, request: Message, birth_s: float) -> Message | None:
        self.variables.update(request["variables"].items())
        answer = self._server.handlers["join"](request)
        if child := self.table.with_pid(request["pid"]):
            self.births_s[child] = birth_s
        return answer

    def _on_broken(self, request: Message) -> None:
        error = request["error"].strip().rpartition("\n")[2]
        problem = f"faultlab broke in {self.table.all[request['p']].name} ({error})"
        self.journal.emit(events.Blind, reason=problem)
        self._on_problem(problem)

    def sample(self) -> None:
        """Collect the stacks that have been written, and ask for new ones."""
        self._collect()
        now_s = time.monotonic()
        for child in self.children:
            if not (child.live and child.control_thread):
                continue
            if child not in self._asked_s:
                self._asked_s[child] = now_s
                self._server.order(child, "stacks")
            elif now_s >= self._asked_s[child] + _GIL_S and child not in self._signalled_s:
                self._signalled_s[child] = now_s
                # Only this thread is interrupted. It is gone before Python drops the signal's handler.
                if linux.is_caught(STACKS_SIGNAL, child.pid):
                    linux.libc.tgkill(child.pid, child.control_thread, STACKS_SIGNAL)

    def sample_now(self) -> None:
        """Bring the samples, the table and the history up to the present."""
        self._loop.turn(0)
        self.sample()
        if not self._loop.run_until(lambda: not self._unanswered(), _GIL_S):
            self.sample()
        self._loop.run_until(lambda: not self._signalled_s, _WRITING_S)
        self._collect()
        self.journal.drain()

    def _unanswered(self) -> list[Child]:
        waiting = self._asked_s.keys() - self._server.answers.keys() - self._signalled_s.keys()
        return [child for child in waiting if child.live]

    def _collect(self) -> None:
        for child in list(self._asked_s):
            if answer := self._server.answers.pop(child, None):
                del self._asked_s[child]
                self._signalled_s.pop(child, None)
                self._take(child, answer["t"])
            elif time.monotonic() >= self._signalled_s.get(child, float("inf")) + _WRITING_S:
                self._take(child, self._signalled_s[child])

    def _take(self, child: Child, t_s: float) -> None:
        path, samples = child.files + ".stacks", self.samples[child.id]
        if text := linux.read(path).decode(errors="replace"):
            os.truncate(path, 0)
            first_s = samples.pop().first_s if samples and samples[-1].text == text else t_s
            samples.append(Sample(first_s, t_s, text))

    def close(self) -> None:
        self._server.close()
        self._observed.close()
        with contextlib.suppress(OSError):  # The disk may be full.
            self.journal.close()
        shutil.rmtree(self.files, ignore_errors=True)


class Launches:
    """The launches that have a live process, or have had one during the running test."""

    def __init__(
        self,
        session: Session,
        loop: Loop,
        running_test: Callable[[], Test],
        on_problem: Callable[[str], None],
    ) -> None:
        self._session, self._loop = session, loop
        self._running_test, self._on_problem = running_test, on_problem
        self._open: list[WatchedLaunch] = []
        loop.after_real(SAMPLE_S, self._tick)

    def join(self, request: Message) -> Message:
        birth_s, test = _birth_s(request["pid"]), self._running_test()
        if not (launch := self._launch_of(request["pid"], birth_s, test)):
            self._open.append(launch := WatchedLaunch(self._session, self._loop, test, self._on_problem))
        return launch.join(request, birth_s) or {}

    def _launch_of(self, pid: int, birth_s: float, test: Test) -> WatchedLaunch | None:
        """Return the launch that a process belongs to. A Pool's workers may join during different tests."""
        if known := next((launch for launch in self._open if launch.table.with_pid(pid)), None):
            return known
        if birth_s < test.since_s:
            for launch in reversed(self._open):
                others_s = (other_s for other, other_s in launch.births_s.items() if other.live)
                if any(
                    other_s < test.since_s and abs(other_s - birth_s) < _TOGETHER_S for other_s in others_s
                ):
                    return launch
        return next((launch for launch in self._open if launch.test == test), None)

    def candidates(self, test: Test) -> list[WatchedLaunch]:
        """Return the launches that may have served a test: those with ranks first, and then the newest."""
        recent = [launch for launch in reversed(self._open) if not _was_over(launch, test)]
        return sorted(recent, key=lambda launch: not any(child.role == "rank" for child in launch.children))

    def _tick(self) -> None:
        self._loop.after_real(SAMPLE_S, self._tick)
        test = self._running_test()
        for launch in list(self._open):
            if _was_over(launch, test):
                self._open.remove(launch)
                launch.close()
            else:
                launch.sample()

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


def _was_over(launch: WatchedLaunch, test: Test) -> bool:
    """Return whether all processes of a launch had ended when a test began."""
    return all(child.ended is not None and child.ended < test.since_s for child in launch.children)


def _birth_s(pid: int) -> float:
    """Return the latest time on the monotonic clock at which a process can have started."""
    return time.monotonic() - linux.age_s(pid)
