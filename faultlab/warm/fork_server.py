"""Starts a launcher's Python children as forks.

Before its first line, the launcher forks a server, which keeps the clean state of a process that has only
done the imports. `subprocess` and `multiprocessing` start every child through `fork_exec`, which is tapped.
If the child is this same Python, the tap sends its command line and descriptors to the server, and the server
clones itself. The clone is the launcher's real child, so waiting, signals and /proc work as usual. Whenever
a clone could differ from a new Python, or anything fails, the tap must fall back to the real `fork_exec`.
"""

from __future__ import annotations

import _posixsubprocess
import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from faultlab.observe import tap
from faultlab.protocol import wire
from faultlab.rank.control import moved_high
from faultlab.system import linux
from faultlab.warm import cloning, import_log, python_command
from faultlab.warm.cloning import HELPER_NAME, Inheritance, is_helper
from faultlab.warm.python_command import PythonCommand

_MOST_DESCRIPTORS = 250  # Linux passes at most 253 in one message.
_ENDED: wire.Message = {"cold": "its parent's fork server has ended"}

# These name the arguments of `_posixsubprocess.fork_exec`.
_ARGUMENTS = (
    *("argv", "paths", "close_fds", "pass_fds", "cwd", "env", "stdin", "_", "_", "stdout", "_", "stderr"),
    *("_", "errors", "_", "new_session"),
    *(("group",) if sys.version_info >= (3, 11) else ()),
    *("gid", "groups", "uid", "umask", "preexec_fn"),
)


@dataclass(frozen=True)
class Start:
    """A request to start a Python process."""

    command: PythonCommand
    env: dict[str, str]
    cwd: str


class Service(Protocol):
    """What the server leaves to `commands.Commands`, which documents these methods."""

    def why_cold(self, start: Start) -> str | None: ...

    def run(self, start: Start, unblock: Callable[[], None]) -> NoReturn: ...


def start(service: Service, prepare: Callable[[], object] = lambda: None) -> None:
    """Fork a server for this process, which must have one thread. The server first calls `prepare`."""
    global _client
    ours, theirs = socket.socketpair()
    _client = None
    with theirs:
        pid = _fork_server(service, theirs, lambda connection: _repeated(connection, prepare))
    _client = _Client(pid, socket.socket(fileno=moved_high(ours.detach())))
    _tap_launcher()


def note_cold_children() -> None:
    """In a process that has no server, log whether one would have been of use."""
    global _client
    _client = None
    _tap_launcher()


def listen(service: Service, path: str) -> None:
    """Fork a server that any process can reach at `path`. Its clones are this process's children."""
    with wire.listen(path) as listener:
        _fork_server(service, listener, _accepted)


def ask_at(path: str, start: Start, inherited: Inheritance) -> wire.Message:
    """Ask the server at `path` for a process that has the descriptors of this one."""
    descriptors = {fd: fd for fd in cloning.open_descriptors(only_inheritable=True)}
    try:
        with contextlib.closing(wire.connect(path)) as connection:
            return _request(connection, start, inherited, descriptors)
    except (OSError, EOFError):
        return _ENDED


def inherited_server() -> int | None:
    """Return the server of a shell that has replaced itself with this process through `exec`, if any."""
    return next(filter(is_helper, linux.children(os.getpid())), None)


def take_over(pid: int, path: str, start: Start) -> str | None:
    """Use the inherited server. If it could not even start this process, end it, and return why."""
    global _client
    try:
        connection = wire.connect(path)
        _client = _Client(pid, socket.socket(fileno=moved_high(connection.socket.detach())))
        reason = _client.why_cold(start)
    except OSError:
        reason = _ENDED["cold"]
    if not reason:
        _tap_launcher()
        return None
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    _client = None
    return reason


def become(start: Start, inherited: Inheritance, descriptors: dict[int, int]) -> None:
    """Do to this process what `execve` would, apart from running the program."""
    inherited.apply()
    os.chdir(start.cwd)
    cloning.show_as(start.command.name, start.command.argv, start.env)
    os.environ.clear()
    os.environ.update(start.env)
    cloning.keep_only(descriptors)


# In the server

_Connections = Callable[[socket.socket], Iterator[wire.Wire]]  # yields the connection of each request in turn


