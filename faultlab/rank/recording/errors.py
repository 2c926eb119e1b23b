"""Describing an uncaught exception."""

from __future__ import annotations

import opcode
import sys
import traceback
from typing import TYPE_CHECKING

from faultlab.observe import hook_errors, sites, tap
from faultlab.protocol import events
from faultlab.rank.recording.origins import MOST_CAUSES, members_of, message_of, origin_of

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


def describe(error: BaseException, depth: int = 0) -> events.Error:
    """It also notices a failure of a hook, or a gap in the simulation, that no guard has seen on the way."""
    if hook_errors.is_hooks(error):
        tap.let_through(error)
    kind = type(error)
    fields: events.Error = {
        "type": kind.__name__,
        "message": message_of(error)[:_LONGEST_TEXT],
        "bases": [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__[:-1]],
        "site": sites.innermost(traceback.walk_tb(error.__traceback__)),
        "library": sites.library_line(traceback.walk_tb(error.__traceback__)),
        "origin": origin_of(error),
        "on_purpose": _is_on_purpose(error),
    }
    if (lacking := hook_errors.unsimulated_by(error)) and tap.observer:
        tap.observer.emit(events.Unsimulated, call=lacking, site=fields["site"])
    if depth == 0:
        fields["traceback"] = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    if depth < MOST_CAUSES and (members := members_of(error)):
        own_first = sorted(members, key=lambda member: bool(origin_of(member)))
        fields["members"] = [describe(member, depth + 1) for member in own_first[:_MOST_MEMBERS]]
    if depth < MOST_CAUSES and error.__cause__ is not None:
        fields["cause"] = describe(error.__cause__, depth + 1)
    return fields


def _is_on_purpose(error: BaseException) -> bool:
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None or not sites.is_users((code := innermost.tb_frame.f_code).co_filename):
        return False
    return code.co_code[innermost.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
