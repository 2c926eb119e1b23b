"""A keeper and its warm parents. It serves one launch at a time, so all below it is that launch's."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection

from faultlab.harness.clock.controller import Controller
from faultlab.harness.errors import CannotStart, HarnessError, Interrupted
from faultlab.harness.loop import Loop
from faultlab.harness.processes.spawner_client import OnExit, SpawnerClient
from faultlab.protocol import wire
from faultlab.protocol.plan import PACKAGE_FOLDER
from faultlab.sandbox import links
from faultlab.sandbox.confinement import Confined
from faultlab.system import linux
from faultlab.warm.cloning import is_helper
from faultlab.warm.parent_pool import WarmParents

_SWEEP_S = 10.0
# A socket's path holds 107 bytes. multiprocessing adds 32 to TMPDIR, and a private TMPDIR adds 22 to the
# user's.
_LONGEST_PARENT_BYTES = 107 - 32 - 22


def python_calling(module: str, function: str, *flags: str) -> list[str]:
    """A command that calls into this very faultlab, and leaves no trace of that in `sys.path`."""
    root = os.path.dirname(PACKAGE_FOLDER)
    code = (
        f"import sys; sys.path[:] = [{root!r}, *filter(None, sys.path)]; import faultlab; del sys.path[0]\n"
        f"from {module} import {function}; {function}()"
    )
    return [sys.executable, *flags, "-c", code]


def _new_folder() -> str:
    """Make a folder that is closed to other users. A job's private TMPDIR lies in it."""
    parent = os.path.realpath(tempfile.gettempdir())
    is_too_long = len(os.fsencode(parent)) > _LONGEST_PARENT_BYTES and os.access("/tmp", os.W_OK)
    return tempfile.mkdtemp(prefix="faultlab-", dir=os.path.realpath("/tmp") if is_too_long else parent)


class ProcessTree:
    def __init__(self) -> None:
        self.loop = Loop()
        self.folder = _new_folder()
        self.on_exit: OnExit | None = None
        self.warm_parents = WarmParents(self, python_calling("faultlab.warm.parent", "serve"), self._exited)
        self._spawned: dict[int, int] = {}  # pid -> pidfd, in case the keeper dies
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
        """Whether the keeper lives. An interruption that came too late for its run is forgotten."""
        with contextlib.suppress(Interrupted):
            self.loop.turn(0)
        return self.keeper.alive and self._process.poll() is None

    def set_clock(self, *, virtual: bool) -> None:
        """Choose the clock of the next run, which begins at the real time either way.

        Its later launches go on from where the first has ended, as the dates of its files do.
        """
        if virtual and not self._controller:
            self._controller = Controller(self.pid, self, self.folder)
        if self._controller:
            self._controller.reset()
        self.loop.clock.controller = self._controller if virtual else None

    def has_input(self) -> bool:
        return self.loop.has_input()

    def descriptors(self) -> Collection[int]:
        return self.loop.descriptors()

    def servers(self) -> Collection[int]:
        return {self.pid, *self.warm_parents.pids()}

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
        """Every running process of the launch: all below the keeper that is not faultlab's own."""
        return [pid for pid in self._unwanted() if not is_helper(pid)]

    def _unwanted(self) -> list[int]:
        warm = self.warm_parents.pids()
        return [pid for pid in linux.descendants(self.pid) if pid not in warm and linux.is_running(pid)]

    def signal(self, pid: int, number: int) -> None:
        linux.signal_descendant(pid, self.pid, number)

    def sweep(self) -> None:
        """Kills all the others, and returns when they are gone."""
        deadline = time.monotonic() + _SWEEP_S
        while pids := self._unwanted():
            if time.monotonic() > deadline:
                raise HarnessError(f"processes {pids} outlived SIGKILL by {_SWEEP_S:g} s")
            for pid in pids:
                self.signal(pid, signal.SIGKILL)
            linux.wait_for_end(pids[-1], 1.0)

    def interrupt(self) -> None:
        """From any thread: whatever this tree waits for ends with `Interrupted`."""
        with contextlib.suppress(OSError):
            self._interrupt_writer.send(b"!")

    def close(self) -> None:
        for pid, fd in self._spawned.items():
            if not self.keeper.alive and linux.pidfd_signal(fd, signal.SIGSTOP):
                for below in reversed(linux.descendants(pid)):
                    linux.signal_descendant(below, pid, signal.SIGKILL)
                linux.pidfd_signal(fd, signal.SIGKILL)
            os.close(fd)
        self.warm_parents.close()
        self.keeper.close()
        self._process.terminate()  # a fork of this process may hold the socket open
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SWEEP_S)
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
        """The keeper reads the real clock. Time does not jump while its news is unread."""
        self._exited(pid, status, t + self.loop.clock.skipped_s)

    def _exited(self, pid: int, status: int, t: float) -> None:
        if pid in self._spawned:
            os.close(self._spawned.pop(pid))
        if self.on_exit:
            self.on_exit(pid, status, t)
