"""Describes a test so that another pytest can run it as this one would, and clears the way for it."""

from __future__ import annotations

import os
import sys
from types import ModuleType

import pytest

from faultlab.adapters.torchrun import PLACEMENT_VARIABLES, is_torchrun_worker
from faultlab.protocol.existing_tests import Request, names_of
from faultlab.search.flakes.job import ExistingTest
from faultlab.system import linux

_OF_A_WORKER = ("workerid", "workercount", "testrunuid", "mainargv")


def test_of(item: pytest.Item) -> ExistingTest:
    config, names = item.config, names_of(item)
    cwd, worker = config.invocation_params.dir, getattr(config, "workerinput", None)
    is_plain = isinstance(item, pytest.Function) and not any(
        "[" in name or "::" in name for name in names[:-1]
    )
    placement = {name: os.environ[name] for name in PLACEMENT_VARIABLES if name in os.environ}
    request = Request(
        file=str(item.path),
        names=names,
        function=[*names[:-1], names[-1].partition("[")[0]] if is_plain else [],
        args=[os.fspath(word) for word in config.invocation_params.args],
        argv=sys.argv,
        cwd=str(cwd),
        imports_from_cwd=str(cwd) in sys.path or "" in sys.path,
        root=str(config.rootpath if cwd.is_relative_to(config.rootpath) else cwd),
        env={} if _processes() else placement,
        worker=worker and {name: worker[name] for name in _OF_A_WORKER if name in worker},
    )
    return ExistingTest(name_of(item), request, _processes())


def name_of(item: pytest.Item) -> str:
    """Return the test's name as an argument of pytest in the current folder."""
    return "::".join([os.path.relpath(item.path, item.config.invocation_params.dir), *names_of(item)])


# Under `torchrun -m pytest`, the first pytest does the work. Each of its runs is a torchrun of the same size.


def _processes() -> int | None:
    size = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(size) if is_torchrun_worker() and size.isdecimal() else None


def is_under_torchrun() -> bool:
    return _processes() is not None


def is_further_rank() -> bool:
    return is_under_torchrun() and os.environ.get("LOCAL_RANK") != "0"


def problem_with_torchrun() -> str | None:
    if is_under_torchrun() and os.environ.get("WORLD_SIZE") != str(_processes()):
        return "needs all ranks on one machine; start torchrun with --nnodes=1"
    return None


def finish_early(session: pytest.Session) -> None:
    """End the processes that a conftest has started for the whole session, such as a Pool of ranks.

    Each run starts its own, and these would hold the ports that it needs.
    """
    if not linux.children(os.getpid()):
        return
    arguments = {"session": session, "exitstatus": pytest.ExitCode.OK}
    for hook in reversed(session.config.hook.pytest_sessionfinish.get_hookimpls()):
        is_conftest = isinstance(hook.plugin, ModuleType) and hook.plugin_name.endswith("conftest.py")
        if is_conftest and not (hook.wrapper or hook.hookwrapper):
            finish = hook.function
            hook.function = lambda *_: None  # type: ignore[misc]
            finish(*(arguments[name] for name in hook.argnames))
