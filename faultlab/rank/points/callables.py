"""The point `call:package.module.name`, at which the program calls any function, method or class.

The callable seldom exists when the rank starts, and importing it early would change the program. So faultlab
tries again after each import along the dotted name, or after each top-level line of the script.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import ClassMethodDescriptorType, FrameType, FunctionType
from typing import Any

from faultlab.observe import sites, tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.rank import endings
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

_installed: set[str] = set()  # A second tap would count each arrival twice.


def install(recorder: Recorder, named: list[str]) -> None:
    for point in named:
        if point not in _installed:
            _installed.add(point)
            _tap_when_defined(recorder, point)


def _tap_when_defined(recorder: Recorder, point: str) -> None:
    target = _Target(point)
    if target.parts[0] == "__main__":
        _script_watch.add(target)
    elif target.parts[0] == "torch":
        # This tap must lie over faultlab's own. Under them, each call would seem to come from faultlab.
        imports.after("torch", target.tap_when_imported)
    else:
        target.tap_when_imported()
    endings.before_shutdown.append(lambda: target.report_if_unresolved(recorder))
    if target.parts[0] in sys.modules and target.parts[0] != "__main__":
        target.report_if_unresolved(recorder)  # The process may be killed before its shutdown.


class _Target:
    """The callable that a point names."""

    def __init__(self, point: str) -> None:
        self.point = point
        self.parts = point.removeprefix("call:").split(".")
        self.tapped = False
        self._local = threading.local()

    def _deepest_owner(self) -> tuple[object, int]:
        """Return the last object along the dotted name that exists, and how many parts lead to it."""
        owner: object = sys.modules.get(self.parts[0])
        for length, part in enumerate(self.parts[1:-1], 1):
            inner = sys.modules.get(".".join(self.parts[: length + 1])) or _static(owner, part)
            if inner is None:
                return owner, length
            owner = inner
        return owner, len(self.parts) - 1

    def tap_when_imported(self) -> None:
        for length in range(1, len(self.parts)):
            imports.after(".".join(self.parts[:length]), self.try_to_tap)

    def try_to_tap(self) -> None:
        owner, length = self._deepest_owner()
        name = self.parts[-1]
        found = _static(owner, name) if length == len(self.parts) - 1 else None
        if self.tapped or found is None or not callable(getattr(owner, name)):
            return
        if isinstance(found, type):
            owner, name = found, _constructor(found)
        try:
            (_tap_method if isinstance(owner, type) else _tap_function)(owner, name, self._around)
        except (TypeError, AttributeError):  # A built-in type cannot be changed.
            return
        self.tapped = True
        if isinstance(tap.observer, Recorder):
            tap.observer.emit(events.Resolved, point=self.point)

    def report_if_unresolved(self, recorder: Recorder) -> None:
        if not self.tapped:
            owner, length = self._deepest_owner()
            near = difflib.get_close_matches(self.parts[length], dir(owner) if owner else [])
            names = ["call:" + ".".join([*self.parts[:length], name]) for name in near]
            recorder.emit(events.Unresolved, point=self.point, near=[n for n in names if n != self.point])

    def _around(self, observer: Observer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._local, "inside", False) or self._is_called_by_faultlab():
            return original(*args, **kwargs)
        self._local.inside = True  # In a recursion, only the outermost call counts.
        try:
            call = observer.arrive(self.point)
            if call is None:
                return original(*args, **kwargs)
            if call.instead == "skip":
                return None
            return observer.perform(call, functools.partial(original, *args, **kwargs), waits=False)
        finally:
            self._local.inside = False

    def _is_called_by_faultlab(self) -> bool:
        frame: FrameType | None = sys._getframe(3)
        while frame and sites.kind_of(frame.f_code.co_filename) is sites.Code.STANDARD:
            frame = frame.f_back
        if frame is None or frame.f_code.co_name in _PASSING_ON:
            return False
        return sites.kind_of(frame.f_code.co_filename) is sites.Code.OBSERVING


# These functions of faultlab only pass on a call of the program's, as when two points name one callable.
_PASSING_ON = frozenset({"tap", "call_on_behalf", "perform", "run_during", "_around", "_call_function"})


def _constructor(cls: type) -> str:
    """Return the method to tap. In a named tuple, a tapped `__init__` would refuse arguments."""
    only_new = _static(cls, "__init__") is object.__init__ and _static(cls, "__new__") is not object.__new__
    return "__new__" if only_new else "__init__"


def _tap_method(cls: Any, name: str, around: tap.Around) -> None:
    found = _static(cls, name)
    if isinstance(found, classmethod | staticmethod):
        setattr(cls, name, type(found)(_wrapped(found.__func__, around)))
    else:
        tapped = _wrapped(getattr(cls, name), around)
        is_bound = hasattr(found, "__get__") and not isinstance(found, ClassMethodDescriptorType)
        setattr(cls, name, tapped if is_bound else staticmethod(tapped))


def _tap_function(owner: Any, name: str, around: tap.Around) -> None:
    original = getattr(owner, name)
    tap.replace(owner, name, lambda _: _wrapped(original, around), aliases_in="")
    # In a child that `multiprocessing` spawned, `__main__` is only a copy of the script's globals.
    for value in list(getattr(owner, "__dict__", {}).values()):
        names = value.__globals__ if type(value) is FunctionType else {}
        if names.get("__name__") == "__mp_main__" and names.get(name) is original:
            names[name] = getattr(owner, name)


def _wrapped(original: Callable[..., Any], around: tap.Around) -> Callable[..., Any]:
    """Wrap a callable, and keep its methods, such as a cached function's `cache_clear`."""
    tapped = tap.wrapped(original, around)
    for name in dir(type(original)):
        if not name.startswith("_") and callable(_static(original, name)):
            setattr(tapped, name, getattr(original, name))
    return tapped


def _static(owner: object, name: str) -> Any:
    """Get an attribute without waking a lazy module, which would import what the program has not."""
    return inspect.getattr_static(owner, name, None)


class _ScriptWatch:
    """Traces the script's top level until the targets are defined, because no hook announces a `def`."""

    def __init__(self) -> None:
        self._targets: list[_Target] = []
        self._earlier_tracer: Any = None

    def add(self, target: _Target) -> None:
        target.try_to_tap()
        if target.tapped:
            return
        if not self._targets:
            self._earlier_tracer = sys.gettrace()
            sys.settrace(self._on_call)
        self._targets.append(target)
        frame: FrameType | None = sys._getframe()
        while frame:  # The script may be running already.
            frame.f_trace = self._on_call(frame, "call", None) or frame.f_trace
            frame = frame.f_back

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        is_script = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        return self._on_line if is_script else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        for target in self._targets:
            target.try_to_tap()
        self._targets = [target for target in self._targets if not target.tapped]
        if not self._targets or event == "return":
            sys.settrace(self._earlier_tracer)
            frame.f_trace = None
        return frame.f_trace


_script_watch = _ScriptWatch()
