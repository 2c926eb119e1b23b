"""`do: delay`"""

from time import sleep

from faultlab.rank.actions.context import Shot


def act(shot: Shot) -> None:
    try:
        sleep(shot.fault.options["duration"])
    finally:
        shot.recorder.emit("fault_over", index=shot.fault.index)
