"""pytest's end of the recording process.

A test may have patched `os`, `time` or `socket` by the time of its report, so this holds what it calls.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from typing import Any

from faultlab.harness.processes.interpreters import python_calling
from faultlab.protocol import wire
from faultlab.protocol.plan import CONTROL_SOCKET
from faultlab.protocol.recording import TESTS_FILE

_ANSWER_S = 120.0  # The page of a history with millions of calls takes about this long.
_LEAVING_S = 10.0


class Client:
    """Starts the recording process, and talks to it. A method raises OSError or EOFError if that is gone."""

    def __init__(self, **session: Any) -> None:
        """`session` holds the fields of `server.Session`, apart from the folder and the pid."""
        self._write, self._now, self._quote = os.write, time.monotonic, json.JSONEncoder().encode
        self.folder = tempfile.mkdtemp(prefix="faultlab-")
        try:
            self._tests = os.open(os.path.join(self.folder, TESTS_FILE), os.O_WRONLY | os.O_CREAT, 0o600)
            self._wire = self._start()
            self._wire.send(folder=self.folder, pid=os.getpid(), **session)
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _start(self) -> wire.Wire:
        """Start the process through a shell that leaves at once, since a test may end all of its children.

        The process shares pytest's stderr. Whoever reads that to its end thus waits for the last record.
        """
        ours, theirs = socket.socketpair()
        with theirs, wire.listen(os.path.join(self.folder, CONTROL_SOCKET)) as listener:
            fds = theirs.fileno(), listener.fileno()
            command = [*python_calling("faultlab.recording.server", "main", "-I", "-S"), *map(str, fds)]
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
                cwd="/",
                check=False,
            )
        ours.settimeout(_ANSWER_S)
        return wire.Wire(ours)

    def note_test(self, name: str | None) -> None:
        """Note that a test begins, or with None that it has ended. This wakes no process."""
        self._write(self._tests, f"[{self._now()},{self._quote(name) if name else 'null'}]\n".encode())

    def keep(self, failure: str, *, is_interrupted: bool = False) -> wire.Message:
        """Keep the record of the running test. The answer has its `page`, or says `why_not`."""
        return self._ask("keep", failure=failure, is_interrupted=is_interrupted, variables=dict(os.environ))

    def finish(self) -> list[str]:
        """Have the process remove its folder and leave. Return what it could not record."""
        self._wire.socket.settimeout(_LEAVING_S)
        problems: list[str] = self._ask("finish")["problems"]
        return problems

    def close(self) -> None:
        self._wire.close()
        os.close(self._tests)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ask(self, request: str, **fields: Any) -> wire.Message:
        self._wire.send(ask=request, **fields)
        return self._wire.reply()
