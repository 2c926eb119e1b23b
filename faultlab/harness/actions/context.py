"""What an action is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.targets import unrecorded_below
from faultlab.harness.processes.child import Child
from faultlab.protocol import events
from faultlab.protocol.plan import FaultPlan
from faultlab.system import linux
from faultlab.warm import cloning

Cancel = Callable[[], object]


@dataclass(frozen=True)
class ActionContext:
    """One firing of a fault."""

    context: LaunchContext
    fault: FaultPlan
    child: Child  # where it was triggered
    targets: list[Child]
    later: Callable[[float, Child, Callable[[], object]], Cancel]  # delay, about whom, callback
    # For a fault with `link_bytes`: records it and arms its followers. False if the launch is over.
    take_effect: Callable[[], bool]

    def pids(self) -> list[int]:
        """The processes to signal. A tree, a service and a pre-empted process include those below them."""
        if self.fault.effect.on_children:
            return unrecorded_below(self.context, self.targets[0])
        live = [target.pid for target in self.targets if target.live]
        if self.fault.effect.preempts:
            below = [pid for top in live for pid in linux.descendants(top) if not cloning.is_helper(pid)]
            return list(dict.fromkeys(live + below))
        whole_tree = self.fault.target == "tree" or self.targets[0].role == "service"
        below = linux.descendants(self.targets[0].pid) if whole_tree and self.targets[0].live else []
        return live + [pid for pid in below if not self.context.table.with_pid(pid)]

    def send(self, number: int, pids: list[int]) -> None:
        for pid in pids:
            if child := self.context.table.with_pid(pid):
                self.context.table.signal(child, number)
            else:
                self.context.tree.signal(pid, number)

    def note_over(self) -> None:
        self.context.journal.emit(events.FaultOver, p=self.child.id, index=self.fault.index)
