"""Exceptions that end a thread other than the main one, or a task of an executor."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from faultlab.observe import tap
from faultlab.protocol import events
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

_FUTURES = "concurrent.futures._base"
_EVENT = "_faultlab_error"  # of a future: the event that recorded its exception


def install() -> None:
    """Below `threading.excepthook`, which a program may replace."""
    tap.patch(threading, "_make_invoke_excepthook", lambda _, make: tap.wrapped(make(), _ended_thread))
    imports.after(_FUTURES, _tap_futures)


def _ended_thread(recorder: Recorder, report: Callable[[object], None], thread: object) -> None:
    error = sys.exc_info()[1]
    if isinstance(error, Exception):
        recorder.emit(events.ThreadError, **errors.describe(error))
    report(thread)


def _tap_futures() -> None:
    """A wrapper around `result` would leave a frame in a cycle with the exception, and so pin its groups."""
    sys.modules[_FUTURES].Future._exception = property(_get_exception, _set_exception)


def _set_exception(future: object, error: BaseException | None) -> None:
    if isinstance(error, Exception) and tap.observer:
        vars(future)[_EVENT] = tap.observer.emit(events.ThreadError, **errors.describe(error))
    vars(future)["_exception"] = error


def _get_exception(future: object) -> object:
    """The program is being given the exception, and what it does with it is judged instead."""
    if (event := vars(future).pop(_EVENT, None)) is not None and tap.observer:
        tap.observer.emit(events.ThreadErrorRead, error=event)
    return vars(future)["_exception"]
