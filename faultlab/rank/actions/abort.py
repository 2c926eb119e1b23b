"""`do: abort`"""

from __future__ import annotations

import sys
from typing import Any

from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    via, scope = action.fault.options["via"], action.fault.options["scope"]
    subject = _subject(action) if "faultlab.c10d.taps" in sys.modules else None
    if subject is None:
        action.recorder.emit("blind", reason=f"the abort found no {scope} to abort")
        return
    from faultlab.c10d import abort
    from faultlab.c10d.taps import groups

    # Recorded here, since a program may have put an abort of its own in the place of torch's.
    action.recorder.aborting(
        via, groups.view_of(subject), action.call if scope == "work" else None, action.fault.index
    )
    try:
        if via == "torch":
            subject.abort()
        else:
            abort.abort(subject)
    except Exception as error:  # faultlab's trouble, which the program must not see
        action.recorder.emit("blind", reason=f"the abort could not be carried out: {error}")


def _subject(action: ActionContext) -> Any:
    from faultlab.c10d.taps import groups, waits

    if action.fault.options["scope"] == "work":
        return waits.work_of(action.call)
    return groups.group_of(action.call.group if action.call else None)
