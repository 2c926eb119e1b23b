"""Warm commands: a fork runs the command line that a new Python would have run.

| A launcher that | is | and its Python children are |
|---|---|---|
| is the command | a fork of the warm parent | forks of its fork server |
| the command, a shell, waits for | a fork of the shell's fork server | the same |
| anything else starts | a new Python, which imports once | the same |
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import resource
import select
import signal
import site
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from typing import NoReturn

from faultlab.adapters import is_launcher
from faultlab.observe import sites
from faultlab.protocol.plan import FOLDER_VARIABLE, LAUNCHER_VARIABLE
from faultlab.rank import control
from faultlab.rank.control import open_to_append
from faultlab.rank.startup import session
from faultlab.system import linux
from faultlab.warm import cloning, fork_server, import_log, preloading, python_command, tuning
from faultlab.warm import cloning as inheritance
from faultlab.warm.cloning import HELPER_NAME, Inheritance
from faultlab.warm.fork_server import Service, Start
from faultlab.warm.import_log import LEARNED_FILE, SHELL_SOCKET, Learned


class Commands:
    """Of a process that has preloaded torch. `join` makes a new process a part of the launch."""

    def __init__(self, join: Callable[[], None]) -> None:
        self._join = join
        self._variables = python_command.startup_variables(os.environ)
        self._path = python_command.python_path(os.environ, os.getcwd())
        self.service = Service(self.obstacle, self.run, import_log.note_cold_start)
        session.install_taps()
        preloading.preload_torch(tuning.point_modules())
        tuning.rehearse()

    def obstacle(self, start: Start) -> str | None:
        """Why a fork would differ from a new Python."""
        return (
            python_command.obstacle(start.command, start.env, start.cwd, self._variables)
            or self._obstacle_on_path(python_command.python_path(start.env, start.cwd))
            or preloading.obstacle_to_torch(start.env)
        )

    def _obstacle_on_path(self, path: list[str]) -> str | None:
        """A hidden module is looked up when the program imports it. These are there from the start."""
        if [folder for folder in path if folder in self._path] != self._path:
            return "its PYTHONPATH lacks a folder that its parent's has"
        for folder in set(path) - set(self._path):
            with contextlib.suppress(OSError):
                names = {file.partition(".")[0] for file in os.listdir(folder)}
                for name in names & {*sys.modules, "sitecustomize", "torch"} - {"__main__", "faultlab"}:
                    if (spec := PathFinder.find_spec(name, [folder])) and spec.origin:
                        return f"its PYTHONPATH has a module {name} of its own"
        return None

    def run(self, start: Start, unblock: Callable[[], None]) -> NoReturn:
        """In a fork that has become the process."""
        from faultlab.rank import shutdown
        from faultlab.rank.startup import script

        command = start.command
        import_log.begin(start.env.get(FOLDER_VARIABLE))
        if _may_start_ranks(start):
            fork_server.start(self.service)
        added = python_command.python_path(start.env, start.cwd)
        sys.path[:] = dict.fromkeys([*added, *(entry for entry in sys.path if entry not in self._path)])
        sys.executable = command.executable
        if spawn := preloading.module("multiprocessing.spawn"):  # it has noted the warm parent's
            spawn.set_executable(sys.executable)
        script.prepare(command.program)
        sys.orig_argv = command.argv
        tuning.reseed()

        def program() -> None:
            unblock()
            self._join()
            script.execute(command.program)

        shutdown.shut_down(shutdown.status_of(program))

    def run_python(self, start: Start, files: str) -> NoReturn:
        """In a fork of the warm parent."""
        inherited = Inheritance.of_this_thread(None)
        fork_server.become(start, inherited, _streams(files))
        self.run(start, inherited.unblock)

    def run_shell(self, argv: list[str], env: dict[str, str], cwd: str, files: str) -> NoReturn:
        """In a fork of the warm parent. The server stays the shell's child, so that its clones are too."""
        os.setsid()
        os.chdir(cwd)
        inheritance.keep_only(_streams(files))
        fork_server.listen(self.service, _shell_socket(env))
        for number in inheritance.PYTHON_IGNORES:
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, env)


