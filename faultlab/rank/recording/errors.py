"""Records exceptions, and decides where each one came from.

The checks excuse an error that a fault injected, or that came out of a communication call. Any other error
is the program's own. An exception is marked with its origin when it is injected or when a wait fails. Native
code and libraries often replace an error with a new one that quotes it, so recent messages are kept too. But
a message never counts if the program raised it, or a buggy handler could be excused for quoting an error.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal

from faultlab.c10d import errors as backend_errors
from faultlab.observe import hook_errors, sites, tap
from faultlab.observe.hook_errors import is_at_raise
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.protocol.events import Origin
from faultlab.rank.startup import imports

# These three bound the size of one event. A chain of causes may even be circular.
_MOST_CAUSES = 8
_MOST_MEMBERS = 16
_LONGEST_TEXT = 64_000

_FUTURES = "concurrent.futures._base"
_ERROR_EVENT = "_faultlab_error"  # On a future, this holds the event that recorded its exception.

_quotations: deque[tuple[str, Origin]] = deque(maxlen=64)  # the texts of the latest marked errors
_last_id = 0  # Holding the exception itself would keep its frames alive for longer.


def note_injected(error: BaseException) -> BaseException:
    _mark(error, "injected")
    return error


def note_failed_wait(error: BaseException) -> None:
    """Mark an error that a wait has raised as one of communication, unless it is something else."""
    if hook_errors.is_from_handler(error):  # A signal handler has raised it, so the wait has not failed.
        return
    # A call that torch rejects has communicated with nobody.
    is_rejected = backend_errors.is_refusal(_message_of(error)) or (
        _raiser(error) == "torch" and not _has_base(error, "DistError")
    )
    if isinstance(error, RuntimeError | OSError) and not is_rejected and not hook_errors.origin_of(error):
        _mark(error, "communication")


def _mark(error: BaseException, origin: Origin) -> None:
    hook_errors.note_origin(error, origin)
    _quotations.append((f"{type(error).__name__}: {_message_of(error)}", origin))


def origin_of(error: BaseException) -> Origin | None:
    """Return None if the error is the program's own. A group has an origin only if all its members do."""
    if members := _members_of(error):
        origins = [_origin_among_causes(member) for member in members]
        return origins[0] if all(origins) else None
    return hook_errors.origin_of(error) or _origin_by_text(error)


def _origin_among_causes(error: BaseException, depth: int = 0) -> Origin | None:
    origin = origin_of(error)
    if origin or error.__cause__ is None or depth == _MOST_CAUSES:
        return origin
    return _origin_among_causes(error.__cause__, depth + 1)


def _origin_by_text(error: BaseException) -> Origin | None:
    raiser, message = _raiser(error), _message_of(error)
    if raiser == "program" or backend_errors.is_refusal(message):
        return None
    if _has_base(error, "DistError"):
        return "communication"
    # A library that raises while it handles an error says with `from` whether that error is the cause.
    if not isinstance(error, RuntimeError) or (raiser != "native" and error.__context__):
        return None
    quoted = (origin for text, origin in list(_quotations) if text in f"RuntimeError: {message}")
    return next(quoted, "communication" if backend_errors.is_transport_error(message) else None)


def _raiser(error: BaseException) -> Literal["program", "torch", "library", "native"]:
    """Return whose `raise` statement the error began with."""
    if (entry := innermost_entry(error)) is None:
        return "program"
    if not is_at_raise(entry):
        return "native"
    if str(entry.tb_frame.f_globals.get("__name__")).startswith("torch."):
        return "torch"
    # The standard library only raises what the program has handed to it.
    is_programs = sites.kind_of(entry.tb_frame.f_code.co_filename) in (sites.Code.USER, sites.Code.STANDARD)
    return "program" if is_programs else "library"


