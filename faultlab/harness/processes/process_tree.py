"""A keeper and the processes below it.

A tree serves one launch at a time, so every process below its keeper, except the warm parents, belongs to
that launch. The tree outlives the launch, which keeps its warm parents ready for the next run.
Runs that go on at the same time each borrow a tree from a pool. A run prefers a tree that has served its kind
of run. Otherwise every tree would come to hold a warm parent for every kind, however rare, and the memory
would keep growing until the last tree had met the last kind.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterator

from faultlab.harness.clock.controller import Controller
from faultlab.harness.errors import CannotStart, HarnessError, Interrupted
from faultlab.harness.loop import Loop
from faultlab.harness.processes.interpreters import python_calling
from faultlab.harness.processes.spawner_client import OnExit, SpawnerClient
from faultlab.protocol import wire
from faultlab.sandbox import links
from faultlab.sandbox.confinement import Confined
from faultlab.system import linux
from faultlab.warm.cloning import is_helper
from faultlab.warm.parent_pool import WarmParents

# A socket's path holds 107 bytes. multiprocessing adds 32 to TMPDIR, and a private TMPDIR adds 25 at most.
_LONGEST_PARENT_BYTES = 107 - 32 - 25


def _new_folder() -> str:
    """Make a folder that is closed to other users. A job's private TMPDIR lies in it."""
    parent = os.path.realpath(tempfile.gettempdir())
    is_too_long = len(os.fsencode(parent)) > _LONGEST_PARENT_BYTES and os.access("/tmp", os.W_OK)
    return tempfile.mkdtemp(prefix="faultlab-", dir=os.path.realpath("/tmp") if is_too_long else parent)


