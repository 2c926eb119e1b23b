"""Calls back when the program has imported a module, and notes which imports were slow."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref

TYPE_CHECKING = False  # Under `--fault-record`, every Python that a test starts imports this module.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any

_SLOW_S = 0.3  # A quicker import is not worth a line in a report.

_waiting: dict[str, list[Callable[[], None]]] = {}
_have_run: set[str] = set()  # the modules that were waited for, and have finished running
_slow: dict[str, float] = {}  # outermost import -> seconds
_timing: set[weakref.ref[Any]] = set()  # the lock of the outermost import, while that goes on


def after(name: str, callback: Callable[[], None]) -> None:
    """Call back once the module has been imported, which may be now. This does not import it."""
    if name not in sys.modules:
        _insert_finder()
        _waiting.setdefault(name, []).append(callback)
    elif name not in _have_run and (lock := _lock_of(name)):  # The module is still running.
        weakref.finalize(lock, callback).atexit = False
    else:
        callback()


def announce(names: list[str]) -> None:
    """Run the callbacks that wait for these modules. Preloaded modules need this, as they do not run."""
    for name in names:
        if name in _waiting:
            _have_run.add(name)
            for callback in _waiting.pop(name):
                callback()


def watch() -> None:
    """Time the imports from now on."""
    _slow.clear()
    _insert_finder()


def _insert_finder() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def slow() -> dict[str, float]:
    return {name: seconds for name, seconds in _slow.items() if not name.startswith("faultlab")}


def _lock_of(name: str) -> object | None:
    """Return the lock that is freed when a running import ends. Watching it adds no frame to the stack."""
    reference = getattr(sys.modules["_frozen_importlib"], "_module_locks", {}).get(name)
    return reference() if reference else None


def _time(name: str) -> None:
    started_s = time.monotonic()

    def over(reference: weakref.ref[Any]) -> None:
        _timing.discard(reference)
        if (seconds := time.monotonic() - started_s) > _SLOW_S:
            _slow[name] = seconds

    if lock := _lock_of(name):
        _timing.add(weakref.ref(lock, over))


def _outermost(frame: FrameType | None, name: str) -> str:
    while frame:
        if frame.f_code.co_name == "_find_and_load":
            name = frame.f_locals.get("name", name)
        frame = frame.f_back
    return name


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _timing:
            _time(_outermost(sys._getframe(1), name))
        if name not in _waiting:
            return None
        for finder in sys.meta_path:
            if (
                finder is not cls
                and hasattr(finder, "find_spec")
                and (spec := finder.find_spec(name, path, target))
            ):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        with contextlib.suppress(AttributeError):
            module.__loader__ = module.__spec__.loader = self._real  # type: ignore[union-attr]
        self._real.exec_module(module)
        announce([name])