def innermost_entry(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry


def _members_of(error: BaseException) -> list[BaseException]:
    """Return the errors in an exception group, or in the CheckpointException that all ranks raise."""
    if _has_base(error, "BaseExceptionGroup"):
        return list(getattr(error, "exceptions", ()))
    if _has_base(error, "CheckpointException"):
        return [failure[0] for failure in getattr(error, "failures", {}).values()]
    return []


def _has_base(error: BaseException, name: str) -> bool:
    """Test for a base class by its name, which needs no import and also finds a backport."""
    return any(base.__name__ == name for base in type(error).__mro__)


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def describe(error: BaseException) -> dict[str, Any]:
    """Return the fields of the event that records an exception."""
    return vars(_as_event(error))


def _as_event(error: BaseException, depth: int = 0) -> events.Error:
    # A failed hook, or a call that the simulation lacks, may not have been noticed on the error's way here.
    if hook_errors.is_hook_failure(error):
        tap.let_through(error)
    site, entry = sites.innermost(traceback.walk_tb(error.__traceback__)), innermost_entry(error)
    if (lacking := hook_errors.unsimulated_by(error)) and tap.observer:
        tap.observer.emit(events.Unsimulated, call=lacking, site=site)
    members = _members_of(error) if depth < _MOST_CAUSES else []
    unexcused_first = sorted(members, key=lambda member: bool(origin_of(member)))
    cause = error.__cause__ if depth < _MOST_CAUSES else None
    return events.Error(
        type=type(error).__name__,
        message=_message_of(error)[:_LONGEST_TEXT],
        bases=[f"{base.__module__}.{base.__qualname__}" for base in type(error).__mro__[:-1]],
        traceback="".join(traceback.format_exception(error))[-_LONGEST_TEXT:] if depth == 0 else "",
        site=site,
        library=sites.library_line(traceback.walk_tb(error.__traceback__)),
        origin=origin_of(error),
        on_purpose=bool(entry and sites.is_users(entry.tb_frame.f_code.co_filename) and is_at_raise(entry)),
        hides=_hidden_by(error),
        members=[_as_event(member, depth + 1) for member in unexcused_first[:_MOST_MEMBERS]],
        cause=None if cause is None else _as_event(cause, depth + 1),
    )


def _hidden_by(error: BaseException) -> str | None:
    """Return the type of a fault's or a peer's error, if this error is the failure of its handler.

    A library's handler may raise an error of its own on purpose, so there only an OSError counts.
    """
    first = error.__context__
    if not (first and first.__traceback__ and isinstance(error, Exception) and _origin_among_causes(first)):
        return None
    if error.__suppress_context__ or origin_of(error):
        return None
    is_users_handler = sites.is_users(first.__traceback__.tb_frame.f_code.co_filename)
    return type(first).__name__ if is_users_handler or isinstance(error, OSError) else None


def set_uncaught(error: BaseException) -> None:
    """Do for an exception that faultlab has caught what the interpreter does for an uncaught one."""
    global _last_id
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    _last_id = id(error)


def uncaught() -> BaseException | None:
    """Return the exception that ended the program, if any did."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or id(error) == _last_id or error.__traceback__ is None:
        return error
    # pytest and others set `sys.last_value` too, and go on. That traceback stops short of the top frame.
    return None if error.__traceback__.tb_frame.f_back else error


def record_uncaught(observer: Observer) -> bool:
    """Record the exception that ended the program, and return whether there was one."""
    if error := uncaught():
        observer.emit(events.Uncaught, **describe(error))
    return error is not None


def tap_threads() -> None:
    """Record each exception that ends a thread other than the main one, or a task of an executor."""
    # This lies below `threading.excepthook`, which the program may replace.
    tap.patch(threading, "_make_invoke_excepthook", lambda _, make: tap.wrapped(make(), _on_thread_error))
    imports.after(_FUTURES, _tap_futures)


def _on_thread_error(observer: Observer, report: Callable[[object], None], thread: object) -> None:
    error = sys.exc_info()[1]
    if isinstance(error, Exception):
        observer.emit(events.ThreadError, **describe(error))
    report(thread)


def _tap_futures() -> None:
    # A wrapper around `result` would leave a frame in a cycle with the exception, and so pin its groups.
    sys.modules[_FUTURES].Future._exception = property(_get_exception, _set_exception)


def _set_exception(future: object, error: BaseException | None) -> None:
    if isinstance(error, Exception) and tap.observer:
        vars(future)[_ERROR_EVENT] = tap.observer.emit(events.ThreadError, **describe(error))
    vars(future)["_exception"] = error


def _get_exception(future: object) -> object:
    """Record that the program has read the exception. The checks then judge what it does with that."""
    if (event := vars(future).pop(_ERROR_EVENT, None)) is not None and tap.observer:
        tap.observer.emit(events.ThreadErrorRead, error=event)
    return vars(future)["_exception"]