def _fork_server(service: Service, end: socket.socket, connections: _Connections) -> int:
    """Fork the server, and return its pid. It holds none of the program's files, and only SIGKILL ends it."""
    parent, traits = os.getpid(), cloning.fixed_traits()
    if pid := os.fork():
        return pid
    try:
        linux.name_this_thread(HELPER_NAME)
        cloning.die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        os.setpgid(0, 0)
        nowhere, fd = os.open(os.devnull, os.O_RDWR), moved_high(end.detach())
        cloning.keep_only({0: nowhere, 1: nowhere, 2: nowhere, fd: fd})
        if os.getppid() != parent:  # The parent has died before `die_with_parent`.
            os._exit(0)
        answers = (
            _answer(service, connection, traits) for connection in connections(socket.socket(fileno=fd))
        )
        start, unblock = next(answer for answer in answers if answer)
    except BaseException:  # The launcher then starts its children cold, and says so.
        os._exit(0)
    return service.run(start, unblock)  # Only a clone gets here.


def _repeated(connection: socket.socket, prepare: Callable[[], object]) -> Iterator[wire.Wire]:
    prepare()
    return itertools.repeat(wire.Wire(connection))


def _accepted(listener: socket.socket) -> Iterator[wire.Wire]:
    while True:
        with listener.accept()[0] as connection:
            try:
                yield wire.Wire(connection)
                if _peer(connection) == os.getppid():  # The parent has taken this server over.
                    while True:
                        yield wire.Wire(connection)
            except GeneratorExit:  # This is a clone, which has closed the descriptor already.
                listener.detach()
                raise


def _peer(connection: socket.socket) -> int:
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # The credentials begin with the pid.


def _answer(
    service: Service, connection: wire.Wire, traits: dict[str, object]
) -> tuple[Start, Callable[[], None]] | None:
    """Answer one request. Return None in the server, and the arguments of `Service.run` in a clone."""
    fds = socket.recv_fds(connection.socket, 1, _MOST_DESCRIPTORS)[1]
    request = connection.reply()
    start = Start(PythonCommand(**request["command"]), request["env"], request["cwd"])
    changed = [name for name, value in traits.items() if request["traits"][name] != value]
    reason = f"its parent has changed its {changed[0]}" if changed else service.why_cold(start)
    if not request["inherited"]:  # This only asks whether a clone would do.
        connection.send(cold=reason)
        return None
    try:
        is_clone = not reason and cloning.fork_sibling() == 0
    except OSError as error:
        is_clone, reason = False, f"the kernel refuses {error.filename} ({error.strerror})"
    if not is_clone:
        for fd in fds:
            os.close(fd)
        if reason:
            connection.send(cold=reason)
        return None
    inherited, reply = Inheritance(**request["inherited"]), max([*request["numbers"], 2]) + 1
    answer = connection.socket.detach()
    try:
        become(start, inherited, dict(zip(request["numbers"], fds, strict=True)) | {reply: answer})
    except OSError as error:
        os.write(answer, wire.encode({"cold": str(error), "failed": os.getpid()}))
        raise
    # The answer comes last, because a real `Popen` returns only after `execve`.
    os.write(reply, wire.encode({"pid": os.getpid()}))
    os.close(reply)
    return start, inherited.unblock


# In the launcher


def _request(
    connection: wire.Wire, start: Start, inherited: Inheritance | None, descriptors: dict[int, int]
) -> wire.Message:
    socket.send_fds(connection.socket, [b"!"], list(descriptors.values()), socket.MSG_NOSIGNAL)
    connection.send(
        **vars(start), inherited=inherited, numbers=list(descriptors), traits=cloning.fixed_traits()
    )
    return connection.reply()