def _streams(files: str) -> dict[int, int]:
    return {0: 0, 1: open_to_append(files + ".stdout"), 2: open_to_append(files + ".stderr")}


def _is_rank(env: Mapping[str, str]) -> bool:
    return "RANK" in env or "LOCAL_RANK" in env


def _may_start_ranks(start: Start) -> bool:
    return is_launcher(start.command.title) or not (_is_rank(start.env) or start.command.program[0] == "-c")


def _shell_socket(env: dict[str, str]) -> str:
    return os.path.join(env[FOLDER_VARIABLE], SHELL_SOCKET.format(env[LAUNCHER_VARIABLE]))


def refusal() -> str | None:
    """Why no fork of this process can stand in for a new Python."""
    for name in ("sitecustomize", "usercustomize"):
        if sites.is_users(getattr(sys.modules.get(name), "__file__", None) or site.__file__):
            return f"a {name} of your own has to run in each process"
    return cloning.refusal()


# In a new Python below a command


def warm_up_if_launcher(join: Callable[[], None]) -> None:
    """Before the first line. It returns unless a fork has run the launcher in this process's place."""
    if preloading.has_torch():  # this is a fork
        return
    folder, command = os.environ[FOLDER_VARIABLE], python_command.of_this_process()
    known = Learned.parse(json.loads(linux.read(os.path.join(folder, LEARNED_FILE))))
    has_started_ranks = command.title in known.launchers and not _is_rank(os.environ)
    if not (is_launcher(command.title) or has_started_ranks):
        return
    import_log.begin(folder)
    if reason := refusal():
        import_log.note_cold_start(f"each child of {command.title}", reason)
        return
    start = Start(command, dict(os.environ), os.getcwd())
    if reason := _hand_over(start):
        import_log.note_cold_start(command.title, f"{reason}; it imported once for all its children")
    try:
        commands = Commands(join)
    except ImportError:  # the launcher's own import will show why
        return
    from faultlab.rank import shutdown

    tuning.freeze()
    fork_server.start(commands.service, functools.partial(_preload, known))
    shutdown.make_lean()


def _preload(known: Learned) -> None:
    """In the server, while the launcher goes on."""
    os.mkdir(folder := os.path.join(os.environ[FOLDER_VARIABLE], f"preloading-{os.getpid()}"))
    os.chdir(folder)
    if left_out := preloading.preload(known):
        import_log.note_left_out(left_out)
        os._exit(0)
    tuning.freeze()


def _hand_over(start: Start) -> str:
    """Has the shell's server start this launcher, and ends as that does. It returns the reason if it cannot.

    The shell knows the launcher only by this process's pid, so it must do nothing with that but wait.
    """
    shell, path = os.getppid(), _shell_socket(start.env)
    fork_server.dismiss_inherited()
    if not is_launcher(start.command.title):
        return "it is none of the launchers that faultlab knows"
    is_awaited = (
        shell == os.getsid(0) == os.getpgrp()
        and python_command.is_shell(f"/proc/{shell}/exe")
        and signal.getsignal(signal.SIGINT) != signal.SIG_IGN  # as it is in a background job
    )
    if not (is_awaited and os.path.exists(path)):
        return "it is not in the foreground of the command's own shell"
    inherited = Inheritance.of_this_thread(os.getpgrp())
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    answer = fork_server.ask_at(path, start, inherited)
    if "pid" in answer:
        _end_as(answer["pid"], start.env[FOLDER_VARIABLE])
    signal.pthread_sigmask(signal.SIG_SETMASK, inherited.blocked)
    return str(answer["cold"])


def _end_as(pid: int, folder: str) -> NoReturn:
    """Signals to the shell's group or children reach the real launcher by themselves."""
    cloning.show_as(HELPER_NAME.decode(), [HELPER_NAME.decode()], {})
    inheritance.keep_only({})
    if (ended := linux.pidfd_open(pid)) is not None:
        select.select([ended], [], [])
    code = control.ask(folder, "ending", pid=pid).get("code")
    if code is not None and code >= 0:
        os._exit(code)
    number = signal.SIGKILL if code is None else -code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)
