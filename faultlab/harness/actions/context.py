"""Finds the processes that a fault is aimed at, and gives an action the means to act on them."""

from __future__ import annotations

import signal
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
    child: Child  # The process that triggered the fault.
    targets: list[Child]
    later: Callable[[float, Child, Callable[[], object]], Cancel]  # This is `Injector.later`.
    # A fault with `link_bytes` calls this once those bytes have passed. It is `Injector._take_effect`.
    take_effect: Callable[[], bool]

    def pids(self) -> list[int]:
        """Return the pids to signal. Children are included for a tree, node or service, and by `preempt`."""
        if self.fault.effect.on_children:
            return _unrecorded_below(self.context, self.targets[0])
        live = [target.pid for target in self.targets if target.live]
        if self.fault.effect.preempts or self.fault.target == "node":
            below = [pid for top in live for pid in linux.descendants(top) if not cloning.is_helper(pid)]
            return list(dict.fromkeys(live + below))
        if self.fault.target == "job":
            return live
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
    """Return the live, recorded processes that a fault hits. If there are none, the fault does not fire."""
    if fault.target == "self":
        found = [child]
    elif fault.target == "children":
        found = [child] if _unrecorded_below(context, child) else []
    elif fault.target == "tree":
        found = [child, *_recorded_below(context, child)]
    elif fault.target == "launcher":
        found = [child if child.role == "launcher" else child.parent or child]
    elif fault.target == "store":
        found = _store_host(context, child)
    elif fault.target == "node":  # The launchers come first, so that none sees its ranks die.
        on_node = (other for role in ("launcher", "rank") for other in context.table.live(role))
        found = [other for other in on_node if other.node == child.node]
    elif fault.target == "job" and fault.effect.preempts:
        found = context.scheduler.processes()
    elif fault.target == "job":
        found = context.scheduler.receivers(signal.Signals[fault.effect.signal or "SIGSTOP"])
    else:
        found = [service for service in context.table.all if service.name == fault.target]
    if fault.effect.preempts:
        below = [process for top in found for process in _recorded_below(context, top)]
        found = list(dict.fromkeys(found + below))
    return [target for target in found if target.live and linux.is_running(target.pid)]


def _recorded_below(context: LaunchContext, child: Child) -> list[Child]:
    below = linux.descendants(child.pid) if child.live else []
    return [process for pid in below if (process := context.table.with_pid(pid))]


def _unrecorded_below(context: LaunchContext, child: Child) -> list[int]:
    """Return the program's own running processes below a rank, such as DataLoader workers."""
    below = linux.descendants(child.pid) if child.live else []
    return [
        pid
        for pid in below
        if linux.is_running(pid) and not cloning.is_helper(pid) and not context.table.with_pid(pid)
    ]


def _store_host(context: LaunchContext, child: Child) -> list[Child]:
    """Return the host of the store that `child` opened last, or the newest host if it has opened none."""
    hosts = [host for host in context.table.live() if host.hosts]
    for port in reversed(child.uses):
        if matching := [host for host in hosts if port in host.hosts]:
            return matching[-1:]
    return hosts[-1:] if not child.uses else []
