"""Ends what is left of a launch."""

from __future__ import annotations

import signal

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer
from faultlab.harness.errors import HarnessError
from faultlab.harness.processes import stacks
from faultlab.harness.processes.child import Child
from faultlab.protocol import events

_TEARDOWN_S = 2.0
_SERVICE_GRACE_S = 2.0
_KILL_S = 10.0


def give_up(context: LaunchContext, server: ControlServer, *, early: bool) -> None:
    """Takes the stacks, then lets each rank delete its groups and store, within a bound."""
    running = context.table.live("rank", "launcher")
    context.journal.emit(events.Stuck, early=early, running=[child.id for child in running])
    for child in running:
        child.ended_as = "stuck"
    stacks.take(context, running)
    able = [child for child in running if child.role == "rank" and child.answers]
    for child in running:
        if child.role == "launcher":
            context.table.signal(child, signal.SIGSTOP)  # or it would restart the ranks, or kill them first
    for child in able:
        child.needed = "teardown"
        server.order(child, "teardown", grace=_TEARDOWN_S)
    context.loop.run_until(lambda: not any(child.live for child in able), _TEARDOWN_S)


def end_program(context: LaunchContext) -> None:
    """Launchers before their ranks. A helper that its command has left behind is left to the leak monitor."""
    launchers = [c for c in context.table.live("launcher") if c.parent is None or c.parent.live or c.stopped]
    _kill(context, launchers + context.table.live("rank"))


def end_all(context: LaunchContext) -> None:
    """Services last."""
    _kill(context, context.table.live("launcher") + context.table.live("rank", "store"))
    services = context.table.live("service")
    for service in services:
        service.ended_as = "over"
        context.table.signal(service, signal.SIGTERM)
        context.table.signal(service, signal.SIGCONT)
    context.loop.run_until(
        lambda: not any(service.live for service in services), _SERVICE_GRACE_S, may_skip=True
    )
    _kill(context, context.table.live())
    context.tree.sweep()


def _kill(context: LaunchContext, children: list[Child]) -> None:
    for child in children:
        child.ended_as = child.ended_as or (
            "leaked" if child.leaked else "stopped" if child.stopped else "over"
        )
        child.needed = "kill"
        context.table.signal(child, signal.SIGKILL)

    def left() -> list[str]:
        return [child.name for child in children if child.live]

    def is_reported() -> bool:
        return not left() or not all(spawner.alive for spawner in context.spawners)

    if not context.loop.run_until(is_reported, _KILL_S):
        raise HarnessError(f"{', '.join(left())} outlived SIGKILL by {_KILL_S:g} s")
