"""`do: raise`"""

from __future__ import annotations

import builtins
import pkgutil
import sys

from faultlab.protocol import events
from faultlab.protocol.plan import INJECTED_MESSAGE
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.recording import origins


def act(action: ActionContext) -> None:
    name = action.fault.options["error"]
    message = action.fault.options["message"] or INJECTED_MESSAGE
    try:
        error = _find(name)(message)
        if not isinstance(error, BaseException):
            raise TypeError("it is not an exception")
    except Exception as problem:
        action.recorder.emit(events.Blind, reason=f"`error: {name}` could not be raised: {problem}")
        return
    origins.note_injected(error)
    raise error


def _find(name: str) -> type[BaseException]:
    """A bare name is a builtin, the script's own, or torch.distributed's."""
    homes = (builtins, sys.modules.get("__main__"), sys.modules.get("torch.distributed"))
    found = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
    return found or pkgutil.resolve_name(name)  # type: ignore[no-any-return]
