"""The main loop of the recording process, which serves one pytest and its children.

Most suites have tests that start no ranks, and most tests pass. So the harness is imported only when the
first child joins, and the checks and reports only when the first record is kept.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from faultlab.harness.loop import Loop
from faultlab.protocol.recording import TESTS_FILE
from faultlab.protocol.wire import Message, Wire
from faultlab.system import linux

if TYPE_CHECKING:
    from faultlab.recording.launches import Launches

_NO_RANKS = "no child process was seen to use torch.distributed"
_DYING_S = 1.0  # A process's sockets close a moment before it counts as ended.


class Session(NamedTuple):
    """The pytest that this process serves."""

    folder: str  # This process's private folder, which it removes.
    pid: int
    argv: list[str]
    path: list[str]  # pytest's `sys.path`, which has faultlab's dependencies
    root: str
    out: str
    # xdist's controller reads here what no report can bring it: a line for each such record, with the test
    # and the page. This process locks the file for as long as it may add to it.
    note: str | None


class Test(NamedTuple):
    since_s: float
    name: str | None  # This is None between tests.


class Failure(NamedTuple):
    text: str
    status: int = 1  # how a pytest with only this test would have ended, as `Popen.returncode` says it
    is_cut_short: bool = False  # The test did not end by itself.


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # It ends with pytest, and not before.
        signal.signal(number, signal.SIG_IGN)
    channel, listener = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:])
    pytest = Wire(channel)
    with contextlib.suppress(EOFError):
        session = Session(**pytest.reply())
        sys.path += session.path
        try:
            _Server(session, pytest, listener).serve()
        finally:
            shutil.rmtree(session.folder, ignore_errors=True)
    os._exit(0)


class _Server:
    def __init__(self, session: Session, pytest: Wire, listener: socket.socket) -> None:
        self._session, self._pytest, self._listener, self._loop = session, pytest, listener, Loop()
        self._launches: Launches | None = None
        self._problems: list[str] = []
        self._tests, self._test = (
            os.open(os.path.join(session.folder, TESTS_FILE), os.O_RDONLY),
            Test(0, None),
        )
        self._unread = b""
        self._kept: Test | None = None
        self._is_over = False
        self._note = None
        with contextlib.suppress(OSError):
            if session.note:
                self._note = os.open(session.note, os.O_WRONLY | os.O_APPEND)
                fcntl.flock(self._note, fcntl.LOCK_EX)
        # The socket does not close when pytest dies, if a fork of pytest holds it.
        self._pidfd = linux.pidfd_open(session.pid)

    def serve(self) -> None:
        if self._pidfd is None:
            return
        loop = self._loop
        loop.watch(self._listener.fileno(), self._accept)
        while not self._is_over:
            for fd in (self._pytest.fileno(), self._pidfd):
                loop.watch(fd, lambda: None)
            try:
                try:
                    loop.run_until(self._has_news, float("inf"))
                finally:  # The loop turns while a record is kept, too.
                    loop.unwatch(self._pytest.fileno())
                    loop.unwatch(self._pidfd)
            except Exception as error:
                self._start_afresh(error)
            else:
                self._attend_to_pytest()

    def _has_news(self) -> bool:
        return any(linux.is_readable(fd) for fd in (self._pytest.fileno(), self._pidfd) if fd is not None)

    def _start_afresh(self, error: Exception) -> None:
        """Drop all launches, so that no rank is left waiting for an answer."""
        self._note_problem(f"the recording broke, and lost the ranks that were running ({_text(error)})")
        self._loop.drop_timers()
        launches, self._launches = self._launches, None
        if launches:
            launches.close()

    def _note_problem(self, problem: str) -> None:
        name = self.running_test().name
        self._problems.append(f"{name}: {problem}" if name else problem)

    def running_test(self) -> Test:
        while chunk := os.read(self._tests, 1 << 20):
            lines, _, self._unread = (self._unread + chunk).rpartition(b"\n")
            if lines:
                self._test = Test(*json.loads(lines.rpartition(b"\n")[2]))
        return self._test

    # pytest's children

    def _accept(self) -> None:
        connection = Wire(self._listener.accept()[0])
        self._loop.watch(connection.fileno(), lambda: self._read_child(connection))

    def _read_child(self, connection: Wire) -> None:
        """Answer the one request of a connection. A child that gets no answer goes on unobserved."""
        try:
            requests = connection.read()
        except EOFError:
            requests = [{"ask": None}]
        if not requests:
            return
        self._loop.unwatch(connection.fileno())
        with contextlib.closing(connection):
            answer = self._answer_child(requests[0])
            with contextlib.suppress(OSError):
                connection.send(**answer)

    def _answer_child(self, request: Message) -> Message:
        if request["ask"] == "broken":
            self._note_problem(f"a child process could not be observed ({request['error']})")
        if request["ask"] != "join" or request["pid"] == self._session.pid:
            return {}
        if not self._launches:
            from faultlab.recording.launches import Launches

            self._launches = Launches(self._session, self._loop, self.running_test, self._note_problem)
        return self._launches.join(request)

    # pytest

    def _attend_to_pytest(self) -> None:
        requests = None
        if linux.is_readable(self._pytest.fileno()):
            with contextlib.suppress(EOFError):
                requests = self._pytest.read()
        if requests is None:
            self._is_over = True
            self._keep_last()
        for request in requests or ():
            if request["ask"] == "finish":
                self._is_over, answer = True, {"problems": self._masked(self._problems)}
            else:
                answer = self._on_keep(request)
            try:
                self._pytest.send(**answer)
            except OSError:
                self._announce(answer)

    def _on_keep(self, request: Message) -> Message:
        is_interrupted = request["is_interrupted"]
        failure = Failure(request["failure"], -signal.SIGINT if is_interrupted else 1, is_interrupted)
        answer = self._keep(failure, request["variables"].items())
        if is_interrupted and self._note is not None:
            self._announce(answer)
        return answer

    def _keep_last(self) -> None:
        """Keep the record of the test during which pytest has ended, if there is one."""
        assert self._pidfd is not None
        if not (self._launches and self.running_test().name and self._kept != self._test):
            return
        if not linux.is_readable(self._pidfd, _DYING_S):  # pytest lives on, and has given up on this process.
            return
        from faultlab.harness.processes.process_table import status_of

        status = status_of(self._session.pid, self._pidfd)
        code = 1 if not status else os.waitstatus_to_exitcode(status)
        self._announce(self._keep(Failure("pytest ended while this test was running.", code, True), ()))

    def _keep(self, failure: Failure, variables: Iterable[tuple[str, str]]) -> Message:
        self._kept = test = self.running_test()
        if not self._launches:
            return {"why_not": _NO_RANKS}
        try:
            from faultlab.recording import keeping

            for launch in self._launches.candidates(test):
                if page := keeping.keep(self._session, launch, test, failure, variables):
                    return {"page": str(page)}
        except Exception as error:
            return {"why_not": self._masked([f"the record could not be written ({_text(error)})"])[0]}
        return {"why_not": _NO_RANKS}

    def _announce(self, answer: Message) -> None:
        """Say where a record is that pytest cannot report."""
        if page := answer.get("page"):
            with contextlib.suppress(OSError):
                if self._note is not None:
                    os.write(self._note, json.dumps([self._test.name, page]).encode() + b"\n")
                else:
                    os.write(2, os.fsencode(f"\nfaultlab: pytest ended during a test; its record: {page}\n"))

    def _masked(self, problems: list[str]) -> list[str]:
        if not problems:
            return []
        from faultlab.recording.keeping import secrets_in
        from faultlab.scenario.secrets import Secrets

        secrets = Secrets(secrets_in(os.environ.items()))
        return [secrets.mask(problem) for problem in dict.fromkeys(problems)]


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
