"""Runs the program of a process that the harness has started itself: a script, a function or a store.

A function runs between faultlab's own `init_process_group` and `destroy_process_group`. It is imported by
name, or unpickled if it has none that can be imported. Its failed asserts get pytest's messages.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from faultlab.observe import library
from faultlab.protocol import events
from faultlab.protocol.plan import Plan, Program
from faultlab.rank import shutdown, torch_library
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.recording.values import plain
from faultlab.rank.startup import script, session
from faultlab.system.sockets import LOOPBACK

_recwarn: list[Any] = []  # It holds at most one recorder, since only the innermost would record.


def run(plan: Plan) -> NoReturn:
    program = plan.program
    assert program
    if program.kind == "script":
        script.prepare(program.argv)
        script.run(session.begin(plan), program.argv)
    recorder = session.begin(plan)
    if program.kind == "function":
        _run_function(recorder, program)
    _store = dist.TCPStore(LOOPBACK, int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False)
    while True:
        signal.pause()


def run_cold() -> NoReturn:
    run(Plan.read(sys.argv.pop()))


def _run_function(recorder: Recorder, program: Program) -> NoReturn:
    status = shutdown.status_of(lambda: _execute(recorder, program))
    error = errors.uncaught()
    # After an error, the group ends with the process, unless a check or a FileStore needs it destroyed.
    should_destroy = not error or recorder.settings.judges_every_exit or library.current.store_files()
    if should_destroy and torch_library.can_destroy():
        if error:
            traceback.clear_frames(error.__traceback__)  # They hold the group.
        status = shutdown.status_of(torch_library.destroy_groups) or status
    shutdown.exit_quickly(status)


def _execute(recorder: Recorder, program: Program) -> None:
    function = _load(program)
    backend, timeout_s = recorder.settings.backend, recorder.settings.timeout_cap_s
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s) if timeout_s else None)
    # A function that returns at once must not take the store away from peers that are still connecting.
    recorder.ask("ready")
    recorder.reach("start")
    try:
        recorder.emit(events.Value, name="result", value=plain(_call_function(function)))
    except SystemExit:
        recorder.reach("exit")
        raise
    recorder.reach("exit")


def _call_function(function: Callable[..., Any]) -> Any:
    offered = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    wanted = inspect.signature(function).parameters
    # `recwarn` surrounds the function alone, so that it sees no warning from imports or from the init.
    with contextlib.ExitStack() as stack:
        if _recwarn:
            stack.enter_context(_recwarn[0])
            warnings.simplefilter("default")  # pytest's fixture does the same.
        result = function(**{name: value for name, value in offered.items() if name in wanted})
        while inspect.iscoroutine(result):
            result = importlib.import_module("asyncio").run(result)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the function is a generator, so none of it has run; use `return`, not `yield`")
    return result


def _load(program: Program) -> Callable[..., Any]:
    sys.path[:] = dict.fromkeys([*program.path, *sys.path])
    sys.meta_path.insert(1, _Finder(program.modules))
    if program.pickle:
        return _unpickle(program.pickle)
    assert program.function
    module, name = program.function
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))  # type: ignore[return-value]


def _unpickle(path: str) -> Callable[..., Any]:
    """Load a function. If it uses `recwarn`, give it a new one that records this rank's warnings."""
    import dill

    class Unpickler(dill.Unpickler):  # type: ignore[misc]
        def persistent_load(self, _name: str) -> object:
            import pytest

            if not _recwarn:
                _recwarn.append(pytest.WarningsRecorder(_ispytest=True))
            return _recwarn[0]

    with open(path, "rb") as file:
        return Unpickler(file).load()  # type: ignore[no-any-return]


class _Finder:
    """Imports the function's modules. `modules` gives each one's file, or a namespace package's folder."""

    def __init__(self, modules: dict[str, str]) -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        file = self._modules.get(name)
        if file is None:
            return None
        if file.endswith(".py"):
            return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [file]
        return spec


class _Loader(SourceFileLoader):
    """Rewrites asserts as pytest does. `make test-oldest` tries these private names on the oldest pytest."""

    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if b"assert" not in source:
            return super().get_code(fullname)
        from _pytest.assertion import rewrite, util

        util._reprcompare = _explain_comparison
        file = Path(self.path)
        if cached := rewrite._read_pyc(file, rewrite.get_cache_dir(file) / (file.stem + rewrite.PYC_TAIL)):
            return cached
        tree = ast.parse(source, self.path)
        rewrite.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _explain_comparison(op: str, left: object, right: object) -> str | None:
    from _pytest.assertion import pytest_assertrepr_compare

    lines = pytest_assertrepr_compare(_pytest_config(), op, left, right)
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%") if lines else None


@functools.cache
def _pytest_config() -> Any:
    from _pytest.config import create_terminal_writer, get_config

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    config = get_config()
    config.parse(["-c", os.devnull, "--noconftest", "--capture=no", "--color=no", "-vv"], addopts=False)
    # Before pytest 9.1, a diff asks the terminal reporter for colours, and only a session has a reporter.
    config.get_terminal_writer = functools.partial(create_terminal_writer, config)  # type: ignore[method-assign]
    return config
