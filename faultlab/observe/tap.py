"""Installs taps, which are wrappers that report the program's calls and that the program cannot detect.

A tap can be installed long before its process becomes a rank, as in a warm parent. Until `observer` is set,
it only passes calls on. Every exception that leaves a tap goes through `let_through`, which reports a bug in
the tap to the harness and removes faultlab's frames from the traceback.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType, TracebackType
from typing import Any, ParamSpec

from faultlab.observe import hook_errors, sites
from faultlab.observe.observer import Observer

P = ParamSpec("P")

_HIDDEN = tuple(sites.PACKAGE + part for part in sites.OBSERVING)
_REFUSAL_S = 5.0  # A function rejects wrong arguments at once, so a longer call has accepted them.

observer: Observer | None = None
# Each of these is called once, with the rank and the world size, in a process that turns out to be a rank.
before_init: list[Callable[[int, int], None]] = []
# Preloaded modules that the program has not imported yet, and that are therefore not in `sys.modules`.
hidden_modules: dict[str, Any] = {}
missing: set[str] = set()  # the names that were to be patched, and that the installed packages lack
unreported: list[str] = []  # failures to install a hook, from before the process was observed
_indexed: set[str] = set()  # the modules that `index_aliases` has looked through
# For the id of each function, the names and namespaces of the modules that refer to it.
_holders: dict[int, list[tuple[str, dict[str, Any]]]] = {}

Around = Callable[..., Any]  # called as around(observer, original, *args, **kwargs)


def report_rank(rank: int, world_size: int) -> None:
    """Call the functions in `before_init`. One that does not make this process a rank may add itself."""
    waiting, before_init[:] = before_init[::-1], []
    for become_rank in waiting:
        become_rank(rank, world_size)


def wrapped(original: Callable[..., Any], around: Around) -> Callable[..., Any]:
    """Return a tap that calls `around` in place of `original` whenever there is an observer."""
    passed_on = hook_errors.on_behalf(original)

    @functools.wraps(original)
    def tap(*args: Any, **kwargs: Any) -> Any:
        try:
            if observer is None:
                return passed_on(*args, **kwargs)
            return around(observer, passed_on, *args, **kwargs)
        except BaseException as error:
            let_through(error, functools.partial(passed_on, *args, **kwargs))
            raise

    return tap


def guarded(hook: Callable[..., Any], original: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Wrap a hook that runs even with no observer. `original` is the function that it replaces, if any."""
    passed_on = original and hook_errors.on_behalf(original)

    def guard(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(*args, **kwargs)
        except BaseException as error:
            let_through(error, passed_on and functools.partial(passed_on, *args, **kwargs))
            raise

    return guard


def installer(install: Callable[P, object]) -> Callable[P, None]:
    """Wrap a function that installs hooks, so that its failure is reported but does not fail an import."""

    @functools.wraps(install)
    def try_to_install(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            install(*args, **kwargs)
        except Exception as error:
            if hook_errors.is_from_handler(error):
                raise
            _report(error)

    return try_to_install


def let_through(error: BaseException, unhooked: Callable[[], object] | None = None) -> None:
    """Prepare an exception for the program. Every hook calls this, and then raises the exception again.

    If the hook itself has failed, the run ends with the verdict `error`. `unhooked` makes the program's call
    without the hook, to see whether the call was wrong. The program then gets the real function's error.

    The taps on the path of every operation call this function directly, because going through `wrapped` and
    an `around` would add a third to the cost of observing an operation.
    """
    if observer and hook_errors.is_hook_failure(error):
        refusal = _retry_unhooked(unhooked, error) if unhooked else None
        if refusal is None or (type(refusal) is not TypeError and hook_errors.is_hook_failure(refusal)):
            _report(error)
        elif type(refusal) is type(error):
            error.args = refusal.args
            hook_errors.note_wrong_call(error)
        else:
            hide_frames(refusal)
            raise refusal from None
    hide_frames(error)


def _retry_unhooked(unhooked: Callable[[], object], error: BaseException) -> Exception | None:
    """Return the error that the call gets without the hook, if that shows the call to be wrong.

    A valid call may block, so another thread reports the hook's error if the answer is late.
    """
    answered = _thread.allocate_lock()
    answered.acquire()

    def report_if_late() -> None:
        if not answered.acquire(timeout=_REFUSAL_S):
            _report(error)

    with contextlib.suppress(RuntimeError):  # No thread can start at shutdown.
        _thread.start_new_thread(report_if_late, ())
    try:
        return hook_errors.refusal_by(unhooked, error)
    finally:
        answered.release()


def _report(error: BaseException) -> None:
    text = "".join(traceback.format_exception(error))
    if observer:
        observer.ask("broken", error=text)
    else:
        unreported.append(text)


def note_missing(owner: object, name: str) -> None:
    """Record a name that only some releases have, and that is therefore left unpatched."""
    missing.add(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def patch(owner: object, name: str, around: Around, *, aliases_in: str | None = None) -> None:
    replace(owner, name, lambda original: wrapped(original, around), aliases_in=aliases_in)


def replace(
    owner: object, name: str, wrap: Callable[[Any], object], *, aliases_in: str | None = None
) -> None:
    """Wrap `owner.name`, and its aliases in the loaded modules whose names begin with `aliases_in`."""
    original = getattr(owner, name)
    tap = wrap(original)
    setattr(owner, name, tap)
    home = sys.modules.get(getattr(original, "__module__", None) or "")
    if isinstance(owner, ModuleType) and getattr(home, name, None) is original and aliases_in is None:
        tap.__module__ = owner.__name__  # Otherwise pickle would look for `os.kill` in `posix`.
    if aliases_in is not None:
        for module_name, namespace in _namespaces_that_may_hold(original):
            if module_name.startswith(aliases_in) and module_name.partition(".")[0] != "faultlab":
                _rebind(namespace, original, tap)
        if id(original) in _holders:
            _holders[id(tap)] = _holders[id(original)]


def index_aliases() -> None:
    """Note which modules refer to each function, so that `replace` need not search them all.

    Call this before a fork. A child that searched all modules itself would copy most of its parent's memory.
    """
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
    """Tap those of `names` that this release of torch has."""
    for name in names:
        if name in vars(owner):
            patch(owner, name, around)
        else:
            note_missing(owner, name)


def _rebind(namespace: dict[str, Any], original: object, tap: object) -> None:
    for alias in [alias for alias, value in list(namespace.items()) if value is original]:
        namespace[alias] = tap


def hide_frames(error: BaseException) -> None:
    """Remove faultlab's frames from a traceback, where they would be printed and keep groups alive."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_HIDDEN):
            kept.append(entry)
        entry = entry.tb_next
    following = None
    for entry in reversed(kept):
        entry.tb_next, following = following, entry
    error.__traceback__ = following


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """Return an argument, whether it was passed by position or by name, or None if it was not passed."""
    return args[position] if position < len(args) else kwargs.get(name)


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, value: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments with one of them replaced or added."""
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}
