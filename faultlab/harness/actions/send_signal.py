"""`do: kill` and `do: signal`"""

import signal

from faultlab.harness.actions import freeze
from faultlab.harness.actions.context import ActionContext
from faultlab.harness.errors import HarnessError
from faultlab.system import linux

_DYING_S = 10.0  # Only a process that is stuck in the kernel takes longer to die.


def act(action: ActionContext) -> None:
    effect = action.fault.effect.on_children or action.fault.effect
    number = signal.Signals[effect.signal or ""]
    if number == signal.SIGSTOP:
        freeze.act(action)
    elif number == signal.SIGCONT:
        freeze.resume(action, action.pids())
    elif number == signal.SIGKILL:
        _kill(action, action.pids())
    else:
        action.send(number, action.pids())


def _kill(action: ActionContext, pids: list[int]) -> None:
    """Kill processes. If the process that triggered the fault survives, wait until they have ended.

    A killed process takes some milliseconds to die. In that time it still accepts connections, and its
    parent sees it as alive. The triggering thread goes on when this returns, and must not race with that.
    """
    action.send(signal.SIGKILL, pids)
    if action.child.pid in pids:
        return
    for pid in pids:
        if not linux.wait_for_end(pid, _DYING_S):
            raise HarnessError(f"process {pid} outlived SIGKILL by {_DYING_S:g} s")
