"""Records which Python signal handlers are installed, and when they run.

One that a wait has held up runs before the wait's end can be recorded, and one that raises can keep it from
being recorded at all. Either way the main thread is no longer blocked.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from faultlab.observe import hook_errors, sites, tap
from faultlab.protocol import events
from faultlab.protocol.plan import INTERRUPT_SIGNAL
from faultlab.rank.recording.recorder import Recorder
from faultlab.system import linux


def install() -> None:
    """Below the `signal` module, so that aliases of its functions are covered."""
    tap.replace(_signal, "signal", _wrapping_handlers)
    tap.replace(_signal, "getsignal", _wrapping_handlers)
    if callable(interrupt := signal.getsignal(signal.SIGINT)):
        with contextlib.suppress(ValueError):  # this is not the main thread
            signal.signal(signal.SIGINT, interrupt)


def _wrapping_handlers(original: Callable[..., Any]) -> Callable[..., Any]:
    """Python is given the program's handler in a wrapper, and the program never sees that."""

    @functools.wraps(original)
    def tapped(number: int, /, *handlers: Any) -> Any:
        try:
            earlier = original(number, *[_Handler(one) if callable(one) else one for one in handlers])
        except BaseException as error:
            tap.hide_frames(error)
            raise
        if handlers:
            _note_installed(number, handlers[0])
        return earlier.real if type(earlier) is _Handler else earlier

    return tapped


def _note_installed(number: int, handler: object) -> None:
    if not tap.observer or number == INTERRUPT_SIGNAL:
        return
    kind: events.HandlerKind = "ignored" if handler == signal.SIG_IGN else "default"
    if callable(handler) and handler is not signal.default_int_handler:
        kind = "python"
    site = sites.site_of(sites.caller(sys._getframe()))
    tap.observer.emit(events.HandlerSet, signal=linux.signal_name(number), kind=kind, site=site)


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
        n = recorder.emit(events.Handler, signal=linux.signal_name(number), thread=threading.get_native_id())
        recorder.interruption = n
        try:
            result = self.real(number, frame)
            recorder.interruption = outer
        except BaseException as error:
            raised = type(error).__name__
            hook_errors.note_from_handler(error)
            raise
        finally:
            if tap.observer is recorder:  # not in a child that the handler has forked
                recorder.emit(events.Handled, handler=n, error=raised)
        return result
