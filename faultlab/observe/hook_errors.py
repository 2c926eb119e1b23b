"""Tracks where an exception came from, and decides whether it is a bug in one of faultlab's hooks.

A hook stands between the program and a function of torch or Python, so the program's errors pass through it
too. The traceback tells the two apart by what the innermost hook was doing:

1. It was in a call that it made `on_behalf` of the program. The error is the program's.
2. It ran a `raise` statement, as the simulation does to imitate NCCL. The error is the program's.
3. It was doing anything else, so the hook itself has failed.

A wrong argument can also trip a hook before it reaches the function that would have rejected it. For that
case, `refusal_by` gives the same call to the real function.

What is known about an exception is noted in its attributes. A note therefore survives a re-raise, another
thread and pickling, and nothing has to keep the exception and its frames alive.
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
        *("rank/points/", "rank/recording/", "rank/actions/"),
        *("rank/triggers.py", "rank/endings.py", "rank/nodes.py"),
    )
)
_ORIGIN = "_faultlab_origin"
_FROM_HANDLER = "_faultlab_from_handler"
_WRONG_CALL = "_faultlab_wrong_call"
_UNSIMULATED = "_faultlab_unsimulated"
_RAISE, _YIELD = dis.opmap["RAISE_VARARGS"], dis.opmap["YIELD_VALUE"]


def on_behalf(function: F) -> F:
    """Wrap a function that a hook calls for the program, so that its errors count as the program's."""

    @functools.wraps(function, updated=())
    def call_on_behalf(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return cast(F, call_on_behalf)


_ON_BEHALF = on_behalf(print).__code__


def note_origin(error: BaseException, origin: Origin) -> None:
    """Note where an error came from. The first note stays, because an injected error may later end a wait."""
    vars(error).setdefault(_ORIGIN, origin)


def origin_of(error: BaseException) -> Origin | None:
    return vars(error).get(_ORIGIN)


def note_from_handler(error: BaseException) -> None:
    """Note that a signal handler raised the error. It can then surface in any frame, even in a hook's."""
    vars(error)[_FROM_HANDLER] = True


def is_from_handler(error: BaseException) -> bool:
    return _FROM_HANDLER in vars(error)


def note_wrong_call(error: BaseException) -> None:
    """Note that the real function has blamed the program for the error.

    Python 3.10 puts the hook's frames back into the traceback on a re-raise, so the next hook would otherwise
    judge the error again.
    """
    vars(error)[_WRONG_CALL] = True


def note_unsimulated(error: Exception, what: str) -> Exception:
    """Note that a real GPU would not raise the error. This matters only if the program does not catch it."""
    vars(error)[_UNSIMULATED] = what
    return error


def unsimulated_by(error: BaseException) -> str | None:
    return vars(error).get(_UNSIMULATED)


def is_hook_failure(error: BaseException) -> bool:
    """Return whether a hook caused the error. Call this before faultlab's frames leave the traceback."""
    # If the program has used up the memory or the stack, any frame can be the first to notice.
    if not isinstance(error, Exception) or isinstance(error, MemoryError | RecursionError):
        return False
    if origin_of(error) or is_from_handler(error) or _WRONG_CALL in vars(error):
        return False
    innermost, entry = None, error.__traceback__
    while entry:
        file = entry.tb_frame.f_code.co_filename
        if file.startswith(_HOOKS):
            # An error that is thrown into a context manager began elsewhere.
            if _instruction(entry) != _YIELD:
                innermost = entry
        elif sites.is_users(file):
            innermost = None
        entry = entry.tb_next
    if innermost is None:
        return False
    if innermost.tb_frame.f_code is _ON_BEHALF:
        return isinstance(error, TypeError) and not _accepts(**innermost.tb_frame.f_locals)
    is_own_kind = isinstance(error, AssertionError) or type(error).__module__.startswith("faultlab.")
    return is_own_kind or not is_at_raise(innermost)


def refusal_by(original: Callable[[], object], error: BaseException) -> Exception | None:
    """Make the program's call without the hook, and return its error if that shows the call to be wrong.

    Only a TypeError shows this, or the very error that the hook ran into. Any other error may just mean that
    the hook had already made the call once.
    """
    try:
        original()
    except Exception as refusal:
        if isinstance(refusal, TypeError) or (type(refusal), str(refusal)) == (type(error), str(error)):
            return refusal
    return None


def is_at_raise(entry: TracebackType) -> bool:
    return _instruction(entry) == _RAISE


def _instruction(entry: TracebackType) -> int:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti]


def _accepts(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether the function accepts these arguments. If not, the hook may have chosen them wrongly."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Most native functions have no signature.
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
