"""Decides whether an exception was injected, came out of a communication call, or is the program's own.

Describing an uncaught exception.

Exceptions that end a thread other than the main one, or a task of an executor.
"""

from __future__ import annotations

import dis
import opcode
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from faultlab.c10d import errors as backend_errors
from faultlab.observe import hook_errors, sites, tap
from faultlab.protocol import events
from faultlab.protocol.events import Origin
from faultlab.rank.recording import errors
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports

MOST_CAUSES = 8

_RAISE = dis.opmap["RAISE_VARARGS"]

# Native code and libraries pass an error on as a new one that quotes it. These are the texts to look for.
_quotations: deque[tuple[str, Origin]] = deque(maxlen=64)


def note_injected(error: BaseException) -> BaseException:
    hook_errors.note_origin(error, "injected")
    _quotations.append((f"{type(error).__name__}: {message_of(error)}", "injected"))
    return error


def note_failed_wait(error: BaseException) -> None:
    """A call that torch rejects has communicated with nobody."""
    if hook_errors.is_from_handler(error):  # it comes out of a wait that has not failed
        return
    message = message_of(error)
    rejected = backend_errors.is_refusal(message) or (_raiser(error) == "torch" and not _is_dist_error(error))
    if isinstance(error, RuntimeError | OSError) and not rejected and not hook_errors.origin_of(error):
        hook_errors.note_origin(error, "communication")
        _quotations.append((f"{type(error).__name__}: {message}", "communication"))


def origin_of(error: BaseException) -> Origin | None:
    if members := members_of(error):
        origins = [_first_origin(member) for member in members]
        return origins[0] if all(origins) else None
    return hook_errors.origin_of(error) or _passed_on(error)


def members_of(error: BaseException) -> list[BaseException]:
    """Of an exception group or its backport, or of the CheckpointException that all ranks raise for one."""
    if _has_base(error, "BaseExceptionGroup"):
        return list(getattr(error, "exceptions", ()))
    if _has_base(error, "CheckpointException"):
        return [failure[0] for failure in getattr(error, "failures", {}).values()]
    return []


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def _first_origin(error: BaseException | None) -> Origin | None:
    """Of an error or its causes."""
    for _ in range(MOST_CAUSES + 1):
        if error is None:
            break
        if origin := origin_of(error):
            return origin
        error = error.__cause__
    return None


def _passed_on(error: BaseException) -> Origin | None:
    """The text counts only if the program did not write it."""
    raiser, message = _raiser(error), message_of(error)
    if raiser == "program" or backend_errors.is_refusal(message):
        return None
    if _is_dist_error(error):
        return "communication"
    # A library that raises while it handles an error says with `from` whether that is the cause.
    if not isinstance(error, RuntimeError) or (raiser != "native" and error.__context__):
        return None
    quoted = (origin for text, origin in list(_quotations) if text in f"RuntimeError: {message}")
    return next(quoted, "communication" if backend_errors.is_transport_error(message) else None)


def _raiser(error: BaseException) -> Literal["program", "torch", "library", "native"]:
    """Whose `raise` statement it began with. The standard library only raises what it was handed."""
    entry = error.__traceback__
    if entry is None:
        return "program"
    while entry.tb_next:
        entry = entry.tb_next
    frame = entry.tb_frame
    if frame.f_code.co_code[entry.tb_lasti] != _RAISE:
        return "native"
    if str(frame.f_globals.get("__name__")).startswith("torch."):
        return "torch"
    is_programs = sites.kind_of(frame.f_code.co_filename) in (sites.Code.USER, sites.Code.STANDARD)
    return "program" if is_programs else "library"


def _is_dist_error(error: BaseException) -> bool:
    return _has_base(error, "DistError")


def _has_base(error: BaseException, name: str) -> bool:
    """By name, so that nothing has to be imported."""
    return any(base.__name__ == name for base in type(error).__mro__)


if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder

_LONGEST_TEXT = 64_000
_MOST_MEMBERS = 16

_last_id = 0  # not the exception itself, which would then keep its frames for longer


def end_of_program(error: BaseException) -> None:
    """Does for an exception that faultlab caught what the interpreter does for one that nobody did."""
    global _last_id
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    _last_id = id(error)


def uncaught() -> BaseException | None:
    """The exception that ended the program. pytest and others also set `sys.last_value`, and go on."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or id(error) == _last_id or error.__traceback__ is None:
        return error
    return None if error.__traceback__.tb_frame.f_back else error


def record_uncaught(recorder: Recorder) -> bool:
    """Says whether there was one."""
    if error := uncaught():
        recorder.emit(events.Uncaught, **describe(error))
    return error is not None


def describe(error: BaseException) -> dict[str, Any]:
    """Return the fields of the event that records an exception."""
    return vars(_as_event(error))


def _as_event(error: BaseException, depth: int = 0) -> events.Error:
    """It also notices a failure of a hook, or a gap in the simulation, that no guard has seen on the way."""
    if hook_errors.is_hook_failure(error):
        tap.let_through(error)
    site = sites.innermost(traceback.walk_tb(error.__traceback__))
    if (lacking := hook_errors.unsimulated_by(error)) and tap.observer:
        tap.observer.emit(events.Unsimulated, call=lacking, site=site)
    members = members_of(error) if depth < MOST_CAUSES else []
    own_first = sorted(members, key=lambda member: bool(origin_of(member)))
    cause = error.__cause__ if depth < MOST_CAUSES else None
    return events.Error(
        type=type(error).__name__,
        message=message_of(error)[:_LONGEST_TEXT],
        bases=[f"{base.__module__}.{base.__qualname__}" for base in type(error).__mro__[:-1]],
        traceback="".join(traceback.format_exception(error))[-_LONGEST_TEXT:] if depth == 0 else "",
        site=site,
        library=sites.library_line(traceback.walk_tb(error.__traceback__)),
        origin=origin_of(error),
        on_purpose=_is_on_purpose(error),
        members=[_as_event(member, depth + 1) for member in own_first[:_MOST_MEMBERS]],
        cause=None if cause is None else _as_event(cause, depth + 1),
    )


def _is_on_purpose(error: BaseException) -> bool:
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None or not sites.is_users((code := innermost.tb_frame.f_code).co_filename):
        return False
    return code.co_code[innermost.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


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
