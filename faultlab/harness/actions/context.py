"""What an action is given.

Who a fault's `target` is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.process_table import Child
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


def targets_of(context: LaunchContext, fault: FaultPlan, child: Child) -> list[Child]:
    """The live, recorded processes that it hits. With none, the fault does not fire."""
    if fault.target == "self":
        found = [child]
    elif fault.target == "children":
        found = [child] if unrecorded_below(context, child) else []
    elif fault.target == "tree":
        below = map(context.table.with_pid, linux.descendants(child.pid)) if child.live else ()
        found = [child, *filter(None, below)]
    elif fault.target == "launcher":
        found = [child if child.role == "launcher" else child.parent or child]
    elif fault.target == "store":
        found = store_host(context, child)
    else:
        found = [service for service in context.table.all if service.service == fault.target]
    if fault.effect.preempts:
        pids = [pid for top in found if top.live for pid in linux.descendants(top.pid)]
        found = list(dict.fromkeys([*found, *filter(None, map(context.table.with_pid, pids))]))
    return [target for target in found if target.live and linux.is_running(target.pid)]


def unrecorded_below(context: LaunchContext, child: Child) -> list[int]:
    """The program's own running processes below a rank, such as DataLoader workers."""
    below = linux.descendants(child.pid) if child.live else []
    return [
        pid
        for pid in below
        if linux.is_running(pid) and not cloning.is_helper(pid) and not context.table.with_pid(pid)
    ]


def store_host(context: LaunchContext, child: Child) -> list[Child]:
    """The host of the store that `child` opened last; before it has opened any, the latest host."""
    hosts = [host for host in context.table.live() if host.hosts]
    for port in reversed(child.uses):
        if its := [host for host in hosts if port in host.hosts]:
            return its[-1:]
    return hosts[-1:] if not child.uses else []
