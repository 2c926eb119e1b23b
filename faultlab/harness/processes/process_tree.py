"""A keeper and its warm parents. It serves one launch at a time, so all below it is that launch's."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from faultlab.harness.errors import CannotStart, HarnessError, Interrupted
from faultlab.harness.loop import Loop
from faultlab.harness.processes.spawner_client import OnExit, SpawnerClient
from faultlab.history.output import Output
from faultlab.protocol import wire
from faultlab.protocol.plan import PACKAGE_FOLDER
from faultlab.system import linux

_MOST_WARM_PARENTS = 3  # each holds a whole torch
_START_S = 120.0
_SWEEP_S = 10.0


def python_calling(module: str, function: str, *flags: str) -> list[str]:
    """A command that calls into this very faultlab, and leaves no trace of that in `sys.path`."""
    root = os.path.dirname(PACKAGE_FOLDER)
    code = (
        f"import sys; sys.path[:] = [{root!r}, *filter(None, sys.path)]; import faultlab; del sys.path[0]\n"
        f"from {module} import {function}; {function}()"
    )
    return [sys.executable, *flags, "-c", code]


@dataclass(frozen=True)
class WarmParentKey:
    """All that a warm parent takes in before it forks."""

    env: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]


class ProcessTree:
    def __init__(self) -> None:
        self.loop = Loop()
        self.folder = tempfile.mkdtemp(prefix="faultlab-")  # closed to other users
        self.on_exit: OnExit | None = None
        self._warm: dict[WarmParentKey, tuple[SpawnerClient, int]] = {}
        self._spawned: dict[int, int] = {}  # pid -> pidfd, in case the keeper dies
        self._names = itertools.count()
        self._bell, self._ringer = socket.socketpair()
        self.loop.watch(self._bell.fileno(), self._on_bell)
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
        self.keeper = SpawnerClient("faultlab's keeper process", wire.Wire(ours), self.loop, self._exited)

    def is_sound(self) -> bool:
        """Whether the keeper lives. An interruption that came too late for its run is forgotten."""
        with contextlib.suppress(Interrupted):
            self.loop.turn(0)
        return self.keeper.alive and self._process.poll() is None

    def new_path(self, kind: str) -> str:
        return os.path.join(self.folder, f"{kind}-{next(self._names)}")

    def spawn(
        self, argv: list[str], env: dict[str, str], cwd: str, files: str, on_started: Callable[[int], object]
    ) -> None:
        def started(answer: wire.Message) -> None:
            if "error" in answer:
                raise CannotStart(f"could not start {argv[0]}: {answer['error']}")
            (pid,) = answer["pids"]
            if (fd := linux.pidfd_open(pid)) is not None:
                self._spawned[pid] = fd
            on_started(pid)

        self.keeper.start(started, argv=argv, env=env, cwd=cwd, files=files)

    def warm_parent(self, key: WarmParentKey) -> SpawnerClient:
        self.loop.turn(0)  # to hear of any that died while idle
        self._warm = {key: parent for key, parent in self._warm.items() if parent[0].alive}
        if key not in self._warm:
            while len(self._warm) >= _MOST_WARM_PARENTS:
                self._warm.pop(next(iter(self._warm)))[0].close()
            self.sweep()
        self._warm[key] = self._warm.pop(key) if key in self._warm else self._start_warm(key)
        return self._warm[key][0]

    def others(self) -> list[int]:
        """Every running process below the keeper, but for the warm parents."""
        warm = {pid for spawner, pid in self._warm.values() if spawner.alive}
        return [pid for pid in linux.descendants(self.pid) if pid not in warm and linux.is_running(pid)]

    def signal(self, pid: int, number: int) -> None:
        linux.signal_descendant(pid, self.pid, number)

    def sweep(self) -> None:
        """Kills all the others, and returns when they are gone."""
        deadline = time.monotonic() + _SWEEP_S
        while pids := self.others():
            if time.monotonic() > deadline:
                raise HarnessError(f"processes {pids} outlived SIGKILL by {_SWEEP_S:g} s")
            for pid in pids:
                self.signal(pid, signal.SIGKILL)
            if (last := linux.pidfd_open(pids[-1])) is not None:
                poller = select.poll()
                poller.register(last)
                poller.poll(1000)
                os.close(last)

    def interrupt(self) -> None:
        """From any thread: whatever this tree waits for ends with `Interrupted`."""
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def close(self) -> None:
        for pid, fd in self._spawned.items():
            if not self.keeper.alive and linux.pidfd_signal(fd, signal.SIGSTOP):
                for below in reversed(linux.descendants(pid)):
                    linux.signal_descendant(below, pid, signal.SIGKILL)
                linux.pidfd_signal(fd, signal.SIGKILL)
            os.close(fd)
        for spawner, _ in self._warm.values():
            spawner.close()
        self.keeper.close()
        self._process.terminate()  # a fork of this process may hold the line open
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SWEEP_S)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._bell.close()
        self._ringer.close()
        self.loop.close()

    def _on_bell(self) -> None:
        self._bell.recv(64)
        raise Interrupted

    def _exited(self, pid: int, status: int, t: float) -> None:
        if pid in self._spawned:
            os.close(self._spawned.pop(pid))
        if self.on_exit:
            self.on_exit(pid, status, t)

    def _start_warm(self, key: WarmParentKey) -> tuple[SpawnerClient, int]:
        address, pids, answers = self.new_path("warm"), list[int](), list[wire.Message]()
        argv = [*python_calling("faultlab.rank.startup.warm", "serve"), address]
        try:
            with wire.listen(address) as listener:
                self.spawn(argv, dict(key.env), self.folder, address, pids.append)
                line = self._accept(listener, pids[0])
            spawner = SpawnerClient("the warm parent", line, self.loop, self._exited)
            spawner.start(answers.append, modules=key.preload)
        except HarnessError as error:
            raise HarnessError(f"{error}\n{Output(stderr=Path(address + '.stderr')).tails()[1]}") from None
        if "error" in answers[0]:
            spawner.close()
            raise CannotStart(answers[0]["error"])
        return spawner, pids[0]

    def _accept(self, listener: socket.socket, pid: int) -> wire.Wire:
        lines: list[wire.Wire] = []
        self.loop.watch(listener.fileno(), lambda: lines.append(wire.Wire(listener.accept()[0])))
        try:
            self.loop.run_until(lambda: lines or not linux.is_running(pid), _START_S)
        finally:
            self.loop.unwatch(listener.fileno())
        if not lines:
            raise HarnessError("the warm parent did not start")
        return lines[0]
