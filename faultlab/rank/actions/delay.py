"""`do: delay`"""

from time import sleep

from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    try:
        sleep(action.fault.options["duration"])
    finally:
        action.recorder.emit("fault_over", index=action.fault.index)
