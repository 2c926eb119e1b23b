"""`do: abort`"""

from __future__ import annotations

import sys

from faultlab.rank.actions.shot import Shot


def act(shot: Shot) -> None:
    subject = _subject(shot) if "faultlab.c10d.taps" in sys.modules else None
    if subject is None:
        shot.recorder.emit("blind", reason=f"the abort found no {shot.fault.options['scope']} to abort")
        return
    from faultlab import recovery

    try:
        if shot.fault.options["via"] == "torch":
            subject.abort()  # type: ignore[attr-defined]
        else:
            recovery.abort(subject)  # type: ignore[arg-type]
    except Exception as error:  # faultlab's trouble, which the program must not see
        shot.recorder.emit("blind", reason=f"the abort could not be carried out: {error}")


def _subject(shot: Shot) -> object | None:
    from faultlab.c10d.taps import groups, waits

    if shot.fault.options["scope"] == "work":
        return waits.work_of(shot.call)
    return groups.group_of(shot.call.group if shot.call else None)
