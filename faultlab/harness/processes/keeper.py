"""The keeper: ancestor of every process of a run, and the one that cleans up if the harness is killed.

It has a session of its own, so no signal to the harness's group reaches it, and adopts orphans, so
that even a process that calls `setsid` stays its descendant.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

from faultlab.protocol.wire import Message, Wire
from faultlab.system import linux
from faultlab.system.reaper import Reaper

_PR_SET_CHILD_SUBREAPER = 36
_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> None:
    fd, harness, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.set_inheritable(fd, False)
    linux.libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A harness in the background ignores some signals, and its programs must not inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for number in _ENDINGS:
        signal.signal(number, lambda *_: _quit(folder))
    try:
        # Its socket would not tell of the harness's death: a fork of the harness keeps it open.
        gone = linux.pidfd_open(harness)
        if gone is not None and os.getppid() == harness:
            Reaper(Wire(socket.socket(fileno=fd))).serve(_spawn, until=gone)
    finally:
        _quit(folder)


def _quit(folder: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
    _end_all()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _spawn(request: Message) -> Message:
    try:
        with open(request["files"] + ".stdout", "ab") as out, open(request["files"] + ".stderr", "ab") as err:
            process = subprocess.Popen(
                request["argv"],
                env=request["env"],
                cwd=request["cwd"],
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        return {"error": str(error)}
    process.returncode = 0  # the reaper waits for it, so Popen must not
    return {"pids": [process.pid]}


def _end_all() -> None:
    """In a loop, since a process may fork just before it is killed."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in linux.descendants(os.getpid()):
                linux.signal_descendant(pid, os.getpid(), signal.SIGKILL)
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
