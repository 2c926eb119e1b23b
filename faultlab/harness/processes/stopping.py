"""Ends what is left of a launch.

Takes the stacks of all threads of the processes that are still there.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer
from faultlab.harness.errors import HarnessError
from faultlab.harness.processes.process_table import Child
from faultlab.protocol import events
from faultlab.protocol.plan import STACKS_SIGNAL

_TEARDOWN_S = 2.0
_SERVICE_GRACE_S = 2.0
_KILL_S = 10.0


def give_up(context: LaunchContext, server: ControlServer, *, early: bool) -> None:
    """Takes the stacks, then lets each rank delete its groups and store, within a bound."""
    running = context.table.live("rank", "launcher")
    context.journal.emit(events.Stuck, early=early, running=[child.id for child in running])
    for child in running:
        child.ended_as = "stuck"
    take(context, running)
    able = [child for child in running if child.role == "rank" and child.takes_orders]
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


_STEP_S = 0.02  # faulthandler does not say when it is through, so the files are watched until they settle
_MOST_STEPS = 100
_PY_SPY_S = 10.0


def take(context: LaunchContext, children: list[Child]) -> None:
    observed = [child for child in children if child.plans]
    awake = [child for child in observed if not child.frozen and os.path.exists(child.files + ".stacks")]
    for child in awake:
        context.table.signal(child, STACKS_SIGNAL)
    for child in observed:
        if child.frozen:
            _spy_on(child)
    sizes: list[int] = []
    for _ in range(_MOST_STEPS):
        context.loop.run_until(lambda: not awake, _STEP_S)
        sizes, before = [os.path.getsize(child.files + ".stacks") for child in awake if child.live], sizes
        if sizes == before and all(sizes):
            return


def _spy_on(child: Child) -> None:
    """Only py-spy reads a stopped process. Where it is missing or not allowed to, there is no stack."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    if spy := shutil.which("py-spy", path=path):
        command = [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(child.pid)]
        with open(child.files + ".stacks", "ab") as stacks, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=stacks, stderr=subprocess.DEVNULL, timeout=_PY_SPY_S, check=False)
