"""Describing an uncaught exception, and where it came from."""

from __future__ import annotations

import re
import traceback
from typing import TYPE_CHECKING, Any

from faultlab.protocol import sites

if TYPE_CHECKING:
    from faultlab.rank.recorder import Recorder

_LONGEST_TEXT = 64_000
_MOST_CAUSES = 8
_BACKEND_WORDS = re.compile(
    r"/gloo/|Connection (closed|reset) by peer|Timed out waiting \d+ms|timeout caused pair closure"
    r"|aborted by faultlab\.recovery|NCCL"
)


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


def _origin(recorder: Recorder, error: BaseException, message: str) -> str | None:
    """C++ passes an error on as a new one that quotes it. A handler that quotes it has a context."""
    passed_on = type(error) is RuntimeError and error.__context__ is None
    for kind, text in recorder.triggers.injected:
        if (type(error) is kind and message == text) or (passed_on and text in message):
            return "injected"
    is_torchs = any(base.__name__ == "DistError" for base in type(error).__mro__)
    if (
        is_torchs
        or message in recorder.communication_errors
        or (passed_on and _BACKEND_WORDS.search(message))
    ):
        return "communication"
    return None
