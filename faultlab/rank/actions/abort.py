"""`do: abort`"""

from __future__ import annotations

from faultlab.observe import library
from faultlab.protocol import events
from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    via, scope = action.fault.options["via"], action.fault.options["scope"]
    found = library.current.abortable(action.call, scope=scope, via=via)
    if found is None:
        action.recorder.emit(events.Blind, reason=f"the abort found no {scope} to abort")
        return
    # Recorded here, since a program may have put an abort of its own in the place of torch's.
    action.recorder.aborting(via, found.group, action.call if scope == "work" else None, action.fault.index)
    try:
        found.abort()
    except Exception as error:  # faultlab's own error, which the program must not see
        action.recorder.emit(events.Blind, reason=f"the abort could not be carried out: {error}")
