"""Serves a launcher's Python children with forks.

Before its first line, the launcher forks a server. When it starts this same Python, through `subprocess` or
`multiprocessing`, the server clones itself as a sibling. So the new process is the launcher's real child, and
is waited for, signalled and seen in /proc like any other. Whatever a fork could not be true to starts cold.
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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from faultlab.observe import tap
from faultlab.protocol import wire
from faultlab.rank.control import moved_high
from faultlab.system import linux
from faultlab.warm import cloning, python_command
from faultlab.warm import cloning as inheritance
from faultlab.warm.cloning import HELPER_NAME, Inheritance, is_helper
from faultlab.warm.python_command import PythonCommand

_MOST_DESCRIPTORS = 250  # in one message
_ENDED: wire.Message = {"cold": "its parent's fork server has ended"}

# The arguments of `_posixsubprocess.fork_exec`.
_ARGUMENTS = (
    *("argv", "paths", "close_fds", "pass_fds", "cwd", "env", "stdin", "_", "_", "stdout", "_", "stderr"),
    *("_", "errors", "_", "new_session"),
    *(("group",) if sys.version_info >= (3, 11) else ()),
    *("gid", "groups", "uid", "umask", "preexec_fn"),
)


@dataclass(frozen=True)
class Start:
    """A process that is asked for."""

    command: PythonCommand
    env: dict[str, str]
    cwd: str


@dataclass(frozen=True)
class Service:
    """What the server leaves to its owner."""

    obstacle: Callable[[Start], str | None]  # why a fork of the server will not do
    run: Callable[[Start, Callable[[], None]], NoReturn]  # in the fork; it calls back to unblock signals
    on_cold_start: Callable[[str, str], None]  # in the launcher, with the program and the reason


def start(service: Service, prepare: Callable[[], object] = lambda: None) -> None:
    """Call it in the main thread, while there is no other. The server calls `prepare` before it answers."""
    global _client
    ours, theirs = socket.socketpair()
    _client = None
    with theirs:
        pid = _fork_server(service, theirs, lambda connection: _repeated(connection, prepare))
    _client = _Client(service, pid, socket.socket(fileno=moved_high(ours.detach())))
    _tap_launcher()


def listen(service: Service, path: str) -> None:
    """A server whose clones are this process's children, whoever asks for them."""
    with wire.listen(path) as listener:
        _fork_server(service, listener, _accepted)


def ask_at(path: str, start: Start, inherited: Inheritance) -> wire.Message:
    descriptors = {fd: fd for fd in inheritance.inheritable_descriptors()}
    try:
        with contextlib.closing(wire.connect(path)) as line:
            return _request(line, start, inherited, descriptors)
    except (OSError, EOFError):
        return _ENDED


def dismiss_inherited() -> None:
    """Ends the server of a shell that has replaced itself with this process."""
    for pid in linux.children(os.getpid()):
        if is_helper(pid):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def become(start: Start, inherited: Inheritance, descriptors: dict[int, int]) -> None:
    """Does to this process what `execve` would, apart from running the program."""
    inherited.take()
    os.chdir(start.cwd)
    cloning.show_as(start.command.name, start.command.argv, start.env)
    os.environ.clear()
    os.environ.update(start.env)
    inheritance.keep_only(descriptors)


# In the server

_Lines = Callable[[socket.socket], Iterator[wire.Wire]]  # the connection of each request in turn


def _fork_server(service: Service, end: socket.socket, lines: _Lines) -> int:
    parent, traits = os.getpid(), inheritance.fixed_traits()
    return os.fork() or _serve(service, end, lines, parent, traits)


