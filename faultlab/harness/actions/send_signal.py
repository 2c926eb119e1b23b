"""`do: kill` and `do: signal`"""

import signal

from faultlab.harness.actions.blow import Blow


def kill(blow: Blow) -> None:
    blow.send(signal.SIGKILL)


def act(blow: Blow) -> None:
    number = signal.Signals[blow.fault.options["signal"]]
    blow.send(number)
    if number in (signal.SIGSTOP, signal.SIGCONT):
        may_go_on = any(fault.options.get("signal") == "SIGCONT" for fault in blow.stage.spec.faults)
        for target in blow.targets:
            target.frozen = number == signal.SIGSTOP
            target.stopped |= not may_go_on
