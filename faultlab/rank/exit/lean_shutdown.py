"""Spares a fork the part of the interpreter's shutdown that only takes apart what it has inherited."""

from __future__ import annotations

import ctypes
import gc
import inspect
import io
import sys
from typing import Any

from faultlab.observe import sites
from faultlab.system import linux
from faultlab.warm import import_effects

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
