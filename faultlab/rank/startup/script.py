"""Runs a script, a module or `-c` in a forked process, as `python` would run it."""

from __future__ import annotations

import builtins
import io
import linecache
import os
import runpy
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import NoReturn

from faultlab.rank import shutdown
from faultlab.rank.recording.recorder import Recorder
from faultlab.warm import preloading


def prepare(argv: list[str]) -> None:
    """Set up a fresh `__main__` and `sys`. No reference to the globals is kept, so shutdown frees them."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv = [sys.executable, *argv]
    if argv[0] in ("-m", "-c"):
        sys.argv, folder = [argv[0], *argv[2:]], os.getcwd() if argv[0] == "-m" else ""
        vars(main).update(__loader__=BuiltinImporter)
    else:
        sys.argv, folder = list(argv), os.path.dirname(os.path.realpath(argv[0]))
        file = os.path.join(os.getcwd(), argv[0])
        vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
    # From Python 3.13 on, tracebacks would show the parent's `-c` as the source of any "<string>".
    linecache.cache.pop("<string>", None)
    getattr(linecache, "_interactive_cache", {}).clear()
    # multiprocessing noted the warm parent's folder and `__main__` when it was imported.
    if process := preloading.module("multiprocessing.process"):
        process.ORIGINAL_DIR = os.getcwd()
        sys.modules["__mp_main__"] = main


def run(recorder: Recorder, argv: list[str]) -> NoReturn:
    def program() -> None:
        recorder.reach("start")
        execute(argv)

    shutdown.shut_down(shutdown.status_of(program))


def execute(argv: list[str]) -> None:
    if argv[0] == "-m":
        runpy._run_module_as_main(argv[1])  # type: ignore[attr-defined]
        return
    if argv[0] == "-c":
        code = compile(argv[1], "<string>", "exec", dont_inherit=True)
    else:
        path = os.path.join(os.getcwd(), argv[0])
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(sys.modules["__main__"]))