def _serve(
    service: Service, end: socket.socket, lines: _Lines, parent: int, traits: dict[str, object]
) -> NoReturn:
    """It keeps out of the program's way: it holds none of its files, and no signal but SIGKILL ends it."""
    try:
        cloning.set_name(HELPER_NAME)
        cloning.die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        os.setpgid(0, 0)
        nowhere, fd = os.open(os.devnull, os.O_RDWR), moved_high(end.detach())
        inheritance.keep_only({0: nowhere, 1: nowhere, 2: nowhere, fd: fd})
        requests = lines(socket.socket(fileno=fd)) if os.getppid() == parent else ()
        made = next(filter(None, (_answer(service, line, traits) for line in requests)))
    except BaseException:  # the launcher then starts its children cold, and says so
        os._exit(0)
    service.run(*made)


def _repeated(connection: socket.socket, prepare: Callable[[], object]) -> Iterator[wire.Wire]:
    prepare()
    return itertools.repeat(wire.Wire(connection))


def _accepted(listener: socket.socket) -> Iterator[wire.Wire]:
    while True:
        with listener.accept()[0] as connection:
            try:
                yield wire.Wire(connection)
            except GeneratorExit:  # in a clone, which has closed it
                listener.detach()
                raise


def _answer(
    service: Service, line: wire.Wire, traits: dict[str, object]
) -> tuple[Start, Callable[[], None]] | None:
    """Returns something only in the new process."""
    fds = socket.recv_fds(line.socket, 1, _MOST_DESCRIPTORS)[1]
    request = line.reply()
    start = Start(PythonCommand(**request["command"]), request["env"], request["cwd"])
    changed = [name for name, value in traits.items() if request["traits"][name] != value]
    reason = f"its parent has changed its {changed[0]}" if changed else service.obstacle(start)
    try:
        pid = reason or cloning.fork_sibling()
    except OSError as error:
        pid = reason = f"the kernel refuses {error.filename} ({error.strerror})"
    if pid:
        for fd in fds:
            os.close(fd)
        if reason:
            line.send(cold=reason)
        return None
    inherited, reply = Inheritance(**request["inherited"]), max([*request["numbers"], 2]) + 1
    answer = line.socket.detach()
    try:
        become(start, inherited, dict(zip(request["numbers"], fds, strict=True)) | {reply: answer})
    except OSError as error:
        os.write(answer, wire.encode({"cold": str(error), "failed": os.getpid()}))
        raise
    # Only now, as `Popen` returns only after `execve`.
    os.write(reply, wire.encode({"pid": os.getpid()}))
    os.close(reply)
    return start, inherited.unblock


# In the launcher


def _request(
    line: wire.Wire, start: Start, inherited: Inheritance, descriptors: dict[int, int]
) -> wire.Message:
    socket.send_fds(line.socket, [b"!"], list(descriptors.values()), socket.MSG_NOSIGNAL)
    line.send(
        **vars(start), inherited=inherited, numbers=list(descriptors), traits=inheritance.fixed_traits()
    )
    return line.reply()


