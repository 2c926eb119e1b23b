"""`do: preempt`: SIGTERM to the targets and all below them, and SIGKILL to what is left after the grace."""

from __future__ import annotations

import signal

from faultlab.harness.actions.context import ActionContext, Cancel
from faultlab.harness.processes.process_table import Child
from faultlab.protocol import events
from faultlab.system import linux


def act(action: ActionContext) -> None:
    _Preemption(action).begin()


class _Preemption:
    def __init__(self, action: ActionContext) -> None:
        self._action, self._context = action, action.context
        self._pids = action.pids()
        self._is_over = False
        self._cancellations: list[Cancel] = []

    def begin(self) -> None:
        action, grace_s = self._action, self._action.fault.options["grace"]
        self._context.preempted.update(self._pids)
        # Parents come first, so that one with no handler cannot see its children die.
        action.send(signal.SIGTERM, self._pids)
        self._cancellations = [action.later(grace_s, target, self._kill_all) for target in action.targets]
        self._context.table.on_end.append(self._on_end)
        # Children can outlive the program, and so the injector's timers.
        self._context.loop.after(grace_s, self._kill_orphans)

    def _on_end(self, _: Child) -> None:
        if not any(target.live for target in self._action.targets):
            self._end()

    def _end(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._action.note_over()
        for cancel in self._cancellations:
            cancel()

    def _kill_all(self) -> None:
        """A launcher may have started new ranks meanwhile, which end with it."""
        pids = list(filter(linux.is_running, self._action.pids()))
        killed = [child.id for pid in pids if (child := self._context.table.with_pid(pid))]
        self._context.journal.emit(
            events.GraceOver, p=self._action.child.id, index=self._action.fault.index, killed=killed
        )
        self._action.send(signal.SIGKILL, pids)
        self._end()

    def _kill_orphans(self) -> None:
        self._action.send(signal.SIGKILL, [pid for pid in self._context.strays() if pid in self._pids])
