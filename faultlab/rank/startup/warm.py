"""The warm parent: imports torch once, then forks ranks."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
import threading
from types import SimpleNamespace
from typing import NoReturn

import multiprocess
from multiprocess import popen_fork

from faultlab.protocol import wire
from faultlab.protocol.plan import Plan
from faultlab.rank.descriptors import open_to_append
from faultlab.rank.startup import main, session, tuning
from faultlab.system.reaper import Reaper

_LAUNCHES_BEFORE_HUGE_PAGES = 3  # they cost as much as a run, so a single run does without

_launches = itertools.count()


def serve() -> NoReturn:
    line = wire.connect(sys.argv[1])
    session.install_taps()
    tuning.rehearse()
    # From Python 3.12 on, a child would drop the atexit handlers of torch, the standard library and faultlab.
    popen_fork.atexit = SimpleNamespace(_clear=lambda: None, register=lambda _: None)
    reaper = Reaper(line)
    reaper.serve(lambda request: _preload(**request) if "modules" in request else _fork_all(reaper, request))
    os._exit(0)


def _preload(modules: list[str]) -> wire.Message:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            return {"error": f"`preload` could not import {module}: {type(error).__name__}: {error}"}
    if threading.active_count() > 1:
        return {"error": "a module in `preload` starts a thread, so ranks cannot be forked; leave it out"}
    return {}


def _fork_all(reaper: Reaper, request: wire.Message) -> wire.Message:
    for module in request["imports"]:
        importlib.import_module(module)
    tuning.freeze(len(sys.modules))
    if next(_launches) == _LAUNCHES_BEFORE_HUGE_PAGES:
        tuning.use_huge_pages()
    return {"pids": [_fork(reaper, start) for start in request["starts"]]}


def _fork(reaper: Reaper, start: wire.Message) -> int:
    before = set(os.listdir("/proc/self/fd"))
    process = multiprocess.get_context("fork").Process(target=_become_rank, args=(reaper, start, before))
    process.start()
    # The reaper waits for it, so multiprocess is to forget it.
    process._popen.close()
    multiprocess.process._children.discard(process)
    return int(process.pid)


def _become_rank(reaper: Reaper, start: wire.Message, parents_fds: set[str]) -> NoReturn:
    plan = Plan.parse(start["plan"])
    os.setpgid(0, 0)
    reaper.forget()
    _close_pipes(parents_fds)
    for fd, suffix in ((1, ".stdout"), (2, ".stderr")):
        opened = open_to_append(plan.files + suffix)
        os.dup2(opened, fd)
        os.close(opened)
    os.chdir(start["cwd"])
    os.environ.update(start["env"])
    _reseed()
    main.run(plan)


def _close_pipes(parents_fds: set[str]) -> None:
    """Those that multiprocess has just opened between this process and its parent."""
    for fd in set(os.listdir("/proc/self/fd")) - parents_fds:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:"):
                os.close(int(fd))


def _reseed() -> None:
    """Python's own `random` does this at every fork."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
