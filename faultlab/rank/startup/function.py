"""Running a function in a rank, between faultlab's own init and destroy."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from faultlab.c10d import library as c10d
from faultlab.observe import library
from faultlab.protocol import events
from faultlab.protocol.plan import Program
from faultlab.rank.exit import shutdown
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.recording.values import plain
from faultlab.rank.startup import fixtures, rewriting


def run(recorder: Recorder, program: Program) -> NoReturn:
    status = shutdown.status_of(lambda: _execute(recorder, program))
    error = errors.uncaught()
    # After an error the group ends with the process, unless a check needs it destroyed.
    wanted = not error or recorder.settings.judges_every_exit or library.current.store_files()
    if wanted and c10d.can_destroy():
        if error:
            traceback.clear_frames(error.__traceback__)  # they hold the group
        status = shutdown.status_of(c10d.destroy) or status
    shutdown.exit_quickly(status)


def _execute(recorder: Recorder, program: Program) -> None:
    function = _load(program)
    c10d.init_default_group(recorder.settings.backend, recorder.settings.timeout_cap_s)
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
    offered = dict(zip(("rank", "world_size"), c10d.rank_and_world_size(), strict=True))
    wanted = inspect.signature(function).parameters
    with fixtures.recording_warnings():
        result = function(**{name: value for name, value in offered.items() if name in wanted})
        while inspect.iscoroutine(result):
            result = importlib.import_module("asyncio").run(result)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the function is a generator, so none of it has run; use `return`, not `yield`")
    return result


def _load(program: Program) -> Callable[..., Any]:
    sys.path[:] = dict.fromkeys([*program.path, *sys.path])
    rewriting.install(program.modules)
    if program.pickle:
        return fixtures.unpickled(program.pickle)
    assert program.function
    module, name = program.function
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))  # type: ignore[return-value]
