"""Describing an uncaught exception, and where it came from."""

from __future__ import annotations

import re
import sys
import traceback
from collections import deque
from typing import TYPE_CHECKING, Any

from faultlab.c10d.errors import is_refusal
from faultlab.protocol import sites

if TYPE_CHECKING:
    from faultlab.rank.recorder import Recorder

_LONGEST_TEXT = 64_000
_MOST_CAUSES = 8
_BACKEND_WORDS = re.compile(
    r"/gloo/|Connection (closed|reset) by peer|Timed out waiting \d+ms|timeout caused pair closure"
    r"|aborted by faultlab\.recovery|NCCL"
)

_last_id = 0  # not the exception itself, which would then keep its frames for longer


_failed_waits: deque[str] = deque(maxlen=64)  # messages: an exception pins its frames


def note_failed_wait(error: BaseException) -> None:
    if isinstance(error, RuntimeError | OSError) and not is_refusal(message := str(error)):
        _failed_waits.append(message)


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
        recorder.emit("uncaught", **describe(recorder, error))
    return error is not None


def describe(recorder: Recorder, error: BaseException, depth: int = 0) -> dict[str, Any]:
    """The fields of an `uncaught` event."""
    kind, message = type(error), _message(error)
    fields: dict[str, Any] = {
        "type": kind.__name__,
        "message": message[:_LONGEST_TEXT],
        "bases": [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__[:-1]],
        "site": sites.innermost(traceback.walk_tb(error.__traceback__)),
        "origin": _origin(recorder, error, message),
    }
    if depth == 0:
        fields["traceback"] = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    if error.__cause__ and depth < _MOST_CAUSES:
        fields["cause"] = describe(recorder, error.__cause__, depth + 1)
    return {name: value for name, value in fields.items() if value is not None}


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def _first_origin(recorder: Recorder, error: BaseException) -> str | None:
    """Of an error or its causes."""
    link: BaseException | None = error
    for _ in range(_MOST_CAUSES + 1):
        if link is None:
            break
        if origin := _origin(recorder, link, _message(link)):
            return origin
        link = link.__cause__
    return None


def _origin(recorder: Recorder, error: BaseException, message: str) -> str | None:
    """C++ passes an error on as a new one that quotes it. A handler that quotes it has a context."""
    if any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__):  # or its backport
        origins = [_first_origin(recorder, member) for member in getattr(error, "exceptions", ())]
        return origins[0] if origins and all(origins) else None
    passed_on = type(error) is RuntimeError and error.__context__ is None
    for kind, text in recorder.triggers.injected:
        if (type(error) is kind and message == text) or (passed_on and text in message):
            return "injected"
    is_torchs = any(base.__name__ == "DistError" for base in type(error).__mro__)
    if (
        is_torchs
        or (isinstance(error, RuntimeError | OSError) and message in _failed_waits)
        or (passed_on and _BACKEND_WORDS.search(message))
    ):
        return "communication"
    return None
