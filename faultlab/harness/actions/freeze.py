"""`do: freeze`, which `signal: SIGSTOP` is too. A process goes on once the last of its freezes is over."""

import signal

from faultlab.harness.actions.context import Blow


def act(blow: Blow) -> None:
    duration_s, pids = blow.fault.options["duration"], blow.pids()
    may_go_on = any(fault.options["signal"] == "SIGCONT" for fault in blow.stage.spec.faults)
    freeze = object()
    for pid in pids:
        blow.stage.freezes[pid].add(freeze)
    blow.send(signal.SIGSTOP, pids)
    for target in blow.targets:
        target.frozen = True
        target.stopped |= duration_s is None and not may_go_on
    if duration_s is not None:
        blow.later(duration_s, blow.targets[0], lambda: _end(blow, freeze, pids))


def resume(blow: Blow, pids: list[int]) -> None:
    """Sends SIGCONT, which ends every freeze of these processes."""
    for pid in pids:
        blow.stage.freezes.pop(pid, None)
    blow.send(signal.SIGCONT, pids)
    for target in blow.targets:
        target.frozen &= target.pid not in pids


def _end(blow: Blow, freeze: object, pids: list[int]) -> None:
    blow.note_over()
    for pid in pids:
        blow.stage.freezes[pid].discard(freeze)
    resume(blow, [pid for pid in pids if not blow.stage.freezes[pid]])
