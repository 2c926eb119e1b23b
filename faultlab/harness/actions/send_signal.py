"""`do: kill`, `do: signal` and `do: freeze`. A freeze is the same as `signal: SIGSTOP`."""

import signal

from faultlab.harness.actions.context import ActionContext
from faultlab.harness.errors import HarnessError
from faultlab.system import linux


def send_signal(action: ActionContext) -> None:
    effect, pids = action.fault.effect.on_children or action.fault.effect, action.pids()
    if effect.freezes:
        _freeze(action, pids)
    elif effect.resumes:
        _resume(action, pids)
    elif effect.signal == "SIGKILL":
        _kill(action, pids)
    else:
        action.send(signal.Signals[effect.signal or ""], pids)


def _kill(action: ActionContext, pids: list[int]) -> None:
    """Kill processes. If the process that triggered the fault survives, wait until they have ended.

    A killed process takes some milliseconds to die. In that time it still accepts connections, and its
    parent sees it as alive. The triggering thread goes on when this returns, and must not race with that.
    """
    action.send(signal.SIGKILL, pids)
    if action.child.pid in pids:
        return
    for pid in pids:
        if not linux.wait_for_end(pid, linux.DYING_S):
            raise HarnessError(f"process {pid} outlived SIGKILL by {linux.DYING_S:g} s")


def _freeze(action: ActionContext, pids: list[int]) -> None:
    """Stop processes. Freezes can overlap, and a process goes on when the last of them is over."""
    duration_s, freezes = action.fault.options["duration"], action.context.freezes
    may_be_resumed = any(fault.effect.resumes for fault in action.context.spec.faults)
    token = object()

    def end() -> None:
        action.note_over()
        for pid in pids:
            freezes[pid].discard(token)
        _resume(action, [pid for pid in pids if not freezes[pid]])

    for pid in pids:
        freezes[pid].add(token)
    action.send(signal.SIGSTOP, pids)
    for target in action.targets:
        if target.pid in pids:
            target.frozen = True
            target.stopped |= duration_s is None and not may_be_resumed
    if duration_s is not None:
        action.later(duration_s, action.targets[0], end)


def _resume(action: ActionContext, pids: list[int]) -> None:
    """Send SIGCONT, which ends every freeze of these processes."""
    for pid in pids:
        action.context.freezes.pop(pid, None)
    action.send(signal.SIGCONT, pids)
    for target in action.targets:
        if target.pid in pids:
            target.frozen = False
