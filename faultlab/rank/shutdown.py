"""Ending a forked rank as `python` would end.

Spares a fork the part of the interpreter's shutdown that only takes apart what it has inherited.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import inspect
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from faultlab.observe import library, sites, tap
from faultlab.rank import endings
from faultlab.rank.recording import errors
from faultlab.system import linux
from faultlab.warm import import_effects

INTERRUPTED = -signal.SIGINT


def status_of(program: Callable[[], object]) -> int:
    """Runs `program`, and treats what it raises as the interpreter does."""
    try:
        program()
    except SystemExit as exiting:
        if exiting.code is None or isinstance(exiting.code, int):
            return (exiting.code or 0) & 0xFF
        print(exiting.code, file=sys.stderr)
        return 1
    except BaseException as error:
        tap.let_through(error)
        errors.end_of_program(error)
        with contextlib.suppress(Exception):
            sys.excepthook(type(error), error, error.__traceback__)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def shut_down(status: int) -> NoReturn:
    """A real shutdown of the interpreter: threads, atexit handlers, destructors, and their bugs."""
    make_lean()
    if status == INTERRUPTED:
        linux.libc.on_exit(linux.libc["raise"], None)  # called with the status, which is SIGINT's number
    ctypes.pythonapi.Py_Exit(abs(status))
    raise AssertionError("Py_Exit returned")


def make_lean() -> None:
    endings.before_shutdown.insert(0, _thaw_if_it_matters)


def exit_quickly(status: int) -> NoReturn:
    """Threads and atexit handlers, but no destructors, unless a store's file depends on them."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if status == INTERRUPTED or library.current.store_files():
        shut_down(status)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def _thaw_if_it_matters() -> None:
    """The warm parent's objects are frozen, so that shutdown does not copy every page to collect them.

    But torch keeps groups and stores in some of those, and frozen garbage is never destroyed. That shows
    only where a destructor does more than the kernel would: it removes a file, or waits for an operation.
    """
    if library.current.store_files() or library.current.in_flight():
        gc.unfreeze()
    else:
        leak_libraries()


_NEVER_LEAKED = {*sys.stdlib_module_names, "__main__", "__mp_main__", "faultlab"}

_leaked: dict[str, Any] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_leaked))


def inherit(modules: dict[str, Any]) -> None:
    """Before the fork: these modules, and the native libraries that are loaded now, need no taking apart."""
    _leaked.update(
        (name, module)
        for name, module in modules.items()
        if name.partition(".")[0] not in _NEVER_LEAKED
        and not import_effects.holds_groups(name)
        and not _is_users(module)
    )
    # These run last to first: after the handlers that a fork adds, and before the libraries' destructors.
    linux.libc.on_exit(linux.libc._exit, None)
    linux.libc["__cxa_atexit"](linux.libc.fflush, None, None)


def _is_users(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and sites.is_users(file)


def leak_libraries() -> None:
    """At exit. Python drops this attribute when imports are over, just before it clears all modules."""
    if _leaked:
        sys.__interactivehook__ = _Leaker()  # type: ignore[assignment]


class _Leaker:
    def __del__(self) -> None:
        if not _may_hold_a_finalizer():
            for name, module in _leaked.items():
                if sys.modules.get(name) is module is not None:
                    del sys.modules[name]


def _may_hold_a_finalizer() -> bool:
    """Whether the program has made an object whose end shows, and which a library's globals might keep."""
    made = gc.get_objects()  # what was inherited is frozen, and not listed
    kinds = set(map(type, made))
    for kind in kinds:
        code = getattr(inspect.getattr_static(kind, "__del__", None), "__code__", None)
        if code and sites.is_users(code.co_filename):
            return True
    files = (one for one in made if type(one) in (io.BufferedWriter, io.BufferedRandom))
    return any(not file.closed for file in files)
