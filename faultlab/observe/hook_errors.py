"""Decides whether an exception is the program's own, or a bug in one of faultlab's hooks.

A hook stands between the program and a function of torch or Python, so both kinds pass through it. The
traceback tells them apart, by what the innermost hook was doing:

1. It was in a call that it made `on_behalf` of the program. The error is the program's.
2. It ran a `raise` statement, as the simulation does to imitate NCCL. The error is the program's.
3. It was doing anything else, so the hook itself has failed.

A wrong argument can also trip a hook before it reaches the function that would have rejected it. For that
case, `refusal_by` gives the same call to the real function.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from faultlab.observe import sites
from faultlab.protocol.events import Origin

F = TypeVar("F", bound=Callable[..., Any])

# The rest of `rank` starts the program, so the program's own errors may begin there.
_HOOKS = tuple(
    sites.PACKAGE + part
    for part in (
        *("observe/", "c10d/taps/", "simulated_gpus/", "training/recording/"),
        *("rank/points/", "rank/recording/", "rank/actions/", "rank/triggers.py", "rank/endings.py"),
    )
)
_ORIGIN = "_faultlab_origin"
_FROM_HANDLER = "_faultlab_from_handler"
_WRONG_CALL = "_faultlab_wrong_call"
_UNSIMULATED = "_faultlab_unsimulated"
_RAISE, _YIELD = dis.opmap["RAISE_VARARGS"], dis.opmap["YIELD_VALUE"]


def on_behalf(function: F) -> F:
    """Wraps a function that a hook calls for the program, so that what it raises counts as the program's."""

    @functools.wraps(function, updated=())
    def call_on_behalf(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return cast(F, call_on_behalf)


_ON_BEHALF = on_behalf(print).__code__


def note_origin(error: BaseException, origin: Origin) -> None:
    """The first mark stands: an injected error may go on to end a wait."""
    vars(error).setdefault(_ORIGIN, origin)


def origin_of(error: BaseException) -> Origin | None:
    return vars(error).get(_ORIGIN)


def note_from_handler(error: BaseException) -> None:
    """Marks the error of a signal handler, which can surface in any frame, a hook's or a wait's included."""
    vars(error)[_FROM_HANDLER] = True


def is_from_handler(error: BaseException) -> bool:
    return _FROM_HANDLER in vars(error)


def note_wrong_call(error: BaseException) -> None:
    """Marks an error for which the real function has blamed the program. Python 3.10 puts the hook's frames
    back into the traceback when it is raised again, so the next hook would otherwise judge it anew."""
    vars(error)[_WRONG_CALL] = True


def note_unsimulated(error: Exception, what: str) -> Exception:
    """Marks an error that only the simulation raises. It matters only if the program does not handle it."""
    vars(error)[_UNSIMULATED] = what
    return error


def unsimulated_by(error: BaseException) -> str | None:
    return vars(error).get(_UNSIMULATED)


def is_hook_failure(error: BaseException) -> bool:
    """Whether a hook has failed. Ask before faultlab's frames are taken out of the traceback."""
    # The program may have used up the memory or the stack, whichever frame then notices.
    if not isinstance(error, Exception) or isinstance(error, MemoryError | RecursionError):
        return False
    if origin_of(error) or is_from_handler(error) or _WRONG_CALL in vars(error):
        return False
    innermost, entry = None, error.__traceback__
    while entry:
        file = entry.tb_frame.f_code.co_filename
        if file.startswith(_HOOKS):
            # An error that is thrown into a context manager began elsewhere.
            innermost = innermost if _instruction(entry) == _YIELD else entry
        elif sites.is_users(file):
            innermost = None
        entry = entry.tb_next
    if innermost is None:
        return False
    if innermost.tb_frame.f_code is _ON_BEHALF:
        return isinstance(error, TypeError) and not _fits(**innermost.tb_frame.f_locals)
    is_own_kind = isinstance(error, AssertionError) or type(error).__module__.startswith("faultlab.")
    return is_own_kind or _instruction(innermost) != _RAISE


def refusal_by(original: Callable[[], object], error: BaseException) -> Exception | None:
    """Makes the program's call without the hook, and returns its error if that shows the call to be wrong.

    That is a TypeError, or the very error that the hook ran into. Any other may only mean that the hook had
    already made the call once.
    """
    try:
        original()
    except Exception as refusal:
        if isinstance(refusal, TypeError) or (type(refusal), str(refusal)) == (type(error), str(error)):
            return refusal
    return None


def _instruction(entry: TracebackType) -> int:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti]


def _fits(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the function takes such arguments. If not, either the program or the hook has chosen them."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # most native functions have none
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