class ProcessTree:
    def __init__(self) -> None:
        self.loop = Loop()
        self.folder = _new_folder()
        self.kind: Hashable = None  # the kind of its latest run
        self.on_exit: OnExit | None = None
        self.warm_parents = WarmParents(self, python_calling("faultlab.warm.parent", "serve"), self._exited)
        self._spawned: dict[int, int] = {}  # Their pidfds by pid, in case the keeper dies.
        self._controller: Controller | None = None
        self._names = itertools.count()
        self._interrupt_reader, self._interrupt_writer = socket.socketpair()
        self.loop.watch(self._interrupt_reader.fileno(), self._on_interrupt)
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), self.folder]
            self._process = subprocess.Popen(
                python_calling("faultlab.harness.processes.keeper", "main", "-I", "-S") + arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                cwd="/",
            )
        self.pid = self._process.pid
        self.keeper = SpawnerClient(
            "faultlab's keeper process", wire.Wire(ours), self.loop, self._exited_below_keeper
        )

    def is_sound(self) -> bool:
        """Return whether the keeper lives. An interruption that came too late for its run is dropped."""
        with contextlib.suppress(Interrupted):
            self.loop.turn(0)
        return self.keeper.alive and self._process.poll() is None

    def set_clock(self, *, virtual: bool) -> None:
        """Choose the clock of the next run, which begins at the real time either way.

        Later launches of that run go on from where the first one ended, as the dates of its files do.
        """
        if virtual and not self._controller:
            self._controller = Controller(
                self.pid, self.folder, self.loop.selector, lambda: {self.pid, *self.warm_parents.pids()}
            )
        if self._controller:
            self._controller.reset()
        self.loop.clock.controller = self._controller if virtual else None

    def new_path(self, kind: str) -> str:
        return os.path.join(self.folder, f"{kind}-{next(self._names)}")

    def spawn(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        files: str,
        on_started: Callable[[int], object],
        *,
        is_guarded: bool = False,
        confined: Confined | None = None,
    ) -> None:
        """Start a process below the keeper. With `is_guarded` it gets the sandbox's seccomp filter."""

        def started(answer: wire.Message) -> None:
            if "error" in answer:
                raise CannotStart(f"could not start {argv[0]}: {answer['error']}")
            (pid,) = answer["pids"]
            if (fd := linux.pidfd_open(pid)) is not None:
                self._spawned[pid] = fd
            on_started(pid)

        self.keeper.start(
            started,
            do="spawn",
            argv=argv,
            env=env,
            cwd=cwd,
            files=files,
            is_guarded=is_guarded,
            confined=confined,
        )

    def others(self) -> list[int]:
        """Return every running process below the keeper that is not faultlab's own."""
        return [pid for pid in self._all_but_warm_parents() if not is_helper(pid)]

    def _all_but_warm_parents(self) -> list[int]:
        warm = self.warm_parents.pids()
        return [pid for pid in linux.descendants(self.pid) if pid not in warm and linux.is_running(pid)]

    def signal(self, pid: int, number: int) -> None:
        linux.signal_descendant(pid, self.pid, number)

    def sweep(self) -> None:
        """Kill every process below the keeper except the warm parents, and wait until they are gone."""
        deadline = time.monotonic() + linux.DYING_S
        while pids := self._all_but_warm_parents():
            if time.monotonic() > deadline:
                raise HarnessError(f"processes {pids} outlived SIGKILL by {linux.DYING_S:g} s")
            for pid in pids:
                self.signal(pid, signal.SIGKILL)
            linux.wait_for_end(pids[-1], 1.0)

    def interrupt(self) -> None:
        """Make the current wait of this tree raise `Interrupted`. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._interrupt_writer.send(b"!")

    def close(self) -> None:
        """End the keeper, which kills all below it. If the keeper has died, kill its children here."""
        for pid, fd in self._spawned.items():
            if not self.keeper.alive and linux.pidfd_signal(fd, signal.SIGSTOP):
                for below in reversed(linux.descendants(pid)):
                    linux.signal_descendant(below, pid, signal.SIGKILL)
                linux.pidfd_signal(fd, signal.SIGKILL)
            os.close(fd)
        self.warm_parents.close()
        self.keeper.close()
        self._process.terminate()  # Closing its socket is not enough: a fork of this process may hold it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(linux.DYING_S)
        with contextlib.suppress(OSError):  # A keeper that has many spares may still be removing it.
            links.remove(self.folder)
        self._interrupt_reader.close()
        self._interrupt_writer.close()
        self.loop.close()
        if self._controller:
            self._controller.close()

    def _on_interrupt(self) -> None:
        self._interrupt_reader.recv(64)
        raise Interrupted

    def _exited_below_keeper(self, pid: int, status: int, t: float) -> None:
        """Convert the keeper's real time to the run's. Time cannot jump while its report is unread."""
        self._exited(pid, status, t + self.loop.clock.skipped_s)

    def _exited(self, pid: int, status: int, t: float) -> None:
        if pid in self._spawned:
            os.close(self._spawned.pop(pid))
        if self.on_exit:
            self.on_exit(pid, status, t)


_lock = threading.Lock()
_idle: list[ProcessTree] = []
_busy: set[ProcessTree] = set()
_disowned: list[ProcessTree] = []


@contextlib.contextmanager
def borrowed(kind: Hashable = None) -> Iterator[ProcessTree]:
    """Lend a tree for one run. If the run raises, the tree is closed and never used again.

    Runs of different kinds cannot share a warm parent.
    """
    tree = _take(kind)
    try:
        yield tree
    except BaseException:
        tree.close()
        raise
    else:
        with _lock:
            _idle.append(tree)
    finally:
        with _lock:
            _busy.discard(tree)


def interrupt_all() -> None:
    """Make the runs of all threads raise `Interrupted`."""
    with _lock:
        for tree in _busy:
            tree.interrupt()


def close_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()


def _take(kind: Hashable) -> ProcessTree:
    """Take an idle tree of this kind, or else make one. No tree is made while most of them are idle."""
    with _lock:
        for tree in [tree for tree in _idle if not tree.is_sound()]:
            _idle.remove(tree)
            tree.close()
        suited = [tree for tree in _idle if tree.kind == kind]
        if choices := suited or (_idle if len(_idle) > len(_busy) else []):
            _idle.remove(tree := choices[-1])
        else:
            tree = ProcessTree()
        tree.kind = kind
        _busy.add(tree)
        return tree


def _disown() -> None:
    """Forget the trees in a fork of the harness, because they still belong to its parent."""
    global _lock
    _lock = threading.Lock()
    _disowned.extend([*_idle, *_busy])  # They are kept because a dropped Popen gives a warning.
    _idle.clear()
    _busy.clear()


atexit.register(close_idle)
os.register_at_fork(after_in_child=_disown)
