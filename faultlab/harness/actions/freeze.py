"""`do: freeze`"""

import signal

from faultlab.harness.actions.blow import Blow


def act(blow: Blow) -> None:
    duration_s = blow.fault.options["duration"]
    blow.send(signal.SIGSTOP)
    for target in blow.targets:
        target.frozen = True
        target.stopped |= duration_s is None
        target.frozen_for_good |= duration_s is None
    if duration_s is not None:
        blow.later(duration_s, blow.targets[0], lambda: _thaw(blow))


def _thaw(blow: Blow) -> None:
    blow.note_over()
    if not any(target.frozen_for_good for target in blow.targets):
        blow.send(signal.SIGCONT)
        for target in blow.targets:
            target.frozen = False
