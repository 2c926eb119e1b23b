"""Ends a forked process as `python` would end, but sooner.

Many bugs show only in the interpreter's shutdown, so a fork goes through a real one. Most of that time would
go to destroying the preloaded libraries, and to copying every inherited page on the way. So the warm parent
freezes its objects, and the fork leaks the libraries, unless a destructor might have a visible effect.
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

_INTERRUPTED = -signal.SIGINT
_RUNTIME_WORDS = 512  # The table of exit functions lies within this many words of the start of `_PyRuntime`.
_NEVER_LEAKED = {*sys.stdlib_module_names, "__main__", "__mp_main__", "faultlab"}

_leaked: dict[str, Any] = {}  # The extra reference keeps these modules alive through the shutdown.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_leaked))


def status_of(program: Callable[[], object]) -> int:
    """Run `program`, treat what it raises as the interpreter would, and return the exit status."""
    try:
        program()
    except SystemExit as exiting:
        endings.record_exit(exiting.code)
        if not (exiting.code is None or isinstance(exiting.code, int)):
            print(exiting.code, file=sys.stderr)
        return endings.status_for(exiting.code)
    except BaseException as error:
        tap.let_through(error)
        errors.set_uncaught(error)
        with contextlib.suppress(Exception):
            sys.excepthook(type(error), error, error.__traceback__)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def shut_down(status: int) -> NoReturn:
    """Shut the interpreter down, with the program's threads, atexit handlers, destructors and their bugs."""
    make_lean()
    if status == _INTERRUPTED:
        linux.libc.on_exit(linux.libc["raise"], None)  # Its argument is the status, here SIGINT's number.
    ctypes.pythonapi.Py_Exit(abs(status))
    raise AssertionError("Py_Exit returned")


def make_lean() -> None:
    """Let the coming shutdown skip the inherited objects and libraries, if no program could tell."""
    endings.before_shutdown.insert(0, _thaw_or_leak)


def exit_quickly(status: int) -> NoReturn:
    """Join the threads, run the atexit handlers, and exit. Destructors run only if a FileStore needs it."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if status == _INTERRUPTED or library.current.store_files():
        shut_down(status)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def _thaw_or_leak() -> None:
    # torch keeps groups and stores in some frozen objects, and frozen garbage is never destroyed. That shows
    # only where a destructor does more than the kernel would: it removes a file, or waits for an operation.
    if library.current.store_files() or library.current.in_flight():
        gc.unfreeze()
    elif _leaked:
        # Python drops this attribute when imports are over, just before it clears all modules.
        sys.__interactivehook__ = _Leaker()  # type: ignore[assignment]


def inherit(modules: dict[str, Any]) -> None:
    """Before a fork, note that these modules and the native libraries loaded so far need no cleanup."""
    _leaked.update(
        (name, module)
        for name, module in modules.items()
        if name.partition(".")[0] not in _NEVER_LEAKED
        and not import_effects.holds_groups(name)
        and not _is_users(module)
    )
    # Exit handlers run last to first, so these follow a fork's own and precede the libraries' destructors.
    linux.libc.on_exit(linux.libc._exit, None)
    linux.libc["__cxa_atexit"](linux.libc.fflush, None, None)
    _drop_exit_functions()


def _drop_exit_functions() -> None:
    """Disarm what libraries have given to `Py_AtExit`. nanobind's, in Triton, would list every leaked object.

    Python has no call for that. Its table is found by adding a harmless function, which replaces the others.
    """
    harmless = ctypes.cast(linux.libc.getpid, ctypes.c_void_p).value or 0
    runtime = ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")
    words = (ctypes.c_size_t * _RUNTIME_WORDS).from_address(ctypes.addressof(runtime))
    if harmless not in list(words):
        ctypes.pythonapi.Py_AtExit(linux.libc.getpid)
    if harmless in list(words):
        found, info = list(words).index(harmless), (ctypes.c_void_p * 4)()
        for step in (-1, 1):
            index = found + step
            while 0 <= index < len(words) and linux.libc.dladdr(ctypes.c_void_p(words[index]), info):
                words[index] = harmless
                index += step


def _is_users(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and sites.is_users(file)


class _Leaker:
    def __del__(self) -> None:
        if not _may_hold_a_finalizer():
            for name, module in _leaked.items():
                if sys.modules.get(name) is module is not None:
                    del sys.modules[name]


def _may_hold_a_finalizer() -> bool:
    """Return whether the program has an object whose destruction shows. A library's globals may hold it."""
    made = gc.get_objects()  # Inherited objects are frozen, and so not listed.
    for kind in set(map(type, made)):
        code = getattr(inspect.getattr_static(kind, "__del__", None), "__code__", None)
        if code and sites.is_users(code.co_filename):
            return True
    return any(type(item) in (io.BufferedWriter, io.BufferedRandom) and not item.closed for item in made)
