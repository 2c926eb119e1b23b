"""`do: kill` and `do: signal`"""

import signal

from faultlab.harness.actions import freeze
from faultlab.harness.actions.context import Blow


def kill(blow: Blow) -> None:
    blow.send(signal.SIGKILL, blow.pids())


def act(blow: Blow) -> None:
    number = signal.Signals[blow.fault.options["signal"]]
    if number == signal.SIGSTOP:
        freeze.act(blow)
    elif number == signal.SIGCONT:
        freeze.resume(blow, blow.pids())
    else:
        blow.send(number, blow.pids())
