"""Runs a command line in a fork, as a new Python would have run it.

A launcher gets a fork server for its Python children in one of four ways:

- If the launcher is the command, it is a fork of the warm parent (`run_python`).
- If the command is a shell that waits for the launcher, the shell has a fork server (`run_shell`). The new
  Python that the shell starts asks that server for a clone to take its place (`_hand_over`).
- If that shell replaces itself with the launcher, the launcher is cold, and takes the shell's server over.
- If anything else starts the launcher, it imports torch once for all its children (`warm_up_if_launcher`).

A rank gets a fork server too, once a run has shown that the ranks start Python, as a DataLoader may.

A fork may run a command only if `why_all_cold` and `Commands.why_cold` both find no reason against it.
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
from faultlab.protocol.plan import FOLDER_VARIABLE, LAUNCHER_VARIABLE, OWNER_VARIABLE
from faultlab.rank import control, shutdown
from faultlab.rank.control import open_to_append
from faultlab.rank.startup import script, session
from faultlab.system import linux
from faultlab.warm import bytecode, cloning, fork_server, import_log, preloading, python_command, tuning
from faultlab.warm.cloning import HELPER_NAME, Inheritance
from faultlab.warm.fork_server import Start
from faultlab.warm.import_log import LEARNED_FILE, SHELL_SOCKET, Learned


class Commands:
    """Preloads torch, and runs commands in forks. `join` makes a new process a part of the launch."""

    def __init__(self, join: Callable[[], None]) -> None:
        self.serves_ranks = False
        self._join = join
        self._variables = python_command.startup_variables(os.environ)
        self._path = python_command.python_path(os.environ, os.getcwd())
        session.install_taps()
        preloading.preload_torch(tuning.point_modules())
        tuning.rehearse()

    def why_cold(self, start: Start) -> str | None:
        """Return why a fork of this process would differ from a new Python, if it would."""
        return (
            python_command.why_cold(start.command, start.env, start.cwd, self._variables)
            or self._why_path_differs(python_command.python_path(start.env, start.cwd))
            or preloading.why_torch_differs(start.env)
        )

    def _why_path_differs(self, path: list[str]) -> str | None:
        """Check the modules that are visible from the start. A hidden one is checked at its import."""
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
        """Run the program, in a fork that already looks like its process. `unblock` lets signals in."""
        command = start.command
        import_log.folder = start.env.get(FOLDER_VARIABLE)
        is_below_rank = OWNER_VARIABLE in start.env
        if _may_start_ranks(start) or (self.serves_ranks and not is_below_rank):
            fork_server.start(self)
        elif not is_below_rank:
            fork_server.note_cold_children()
        added = python_command.python_path(start.env, start.cwd)
        sys.path[:] = dict.fromkeys([*added, *(entry for entry in sys.path if entry not in self._path)])
        sys.executable = command.executable
        if spawn := preloading.module("multiprocessing.spawn"):  # It has noted the warm parent's Python.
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
        """Turn this fork of the warm parent into a Python command."""
        inherited = Inheritance.of_this_thread(None)
        fork_server.become(start, inherited, _streams(files))
        self.run(start, inherited.unblock)

    def run_shell(self, argv: list[str], env: dict[str, str], cwd: str, files: str) -> NoReturn:
        """Turn this fork into a shell. The fork server stays the shell's child, so its clones are too."""
        os.setsid()
        os.chdir(cwd)
        cloning.keep_only(_streams(files))
        fork_server.listen(self, _shell_socket(env))
        for number in cloning.PYTHON_IGNORES:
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


def why_all_cold() -> str | None:
    """Return why no fork of this process can stand in for a new Python, if none can."""
    for name in ("sitecustomize", "usercustomize"):
        if sites.is_users(getattr(sys.modules.get(name), "__file__", None) or site.__file__):
            return f"a {name} of your own has to run in each process"
    return cloning.why_unsupported()


