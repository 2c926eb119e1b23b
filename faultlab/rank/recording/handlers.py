"""Records which Python signal handlers are installed, and when they run.

A wait in native code delays a handler, which then runs before the wait's end can be recorded. If the handler
raises, that end may never be recorded. In both cases, the handler's event shows that the wait is over.

A call that a handler makes has the signal as `handler` in its detail. Once a handler has raised, as with
`sys.exit`, later calls have the signal and the line that raised as `handler_raised`. Both kinds of call are
recorded with their callers.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from faultlab.observe import hook_errors, sites, tap
from faultlab.protocol import events
from faultlab.protocol.plan import INTERRUPT_SIGNAL
from faultlab.rank.recording.recorder import Recorder
from faultlab.system import linux

_earlier: dict[int, events.Site | None] = {}  # by signal, the line that set its handler with no observer


def install() -> None:
    """Tap the C module below `signal`, so that aliases of its functions are covered too."""
    tap.replace(_signal, "signal", _wrapping_handlers)
    tap.replace(_signal, "getsignal", _wrapping_handlers)
    if callable(interrupt := signal.getsignal(signal.SIGINT)):
        with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGINT, interrupt)


def _wrapping_handlers(original: Callable[..., Any]) -> Callable[..., Any]:
    """Make `signal` or `getsignal` wrap the handler that it is given, and unwrap the one that it returns."""

    @functools.wraps(original)
    def tapped(number: int, /, *handlers: Any) -> Any:
        wrapped = [_Handler(handler) if callable(handler) else handler for handler in handlers]
        try:
            earlier = original(number, *wrapped)
        except BaseException as error:
            tap.hide_frames(error)
            raise
        if handlers:
            _note_installed(number, handlers[0])
        return earlier.real if type(earlier) is _Handler else earlier

    return tapped


def _note_installed(number: int, handler: object) -> None:
    if number == INTERRUPT_SIGNAL:
        return
    kind: events.HandlerKind = "ignored" if handler == signal.SIG_IGN else "default"
    if callable(handler) and handler is not signal.default_int_handler:
        kind = "python"
    site = sites.site_of(sites.caller(sys._getframe()))
    if tap.observer:
        tap.observer.emit(events.HandlerSet, signal=linux.signal_name(number), kind=kind, site=site)
    else:
        _earlier[number] = site


def note_earlier() -> None:
    """Record the handlers that were installed before this process was observed, as before `import torch`."""
    for number, site in _earlier.items():
        handler = signal.getsignal(number)
        if tap.observer and callable(handler) and handler is not signal.default_int_handler:
            tap.observer.emit(events.HandlerSet, signal=linux.signal_name(number), kind="python", site=site)
    _earlier.clear()


@dataclass(eq=False, slots=True)
class _Handler:
    real: Callable[[int, FrameType | None], Any]

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        try:
            if isinstance(recorder := tap.observer, Recorder):
                return self._recorded(recorder, number, frame)
            return hook_errors.on_behalf(self.real)(number, frame)
        except BaseException as error:
            tap.let_through(error)
            raise

    def _recorded(self, recorder: Recorder, number: int, frame: FrameType | None) -> Any:
        outer, raised = recorder.interruption, None
        name = linux.signal_name(number)
        n = recorder.emit(events.Handler, signal=name, thread=threading.get_native_id())
        recorder.interruption = n
        marks = recorder.mark_calls((("handler", name),))
        try:
            result = self.real(number, frame)
            recorder.interruption = outer
        except BaseException as error:
            raised = type(error).__name__
            marks = (("handler_raised", (name, sites.innermost(traceback.walk_tb(error.__traceback__)))),)
            hook_errors.note_from_handler(error)
            raise
        finally:
            recorder.mark_calls(marks)
            if tap.observer is recorder:  # A child that the handler has forked records nothing.
                recorder.emit(events.Handled, handler=n, error=raised)
        return result
