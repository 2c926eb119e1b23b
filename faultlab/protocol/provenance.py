"""Where an exception came from.

The answer is an attribute of the exception. It so survives a re-raise, another thread and pickling, and
nothing has to keep the exception and its frames alive.
"""

from __future__ import annotations

from typing import Literal

Origin = Literal["injected", "communication"]

_ATTRIBUTE = "_faultlab_origin"


def mark(error: BaseException, origin: Origin) -> None:
    """The first mark stands: an injected error may go on to end a wait."""
    vars(error).setdefault(_ATTRIBUTE, origin)


def origin_of(error: BaseException) -> Origin | None:
    return vars(error).get(_ATTRIBUTE)
