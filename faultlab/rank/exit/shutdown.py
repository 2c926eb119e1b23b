"""Ending a forked rank as `python` would end."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from faultlab.observe import library, tap
from faultlab.rank.exit import endings, lean_shutdown
from faultlab.rank.recording import errors
from faultlab.system import linux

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
        lean_shutdown.leak_libraries()
