"""What an action is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.child import Child
from faultlab.protocol import events
from faultlab.protocol.plan import FaultPlan
from faultlab.system import linux


@dataclass(frozen=True)
class ActionContext:
    """One firing of a fault."""

    context: LaunchContext
    fault: FaultPlan
    child: Child  # where it was triggered
    targets: list[Child]
    later: Callable[[float, Child, Callable[[], object]], None]  # delay, about whom, callback
    # For a fault with `link_bytes`: records it and arms its followers. False if the launch is over.
    take_effect: Callable[[], bool]

    def pids(self) -> list[int]:
        """The live targets, and for a tree or a service the unrecorded processes below them."""
        whole_tree = self.fault.target == "tree" or self.targets[0].role == "service"
        below = linux.descendants(self.targets[0].pid) if whole_tree and self.targets[0].live else []
        strays = [pid for pid in below if not self.context.table.with_pid(pid)]
        return [target.pid for target in self.targets if target.live] + strays

    def send(self, number: int, pids: list[int]) -> None:
        for pid in pids:
            if child := self.context.table.with_pid(pid):
                self.context.table.signal(child, number)
            else:
                self.context.tree.signal(pid, number)

    def note_over(self) -> None:
        self.context.journal.emit(events.FaultOver, p=self.child.id, index=self.fault.index)