class _Client:
    """The launcher's connection to its server."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.launcher = os.getpid()
        self._pid = pid
        self._connection: wire.Wire | None = wire.Wire(connection)
        self._identity = os.fstat(connection.fileno()).st_ino
        self._lock = threading.RLock()
        self._is_asking = False

    def spawn(self, given: dict[str, Any]) -> int | None:
        """Return the pid of a clone for these arguments of `fork_exec`, or None if it must start cold."""
        if (start := _python_started_by(given)) is None:
            return None
        descriptors = _descriptors(given)
        if given["preexec_fn"]:
            answer: wire.Message = {"cold": "it is started with a `preexec_fn`"}
        elif any(given[name] is not None for name in ("gid", "groups", "uid")):
            answer = {"cold": "it is started as another user or group"}
        elif len(descriptors) > _MOST_DESCRIPTORS:
            answer = {"cold": f"it inherits more than {_MOST_DESCRIPTORS} descriptors"}
        else:
            answer = self._ask(start, _inheritance(given), descriptors)
        if "failed" in answer:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(int(answer["failed"]), 0)
        if "cold" in answer:
            import_log.note_cold_start(start.command.title, answer["cold"])
            return None
        return int(answer["pid"])

    def why_cold(self, start: Start) -> str | None:
        """Return why the server would not start this command, if it would not. Nothing is started."""
        reason: str | None = self._ask(start, None, {})["cold"]
        return reason

    def stop(self) -> None:
        """Close the connection, which ends the server, and reap the server."""
        with self._lock:
            if connection := self._checked_connection():
                connection.socket.shutdown(socket.SHUT_RDWR)
                connection.close()
                self._connection = None
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(self._pid, 0)

    def _checked_connection(self) -> wire.Wire | None:
        """Return the connection, unless the program has closed it, and perhaps reused its descriptor."""
        if self._connection:
            with contextlib.suppress(OSError):
                if os.fstat(self._connection.fileno()).st_ino == self._identity:
                    return self._connection
            self._connection.socket.detach()
            self._connection = None
        return None

    def _ask(self, start: Start, inherited: Inheritance | None, descriptors: dict[int, int]) -> wire.Message:
        with self._lock:
            # A request is still open if a signal handler has interrupted it, or has raised during it.
            if (connection := self._checked_connection()) and not self._is_asking:
                self._is_asking = True
                with contextlib.suppress(OSError, EOFError):
                    answer = _request(connection, start, inherited, descriptors)
                    self._is_asking = False
                    return answer
        return _ENDED


_client: _Client | None = None


def _python_started_by(given: dict[str, Any]) -> Start | None:
    """Return what these arguments of `fork_exec` start, if it is this same Python."""
    cwd = os.path.join(os.getcwd(), os.fsdecode(given["cwd"] or ""))
    env = cloning.environment_of(given["env"])
    argv, paths = ([os.fsdecode(word) for word in given[name]] for name in ("argv", "paths"))
    command = python_command.parse(argv, paths, env, cwd) if os.path.isdir(cwd) else None
    return Start(command, env, cwd) if command else None


def _descriptors(given: dict[str, Any]) -> dict[int, int]:
    inheritable = cloning.open_descriptors(only_inheritable=True)
    kept = [fd for fd in inheritable if fd <= 2 or not given["close_fds"]]
    passed = [fd for fd in given["pass_fds"] if fd != given["errors"]]
    streams = {fd: given[name] for fd, name in enumerate(("stdin", "stdout", "stderr")) if given[name] >= 0}
    return {fd: fd for fd in (*kept, *passed)} | streams


def _inheritance(given: dict[str, Any]) -> Inheritance:
    group = given.get("group", -1)
    if group < 0:
        group = os.getpgid(0)
    umask = given["umask"] if given["umask"] >= 0 else None
    return Inheritance.of_this_thread(None if given["new_session"] else group, umask)


def _own_client() -> _Client | None:
    """Return the client, unless this is a fork of the launcher. Clones would not be its children."""
    return _client if _client and _client.launcher == os.getpid() else None


@functools.cache
def _tap_launcher() -> None:
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]
    tap.replace(_posixsubprocess, "fork_exec", _serving, aliases_in="subprocess")
    for name, is_for_any_child in (
        ("wait", lambda *_: True),
        ("wait3", lambda *_: True),
        ("wait4", lambda pid=1, *_: pid == -1),
        ("waitpid", lambda pid=1, *_: pid == -1),
        ("waitid", lambda kind=None, *_: kind == os.P_ALL),
    ):
        tap.replace(os, name, functools.partial(_without_server, is_for_any_child))


def _serving(fork_exec: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(fork_exec)
    def served(*args: Any) -> int:
        try:
            client, pid = _own_client(), None
            with contextlib.suppress(OSError, ValueError, TypeError):  # The real call reports the mistake.
                given = dict(zip(_ARGUMENTS, args, strict=False))
                if client:
                    pid = client.spawn(given)
                elif not _client and _python_started_by(given):
                    import_log.note_python_below_rank()
            return pid or fork_exec(*args)
        except BaseException as error:
            tap.hide_frames(error)
            raise

    return served


def _without_server(is_for_any_child: Callable[..., bool], wait: Callable[..., Any]) -> Callable[..., Any]:
    """Stop the server before a wait for any child, which could otherwise wait for the server for ever."""

    @functools.wraps(wait)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        try:
            if is_for_any_child(*args) and (client := _own_client()):
                client.stop()
            return wait(*args, **kwargs)
        except BaseException as error:
            tap.hide_frames(error)
            raise

    return waiting
