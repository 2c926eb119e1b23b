"""Ends what is left of a launch."""

from __future__ import annotations

import signal

from faultlab.harness.context import Stage
from faultlab.harness.control.server import Desk
from faultlab.harness.errors import HarnessError
from faultlab.harness.processes import stacks
from faultlab.harness.processes.child import Child

_TEARDOWN_S = 2.0
_SERVICE_GRACE_S = 2.0
_KILL_S = 10.0


def give_up(stage: Stage, desk: Desk, *, early: bool) -> None:
    """Takes the stacks, then lets each rank delete its groups and store, within a bound."""
    running = stage.roster.live("rank", "launcher")
    stage.journal.emit("stuck", early=early, running=[child.id for child in running])
    for child in running:
        child.ended_as = "stuck"
    stacks.take(stage, running)
    able = [child for child in running if child.role == "rank" and child.answers]
    for child in running:
        if child.role == "launcher":
            stage.roster.signal(child, signal.SIGSTOP)  # or it would restart the ranks, or kill them first
    for child in able:
        child.needed = "teardown"
        desk.order(child, "teardown", grace=_TEARDOWN_S)
    stage.loop.run_until(lambda: not any(child.live for child in able), _TEARDOWN_S)


def end_program(stage: Stage) -> None:
    """Launchers before their ranks. A helper that its command has left behind is the leak watch's."""
    launchers = [c for c in stage.roster.live("launcher") if c.parent is None or c.parent.live or c.stopped]
    _kill(stage, launchers + stage.roster.live("rank"))


def end_all(stage: Stage) -> None:
    """Services last."""
    _kill(stage, stage.roster.live("launcher") + stage.roster.live("rank", "store"))
    services = stage.roster.live("service")
    for service in services:
        service.ended_as = "over"
        stage.roster.signal(service, signal.SIGTERM)
        stage.roster.signal(service, signal.SIGCONT)
    stage.loop.run_until(lambda: not any(service.live for service in services), _SERVICE_GRACE_S)
    _kill(stage, stage.roster.live())
    stage.host.sweep()


def _kill(stage: Stage, children: list[Child]) -> None:
    for child in children:
        child.ended_as = child.ended_as or (
            "leaked" if child.leaked else "stopped" if child.stopped else "over"
        )
        child.needed = "kill"
        stage.roster.signal(child, signal.SIGKILL)

    def left() -> list[str]:
        return [child.name for child in children if child.live]

    def is_reported() -> bool:
        return not left() or not all(nursery.alive for nursery in stage.nurseries)

    if not stage.loop.run_until(is_reported, _KILL_S):
        raise HarnessError(f"{', '.join(left())} outlived SIGKILL by {_KILL_S:g} s")
