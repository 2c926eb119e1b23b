"""Acting once a module has been imported, and noting which imports were slow."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

_SLOW_S = 0.3

_waiting: dict[str, list[Callable[[], None]]] = {}
_spans: dict[str, tuple[float, float]] = {}  # outermost import -> when its first and last module were sought


def after(name: str, callback: Callable[[], None]) -> None:
    """Calls back when the module has run, or now if it is there. It imports nothing itself."""
    if name in sys.modules:
        callback()
    else:
        _insert_finder()
        _waiting.setdefault(name, []).append(callback)


def watch() -> None:
    """From now on."""
    _spans.clear()
    _insert_finder()


def _insert_finder() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def slow() -> dict[str, float]:
    return {
        name: last - first
        for name, (first, last) in _spans.items()
        if last - first > _SLOW_S and not name.startswith("faultlab")
    }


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
        root, now_s = _outermost(sys._getframe(1), name), time.monotonic()
        _spans[root] = (now_s if root == name or root not in _spans else _spans[root][0]), now_s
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
        for callback in _waiting.pop(name, []):
            callback()
