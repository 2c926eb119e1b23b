"""`do: abort`"""

from __future__ import annotations

import sys
from typing import Any

from faultlab.rank.actions.context import Shot


def act(shot: Shot) -> None:
    via, scope = shot.fault.options["via"], shot.fault.options["scope"]
    subject = _subject(shot) if "faultlab.c10d.taps" in sys.modules else None
    if subject is None:
        shot.recorder.emit("blind", reason=f"the abort found no {scope} to abort")
        return
    from faultlab.c10d import abort
    from faultlab.c10d.taps import groups

    # Recorded here, since a program may have put an abort of its own in the place of torch's.
    shot.recorder.aborting(
        via, groups.view_of(subject), shot.call if scope == "work" else None, shot.fault.index
    )
    try:
        if via == "torch":
            subject.abort()
        else:
            abort.abort(subject)
    except Exception as error:  # faultlab's trouble, which the program must not see
        shot.recorder.emit("blind", reason=f"the abort could not be carried out: {error}")


def _subject(shot: Shot) -> Any:
    from faultlab.c10d.taps import groups, waits

    if shot.fault.options["scope"] == "work":
        return waits.work_of(shot.call)
    return groups.group_of(shot.call.group if shot.call else None)
