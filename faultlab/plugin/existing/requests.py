"""Describes a test so that another pytest can run it as this one would, and clears the way for it."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

import pytest

from faultlab.adapters.torchrun import PLACEMENT_VARIABLES, is_torchrun_worker
from faultlab.grouping import grouped
from faultlab.protocol.existing_tests import Request, likeness_of, names_of
from faultlab.report.text import printable
from faultlab.search.flakes.job import ExistingTest
from faultlab.search.flakes.memory import Keys
from faultlab.system import linux

_OF_A_WORKER = ("workerid", "workercount", "testrunuid", "mainargv")
_HAS_LOOK_ALIKE = pytest.StashKey[bool]()


def note_look_alikes(items: list[pytest.Item]) -> None:
    """Note which tests can be told from the others of their file, even if their ids vary."""
    for alike in grouped(items, lambda item: (item.path, *likeness_of(names_of(item) or [""]))):
        for item in alike:
            item.stash[_HAS_LOOK_ALIKE] = len(alike) > 1


def keys_of(item: pytest.Item) -> Keys:
    file, names = os.path.relpath(item.path, item.config.rootpath), names_of(item)
    varying = "::".join([file, *likeness_of(names), "any order"])
    return Keys(printable("::".join([file, *names])), printable(varying))


def test_of(item: pytest.Item, workers: int) -> ExistingTest:
    """Describe a test. With `workers`, each run has so many pytests side by side."""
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
        workers=workers,
        has_look_alike=item.stash.get(_HAS_LOOK_ALIKE, True),
    )
    line = (item.location[1] or 0) + 1
    return ExistingTest(name_of(item), request, keys_of(item), str(config.rootpath), line, _processes())


def name_of(item: pytest.Item) -> str:
    """Return the test's name as an argument of pytest in the current folder."""
    return "::".join([os.path.relpath(item.path, item.config.invocation_params.dir), *names_of(item)])


def pytests_side_by_side(config: pytest.Config, specs: list[Any]) -> int:
    """Return how many xdist workers run each test at once on this machine, where they may be its ranks."""
    are_alike = len(specs) > len(set(map(str, specs))) == 1 and specs[0].popen
    return len(specs) if are_alike and config.getoption("dist") == "each" else 0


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
