"""`do: kill` and `do: signal`"""

import signal

from faultlab.harness.actions import freeze
from faultlab.harness.actions.context import ActionContext


def kill(action: ActionContext) -> None:
    action.send(signal.SIGKILL, action.pids())


def act(action: ActionContext) -> None:
    number = signal.Signals[action.fault.options["signal"]]
    if number == signal.SIGSTOP:
        freeze.act(action)
    elif number == signal.SIGCONT:
        freeze.resume(action, action.pids())
    else:
        action.send(number, action.pids())
