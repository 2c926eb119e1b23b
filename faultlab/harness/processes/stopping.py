"""Ends what is left of a launch, and first takes the stacks of the processes if they hang."""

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
from faultlab.system import linux

# These are short because a process that is able to leave needs far less, and one that is not costs all of it.
_TEARDOWN_S = _SERVICE_GRACE_S = 2.0
# faulthandler does not say when it has finished, so its files are polled until they stop growing.
_STACKS_POLL_S, _MOST_STACKS_POLLS = 0.02, 100
_PY_SPY_S = 10.0


def give_up(context: LaunchContext, server: ControlServer, *, early: bool) -> None:
    """End a launch that hangs. Take the stacks, then give each rank a moment to delete its groups."""
    running = context.table.live("rank", "launcher")
    context.journal.emit(events.Stuck, early=early, running=[child.id for child in running])
    for child in running:
        child.ended_as = "stuck"
    _take_stacks(context, running)
    responsive = [child for child in running if child.role == "rank" and child.takes_orders]
    for child in running:
        if child.role == "launcher":
            context.table.signal(child, signal.SIGSTOP)  # Otherwise it would restart or kill the ranks.
    for child in responsive:
        child.needed = "teardown"
        server.order(child, "teardown", grace=_TEARDOWN_S)
    context.loop.run_until(lambda: not any(child.live for child in responsive), _TEARDOWN_S)


def end_program(context: LaunchContext) -> None:
    """Kill the launchers and then the ranks. A process that outlived its command is left to `LeakWatch`."""
    launchers = [
        child
        for child in context.table.live("launcher")
        if child.parent is None or child.parent.live or child.stopped
    ]
    _kill(context, launchers + context.table.live("rank"))


def end_all(context: LaunchContext) -> None:
    """End every process of the launch. Services come last, and get SIGTERM and a grace period first."""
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
        if not child.ended_as:
            child.ended_as = "leaked" if child.leaked else "stopped" if child.stopped else "over"
        child.needed = "kill"
        context.table.signal(child, signal.SIGKILL)

    def left() -> list[str]:
        return [child.name for child in children if child.live]

    def is_reported() -> bool:
        return not left() or not all(spawner.alive for spawner in context.spawners)

    if not context.loop.run_until(is_reported, linux.DYING_S):
        raise HarnessError(f"{', '.join(left())} outlived SIGKILL by {linux.DYING_S:g} s")


def _take_stacks(context: LaunchContext, children: list[Child]) -> None:
    """Make each observed process write the stacks of all its threads, and wait until they have."""
    observed = [child for child in children if child.plans]
    awake = [child for child in observed if not child.frozen and os.path.exists(child.files + ".stacks")]
    for child in awake:
        context.table.signal(child, STACKS_SIGNAL)
    for child in observed:
        if child.frozen:
            _spy_on(child)
    sizes: list[int] = []
    for _ in range(_MOST_STACKS_POLLS):
        context.loop.run_until(lambda: not awake, _STACKS_POLL_S)
        sizes, before = [os.path.getsize(child.files + ".stacks") for child in awake if child.live], sizes
        if sizes == before and all(sizes):
            return


def _spy_on(child: Child) -> None:
    """Take the stacks of a frozen process. Only py-spy can, so without it there are none."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    if spy := shutil.which("py-spy", path=path):
        command = [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(child.pid)]
        with open(child.files + ".stacks", "ab") as stacks, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=stacks, stderr=subprocess.DEVNULL, timeout=_PY_SPY_S, check=False)
