"""Taps: wrappers that the program cannot detect. They only pass calls on until there is an observer."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType, TracebackType
from typing import Any

from faultlab.observe.observer import Observer
from faultlab.protocol.plan import PACKAGE_FOLDER
from faultlab.protocol.provenance import origin_of

PACKAGE = PACKAGE_FOLDER + os.sep
_ON_TORCH = PACKAGE + "c10d/taps/"
OBSERVING = (
    *(PACKAGE + part for part in ("protocol/", "system/", "observe/", "rank/", "c10d/library.py")),
    PACKAGE + "c10d/state/training.py",
    PACKAGE + "c10d/gpus/",
    _ON_TORCH,
)

observer: Observer | None = None
# Called once, with the rank and the world size, in a process that turns out to be a rank.
before_init: list[Callable[[int, int], None]] = []
# Preloaded modules that the program has not imported yet, and that are therefore not in `sys.modules`.
hidden_modules: dict[str, Any] = {}
_indexed: set[str] = set()  # modules
_holders: dict[int, list[tuple[str, dict[str, Any]]]] = {}  # by a function's id, those that have it

Around = Callable[..., Any]  # called as around(observer, original, *args, **kwargs)


def wrapped(original: Callable[..., Any], around: Around) -> Callable[..., Any]:
    @functools.wraps(original)
    def tap(*args: Any, **kwargs: Any) -> Any:
        try:
            if observer is None:
                return original(*args, **kwargs)
            return around(observer, original, *args, **kwargs)
        except BaseException as error:
            let_through(error)
            raise

    return tap


def let_through(error: BaseException) -> None:
    """What every tap does with an exception on its way to the program.

    The taps that each operation passes are written out, and call this themselves: going through `wrapped`
    and an `around` would add a third to the cost of observing it.
    """
    if observer and _is_own_bug(error):
        observer.ask("broken", error="".join(traceback.format_exception(error)))
    hide_frames(error)


def _is_own_bug(error: BaseException) -> bool:
    """torch's C++ raises none of these, so one that begins in a tap must not be blamed on the program."""
    if not isinstance(error, AssertionError | AttributeError | KeyError | NameError) or origin_of(error):
        return False
    frames = list(traceback.walk_tb(error.__traceback__))
    return frames[-1][0].f_code.co_filename.startswith(_ON_TORCH)


def patch(owner: object, name: str, around: Around, *, aliases_in: str | None = None) -> None:
    replace(owner, name, lambda original: wrapped(original, around), aliases_in=aliases_in)


def replace(
    owner: object, name: str, wrap: Callable[[Any], object], *, aliases_in: str | None = None
) -> None:
    """Wraps `owner.name`, and its aliases in the loaded modules whose names begin with `aliases_in`."""
    original = getattr(owner, name)
    tap = wrap(original)
    setattr(owner, name, tap)
    home = sys.modules.get(getattr(original, "__module__", None) or "")
    if isinstance(owner, ModuleType) and getattr(home, name, None) is original and aliases_in is None:
        tap.__module__ = owner.__name__  # or else pickle would look for `os.kill` in `posix`
    if aliases_in is not None:
        for module_name, namespace in _namespaces_that_may_hold(original):
            if module_name.startswith(aliases_in) and module_name.partition(".")[0] != "faultlab":
                _rebind(namespace, original, tap)
        if id(original) in _holders:
            _holders[id(tap)] = _holders[id(original)]


def index_aliases() -> None:
    """Before a fork, which would copy most of its memory by going through all modules itself."""
    modules = hidden_modules | sys.modules
    for name in modules.keys() - _indexed:
        holder = name, getattr(modules[name], "__dict__", {})
        for value in list(holder[1].values()):
            if callable(value) and not issubclass(type(value), type):
                _holders.setdefault(id(value), []).append(holder)
    _indexed.update(modules.keys() - {"__main__", "__mp_main__"})


def _namespaces_that_may_hold(value: object) -> list[tuple[str, dict[str, Any]]]:
    names = sys.modules.keys() - _indexed
    others = [(name, getattr(sys.modules.get(name), "__dict__", {})) for name in names]
    return _holders.get(id(value), []) + others


def patch_present(owner: object, names: Iterable[str], around: Around) -> None:
    """Taps those of `names` that this release of torch has."""
    for name in names:
        if name in vars(owner):
            patch(owner, name, around)


def _rebind(namespace: dict[str, Any], original: object, tap: object) -> None:
    for alias in [alias for alias, value in list(namespace.items()) if value is original]:
        namespace[alias] = tap


def hide_frames(error: BaseException) -> None:
    """Takes faultlab's frames out of a traceback: they would show in output, and hold groups alive."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(OBSERVING):
            kept.append(entry)
        entry = entry.tb_next
    following = None
    for entry in reversed(kept):
        entry.tb_next, following = following, entry
    error.__traceback__ = following


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """An argument however it was passed; None if it was not."""
    return args[position] if position < len(args) else kwargs.get(name)


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, value: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}
