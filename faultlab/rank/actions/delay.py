"""`do: delay`"""

from time import sleep

from faultlab.protocol import events
from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    try:
        sleep(action.fault.options["duration"])
    finally:
        action.recorder.emit(events.FaultOver, index=action.fault.index)
