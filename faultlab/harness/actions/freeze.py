"""`do: freeze`, which `signal: SIGSTOP` is too. A process goes on once the last of its freezes is over."""

import signal

from faultlab.harness.actions.context import ActionContext


def act(action: ActionContext) -> None:
    duration_s, pids = action.fault.options["duration"], action.pids()
    may_go_on = any(fault.effect.resumes for fault in action.context.spec.faults)
    freeze = object()
    for pid in pids:
        action.context.freezes[pid].add(freeze)
    action.send(signal.SIGSTOP, pids)
    for target in [target for target in action.targets if target.pid in pids]:
        target.frozen = True
        target.stopped |= duration_s is None and not may_go_on
    if duration_s is not None:
        action.later(duration_s, action.targets[0], lambda: _end(action, freeze, pids))


def resume(action: ActionContext, pids: list[int]) -> None:
    """Sends SIGCONT, which ends every freeze of these processes."""
    for pid in pids:
        action.context.freezes.pop(pid, None)
    action.send(signal.SIGCONT, pids)
    for target in action.targets:
        target.frozen &= target.pid not in pids


def _end(action: ActionContext, freeze: object, pids: list[int]) -> None:
    action.note_over()
    for pid in pids:
        action.context.freezes[pid].discard(freeze)
    resume(action, [pid for pid in pids if not action.context.freezes[pid]])
