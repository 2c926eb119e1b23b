"""Who a fault's `target` is."""

from __future__ import annotations

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.child import Child
from faultlab.protocol.plan import FaultPlan
from faultlab.system import linux
from faultlab.warm import cloning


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
