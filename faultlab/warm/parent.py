"""The warm parent, which imports torch once and then forks ranks or commands at the harness's request.

A parent of ranks leaves torch imported. A parent of commands hides it, since not every Python imports torch.
The parent must stay safe to fork: it starts no thread, initializes no CUDA, and runs none of the program.
Whatever belongs to one run, such as the folder, the variables and the sandbox, is set only in the fork.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from faultlab.protocol import wire
from faultlab.protocol.plan import FOLDER_VARIABLE, Plan
from faultlab.rank import control, descendant
from faultlab.rank.control import open_to_append
from faultlab.rank.startup import session
from faultlab.sandbox.confinement import Confined, confine
from faultlab.system.reaper import Reaper
from faultlab.warm import bytecode, commands, import_effects, import_log, preloading, python_command, tuning
from faultlab.warm.fork_server import Start
from faultlab.warm.import_log import Learned

_LAUNCHES_BEFORE_HUGE_PAGES = 3  # Setting them up takes as long as a run, so it must be worth that.


def serve() -> NoReturn:
    connection = wire.connect(sys.argv[1])
    bytecode.use_cache(os.getcwd())  # A plain parent starts in its keeper's folder.
    if len(sys.argv) > 3:  # The pool has chosen the hash seed, which the program must not see.
        del os.environ[python_command.HASH_SEED_VARIABLE]
        if programs_own := sys.argv.pop():
            os.environ[python_command.HASH_SEED_VARIABLE] = programs_own
    if sys.argv[2] == "commands":
        _WarmParent(connection, commands.Commands(descendant.start)).serve()
    from multiprocess import popen_fork

    importlib.import_module("faultlab.rank.startup.main")
    session.install_taps()
    tuning.rehearse()
    preloading.watch_imports()
    # From Python 3.12 on, a child would drop the atexit handlers of torch, the standard library and faultlab.
    popen_fork.atexit = SimpleNamespace(_clear=lambda: None, register=lambda _: None)
    _WarmParent(connection, None).serve()


class _WarmParent:
    """Each `_on_` method answers one kind of request."""

    def __init__(self, connection: wire.Wire, for_commands: commands.Commands | None) -> None:
        self._reaper, self._commands = Reaper(connection), for_commands
        self._launches = 0

    def serve(self) -> NoReturn:
        self._reaper.serve(lambda request: getattr(self, "_on_" + request.pop("do"))(**request))
        os._exit(0)

    def _on_preload(self, modules: list[str]) -> wire.Message:
        for module in modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                return {"error": f"`preload` could not import {module}: {type(error).__name__}: {error}"}
        if import_effects.has_initialized_cuda():
            return {"why_cold": "an import initializes CUDA, which no fork could then use"}
        if threading.active_count() > 1:
            if self._commands:
                return {"why_cold": "a thread is started before the program's first line"}
            return {"error": "a module in `preload` starts a thread, so ranks cannot be forked; leave it out"}
        return {"why_cold": commands.why_all_cold() if self._commands else None}

    def _on_check(self) -> wire.Message:
        return {"has_changed": preloading.has_changed_on_disk()}

    def _on_serve_ranks(self, is_wanted: bool) -> wire.Message:
        """Say whether the ranks of the next commands get fork servers."""
        assert self._commands
        self._commands.serves_ranks = is_wanted
        return {}

    def _on_branch(self, address: str, cwd: str) -> wire.Message:
        """Fork another warm parent. If preloading spoils the new one, this one is still of use."""

        def branch() -> NoReturn:
            os.chdir(cwd)
            _WarmParent(wire.connect(address), self._commands).serve()

        return {"pid": self._fork(branch)}

    def _on_learn(self, learned: dict[str, Any]) -> wire.Message:
        return {"left_out": preloading.preload(Learned.parse(learned))}

    def _on_ranks(self, starts: list[wire.Message], imports: list[str]) -> wire.Message:
        for module in imports:
            importlib.import_module(module)
        self._tune()
        import_log.note_parents_variables(starts[0]["plan"]["folder"])
        return {"pids": [_fork_rank(self._reaper, start) for start in starts]}

    def _on_command(
        self, argv: list[str], env: dict[str, str], cwd: str, files: str, confined: Confined | None
    ) -> wire.Message:
        """Fork the command. If the answer has no pid, the harness starts the command cold."""
        assert self._commands
        self._tune()
        import_log.note_parents_variables(env[FOLDER_VARIABLE])
        if command := python_command.parse(argv, python_command.candidates(argv[0], env), env, cwd):
            start = Start(command, env, cwd)
            if reason := self._commands.why_cold(start):
                return {"cold": f"{command.title} started cold: {reason}"}
            run = functools.partial(self._commands.run_python, start, files)
        elif python_command.runs_a_shell(argv[0], env, cwd):
            run = functools.partial(self._commands.run_shell, argv, env, cwd, files)
        else:
            return {}
        return {"pid": self._fork(run, confined, env[FOLDER_VARIABLE])}

    def _tune(self) -> None:
        tuning.freeze()
        if self._launches == _LAUNCHES_BEFORE_HUGE_PAGES:
            tuning.use_huge_pages()
        self._launches += 1

    def _fork(self, run: Callable[[], NoReturn], confined: Confined | None = None, folder: str = "") -> int:
        if pid := os.fork():
            return pid
        try:
            self._reaper.forget()
            _confine(confined, folder)
            run()
        except BaseException:
            traceback.print_exc()
        os._exit(127)


def _confine(confined: Confined | None, folder: str) -> None:
    """Put this fork in the sandbox. If the kernel refuses, the program neither runs nor takes the blame."""
    try:
        if confined:
            confine(*confined)
    except OSError as error:
        control.ask(folder, "unconfined", error=f"{error.filename}: {error.strerror}")
        os._exit(127)


def _fork_rank(reaper: Reaper, start: wire.Message) -> int:
    import multiprocess

    before = set(os.listdir("/proc/self/fd"))
    process = multiprocess.get_context("fork").Process(target=_become_rank, args=(reaper, start, before))
    process.start()
    # The reaper waits for the rank, so multiprocess has to forget it.
    process._popen.close()
    multiprocess.process._children.discard(process)
    return int(process.pid)


def _become_rank(reaper: Reaper, start: wire.Message, parents_fds: set[str]) -> NoReturn:
    from faultlab.rank.startup import main

    plan = Plan.parse(start["plan"])
    os.setpgid(0, 0)
    reaper.forget()
    _close_pipes(parents_fds)
    for fd, suffix in ((1, ".stdout"), (2, ".stderr")):
        opened = open_to_append(plan.files + suffix)
        os.dup2(opened, fd)
        os.close(opened)
    _confine(plan.settings.confined, plan.folder)
    os.chdir(start["cwd"])
    os.environ.update(start["env"])
    tuning.reseed()
    import_log.folder = plan.folder
    main.run(plan)


def _close_pipes(parents_fds: set[str]) -> None:
    """Close the pipes that multiprocess has just opened between this process and its parent."""
    for fd in set(os.listdir("/proc/self/fd")) - parents_fds:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:"):
                os.close(int(fd))
