"""Running a script or module in a forked rank, as `python train.py` would."""

from __future__ import annotations

import builtins
import io
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

from faultlab.rank.exit import shutdown
from faultlab.rank.recording.recorder import Recorder


def prepare(argv: list[str]) -> None:
    """A fresh `__main__`. Nothing here keeps its globals alive, or shutdown would not free them."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv = [sys.executable, *argv]
    if argv[0] == "-m":
        sys.argv = ["-m", *argv[2:]]
        sys.path.insert(0, os.getcwd())
    else:
        sys.argv = list(argv)
        sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))
        vars(main).update(__file__=argv[0], __cached__=None, __loader__=SourceFileLoader("__main__", argv[0]))


def run(recorder: Recorder, argv: list[str]) -> NoReturn:
    shutdown.shut_down(shutdown.status_of(lambda: _execute(recorder, argv)))


def _execute(recorder: Recorder, argv: list[str]) -> None:
    recorder.reach("start")
    if argv[0] == "-m":
        runpy._run_module_as_main(argv[1])  # type: ignore[attr-defined]
        return
    with io.open_code(argv[0]) as file:
        code = compile(file.read(), argv[0], "exec", dont_inherit=True)
    exec(code, vars(sys.modules["__main__"]))
