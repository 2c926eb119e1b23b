"""Decides whether an exception was injected, came out of a communication call, or is the program's own."""

from __future__ import annotations

import dis
from collections import deque
from typing import Literal

from faultlab.c10d import errors as backend_errors
from faultlab.observe import hook_errors, sites
from faultlab.protocol import provenance
from faultlab.protocol.provenance import Origin

MOST_CAUSES = 8

_RAISE = dis.opmap["RAISE_VARARGS"]

# Native code and libraries pass an error on as a new one that quotes it. These are the texts to look for.
_quotations: deque[tuple[str, Origin]] = deque(maxlen=64)


def note_injected(error: BaseException) -> BaseException:
    provenance.mark(error, "injected")
    _quotations.append((f"{type(error).__name__}: {message_of(error)}", "injected"))
    return error


def note_failed_wait(error: BaseException) -> None:
    """A call that torch rejects has communicated with nobody."""
    if hook_errors.is_from_handler(error):  # it comes out of a wait that has not failed
        return
    message = message_of(error)
    rejected = backend_errors.is_refusal(message) or (_raiser(error) == "torch" and not _is_dist_error(error))
    if isinstance(error, RuntimeError | OSError) and not rejected and not provenance.origin_of(error):
        provenance.mark(error, "communication")
        _quotations.append((f"{type(error).__name__}: {message}", "communication"))


def origin_of(error: BaseException) -> Origin | None:
    if members := members_of(error):
        origins = [_first_origin(member) for member in members]
        return origins[0] if all(origins) else None
    return provenance.origin_of(error) or _passed_on(error)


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