def warm_up_if_launcher(join: Callable[[], None]) -> None:
    """Give a launcher a fork server, in a new Python. If a fork takes its place, this never returns."""
    if preloading.has_torch():  # This process is a fork already.
        return
    folder, command = os.environ[FOLDER_VARIABLE], python_command.of_this_process()
    known = Learned.parse(json.loads(linux.read(os.path.join(folder, LEARNED_FILE))))
    server = fork_server.inherited_server()
    has_started_ranks = command.title in known.launchers and not _is_rank(os.environ)
    if not (server or is_launcher(command.title) or has_started_ranks):
        return
    import_log.folder = folder
    start = Start(command, dict(os.environ), os.getcwd())
    if server:
        if not (reason := fork_server.take_over(server, _shell_socket(start.env), start)):
            import_log.note_cold_start(
                command.title, "the shell starts it with `exec`; its children are forks"
            )
            return
        import_log.note_launchers_variables()
    if refusal := why_all_cold():
        import_log.note_cold_start(f"each child of {command.title}", refusal)
        return
    if not server:
        reason = known.left_out.get(command.title) or _hand_over(start)
    import_log.note_cold_start(command.title, f"{reason}; it imported once for all its children")
    bytecode.use_cache(os.path.dirname(folder))
    try:
        commands = Commands(join)
    except ImportError:  # The launcher's own import will show the error.
        return
    commands.serves_ranks = known.ranks_start_python
    tuning.freeze()
    fork_server.start(commands, functools.partial(_preload, known))
    shutdown.make_lean()


def _preload(known: Learned) -> None:
    """Preload the learned modules in the server, while the launcher goes on."""
    folder = os.path.join(os.environ[FOLDER_VARIABLE], f"preloading-{os.getpid()}")
    os.mkdir(folder)
    os.chdir(folder)
    launch, import_log.folder = import_log.folder, None  # Logging an import would count as part of it.
    left_out = preloading.preload(known)
    import_log.folder = launch
    if left_out:
        import_log.note_left_out(left_out)
        os._exit(0)
    tuning.freeze()


def _hand_over(start: Start) -> str:
    """Have the shell's server start this launcher, and end as that clone ends. If it cannot, return why.

    The shell knows only this process's pid, so this is safe only if the shell does nothing but wait for it.
    """
    path = _shell_socket(start.env)
    if not (_is_in_foreground_of_shells() and os.path.exists(path)):
        return "it is not in the foreground of the command's own shell"
    inherited = Inheritance.of_this_thread(os.getpgrp())
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    answer = fork_server.ask_at(path, start, inherited)
    if "pid" in answer:
        _end_as(answer["pid"], start)
    signal.pthread_sigmask(signal.SIG_SETMASK, inherited.blocked)
    import_log.note_launchers_variables()
    return str(answer["cold"])


def _is_in_foreground_of_shells() -> bool:
    """Return whether only shells lie between this process and the command, and each waits for the next."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # A background job ignores SIGINT.
        return False
    pid = os.getppid()
    while python_command.is_shell(f"/proc/{pid}/exe"):
        if pid == os.getsid(0) == os.getpgrp():
            return True
        pid = linux.parent(pid)
    return False


def _end_as(pid: int, start: Start) -> NoReturn:
    """Wait for the clone, and end in the same way. It gets the signals to the shell's group by itself."""
    cloning.show_as(HELPER_NAME.decode(), [HELPER_NAME.decode()], {})
    cloning.keep_only({})
    if (ended := linux.pidfd_open(pid)) is not None:
        select.select([ended], [], [])
    folder, title = start.env[FOLDER_VARIABLE], start.command.title
    code = control.ask(folder, "ending", pid=pid).get("code")
    if code is None and not is_launcher(title):  # Any other program joins the launch only with torch.
        reason = f"{title} has once ended in a way that faultlab could not see"
        control.ask(folder, "start_over", module=title, reason=reason, in_torch=False)
    if code is not None and code >= 0:
        os._exit(code)
    number = signal.SIGKILL if code is None else -code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)
