"""`do: kill` and `do: signal`"""

import signal

from faultlab.harness.actions import freeze
from faultlab.harness.actions.context import ActionContext


def act(action: ActionContext) -> None:
    effect = action.fault.effect.on_children or action.fault.effect
    number = signal.Signals[effect.signal or ""]
    if number == signal.SIGSTOP:
        freeze.act(action)
    elif number == signal.SIGCONT:
        freeze.resume(action, action.pids())
    else:
        action.send(number, action.pids())
