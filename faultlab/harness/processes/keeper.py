"""The keeper is the ancestor of every process of a run, and cleans up if the harness is killed.

It has a session of its own, so no signal to the harness's process group reaches it. It adopts orphans, so
even a process that calls `setsid` stays its descendant. It also answers the system calls that the sandbox has
stopped (see `faultlab.sandbox.keeper.supervisor`). It imports only the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from faultlab.c10d.facts import KEEPER_THREAD
from faultlab.protocol.wire import Message, Wire
from faultlab.sandbox.paths import SPARES_LINK
from faultlab.system import linux
from faultlab.system.reaper import Reaper

if TYPE_CHECKING:
    from faultlab.sandbox.keeper.supervisor import Supervisor

_DYING_S = 0.2  # A process's sockets close a moment before it counts as ended.
_PR_SET_CHILD_SUBREAPER = 36
_TERMINATING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> None:
    fd, harness, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.set_inheritable(fd, False)
    linux.name_this_thread(KEEPER_THREAD.encode())
    linux.libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A harness in the background ignores some signals, and its programs must not inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for number in _TERMINATING_SIGNALS:
        signal.signal(number, lambda *_: _quit(folder))
    try:
        # The socket does not close when the harness dies if a fork of the harness holds it.
        harness_ended = linux.pidfd_open(harness)
        if harness_ended is not None and os.getppid() == harness:
            _Keeper(Wire(socket.socket(fileno=fd))).serve(harness_ended=harness_ended)
    finally:
        _quit(folder)


class _Keeper:
    """Serves the harness. Each `_on_KIND` method answers one kind of request."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self._reaper = wire, Reaper(wire)
        self._supervisor: Supervisor | None = None

    def serve(self, harness_ended: int) -> None:
        self._reaper.serve(
            lambda request: getattr(self, "_on_" + request.pop("do"))(**request), harness_ended
        )
        # A harness that was killed in the middle of a run would leave a copy of the user's files behind.
        links = self._supervisor and self._supervisor.links
        if links and linux.is_readable(harness_ended, _DYING_S):
            _end_all()
            shutil.rmtree(links.copy, ignore_errors=True)

    def _on_sandbox(self, action: str, **request: Any) -> Message:
        if not self._supervisor:
            from faultlab.sandbox.keeper.supervisor import Supervisor

            self._supervisor = Supervisor(self._reaper, lambda refusal: self._wire.send(refused=refusal))
        answer: Message = getattr(self._supervisor, action)(**request)
        return answer

    def _on_spawn(
        self, argv: list[str], env: dict[str, str], cwd: str, files: str, is_guarded: bool, confined: Any
    ) -> Message:
        enter = (
            functools.partial(self._supervisor.enter, confined) if self._supervisor and is_guarded else None
        )
        try:
            with open(files + ".stdout", "ab") as out, open(files + ".stderr", "ab") as err:
                process = subprocess.Popen(
                    argv, env=env, cwd=cwd, stdout=out, stderr=err, start_new_session=True, preexec_fn=enter
                )
        except (OSError, ValueError) as error:
            return {"error": str(error)}
        except subprocess.SubprocessError:
            return {"error": "the kernel refused to set up the sandbox"}
        process.returncode = 0  # The reaper waits for the process, so Popen must not.
        return {"pids": [process.pid]}


def _quit(folder: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINATING_SIGNALS)
    _end_all()
    for link in glob.glob(os.path.join(glob.escape(folder), SPARES_LINK.format("*"))):
        shutil.rmtree(os.path.realpath(link), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _end_all() -> None:
    """Kill and reap every descendant. This loops, because a process may fork just before it is killed."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in linux.descendants(os.getpid()):
                linux.signal_descendant(pid, os.getpid(), signal.SIGKILL)
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