class _Client:
    def __init__(self, service: Service, pid: int, connection: socket.socket) -> None:
        self.launcher = os.getpid()
        self._service, self._pid = service, pid
        self._line: wire.Wire | None = wire.Wire(connection)
        self._identity = os.fstat(connection.fileno()).st_ino
        self._lock = threading.RLock()
        self._is_asking = False

    def spawn(self, given: dict[str, Any]) -> int | None:
        """None if it is to be started as usual."""
        cwd = os.path.join(os.getcwd(), os.fsdecode(given["cwd"] or ""))
        env = _environment(given["env"])
        argv, paths = ([os.fsdecode(word) for word in given[name]] for name in ("argv", "paths"))
        if not (os.path.isdir(cwd) and (command := python_command.parse(argv, paths, env, cwd))):
            return None
        descriptors = _descriptors(given)
        if given["preexec_fn"]:
            answer: wire.Message = {"cold": "it is started with a `preexec_fn`"}
        elif any(given[name] is not None for name in ("gid", "groups", "uid")):
            answer = {"cold": "it is started as another user or group"}
        elif len(descriptors) > _MOST_DESCRIPTORS:
            answer = {"cold": f"it inherits more than {_MOST_DESCRIPTORS} descriptors"}
        else:
            answer = self._ask(Start(command, env, cwd), _inheritance(given), descriptors)
        if "failed" in answer:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(int(answer["failed"]), 0)
        if "cold" in answer:
            self._service.on_cold_start(command.title, answer["cold"])
            return None
        return int(answer["pid"])

    def stop(self) -> None:
        """The server ends when its connection does."""
        with self._lock:
            if self._is_connected() and self._line:
                self._line.socket.shutdown(socket.SHUT_RDWR)
                self._line.close()
                self._line = None
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(self._pid, 0)

    def _is_connected(self) -> bool:
        """The program may have closed the descriptor, and have a file of its own there now."""
        with contextlib.suppress(OSError):
            if self._line and os.fstat(self._line.fileno()).st_ino == self._identity:
                return True
        if self._line:
            self._line.socket.detach()
            self._line = None
        return False

    def _ask(self, start: Start, inherited: Inheritance, descriptors: dict[int, int]) -> wire.Message:
        with self._lock:
            # It is still asking if a signal handler has interrupted that, or has raised.
            if self._is_connected() and self._line and not self._is_asking:
                self._is_asking = True
                with contextlib.suppress(OSError, EOFError):
                    answer = _request(self._line, start, inherited, descriptors)
                    self._is_asking = False
                    return answer
        return _ENDED


_client: _Client | None = None


def _environment(entries: Sequence[bytes] | None) -> dict[str, str]:
    """With none given, it is the C library's, which `os.putenv` and native code change too."""
    pairs = (
        os.fsdecode(entry).partition("=") for entry in (cloning.environ() if entries is None else entries)
    )
    return {name: value for name, _, value in pairs if name}


def _descriptors(given: dict[str, Any]) -> dict[int, int]:
    inheritable = inheritance.inheritable_descriptors()
    kept = [fd for fd in inheritable if fd <= 2 or not given["close_fds"]]
    passed = [fd for fd in given["pass_fds"] if fd != given["errors"]]
    streams = {fd: given[name] for fd, name in enumerate(("stdin", "stdout", "stderr")) if given[name] >= 0}
    return {fd: fd for fd in (*kept, *passed)} | streams


def _inheritance(given: dict[str, Any]) -> Inheritance:
    group = given.get("group", -1)
    return Inheritance.of_this_thread(
        None if given["new_session"] else os.getpgid(0) if group < 0 else group,
        given["umask"] if given["umask"] >= 0 else None,
    )


def _own_client() -> _Client | None:
    """A fork of the launcher is not the server's parent."""
    return _client if _client and _client.launcher == os.getpid() else None


@functools.cache
def _tap_launcher() -> None:
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]
    tap.replace(_posixsubprocess, "fork_exec", _serving, aliases_in="subprocess")
    for name, is_any in (
        ("wait", lambda *_: True),
        ("wait3", lambda *_: True),
        ("wait4", lambda pid=1, *_: pid == -1),
        ("waitpid", lambda pid=1, *_: pid == -1),
        ("waitid", lambda kind=None, *_: kind == os.P_ALL),
    ):
        tap.replace(os, name, functools.partial(_without_server, is_any))


def _serving(fork_exec: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(fork_exec)
    def served(*args: Any) -> int:
        try:
            client, pid = _own_client(), None
            with contextlib.suppress(OSError, ValueError, TypeError):  # the real call reports what is wrong
                pid = client.spawn(dict(zip(_ARGUMENTS, args, strict=False))) if client else None
            return pid or fork_exec(*args)
        except BaseException as error:
            tap.hide_frames(error)
            raise

    return served


def _without_server(is_any: Callable[..., bool], wait: Callable[..., Any]) -> Callable[..., Any]:
    """A program that waits until it has no child left would wait for the server indefinitely."""

    @functools.wraps(wait)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        try:
            if is_any(*args) and (client := _own_client()):
                client.stop()
            return wait(*args, **kwargs)
        except BaseException as error:
            tap.hide_frames(error)
            raise

    return waiting
