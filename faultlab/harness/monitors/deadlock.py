"""Declares a hang before the time limit, but only when nothing could end it before then."""

from __future__ import annotations

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.server import ControlServer
from faultlab.harness.monitors import outside
from faultlab.harness.monitors.activity import TICK_S, ActivityMonitor
from faultlab.harness.processes.child import Child

_QUIET_TICKS = 2
_TICKS_BETWEEN_PROBES = 7


class Deadlock:
    def __init__(
        self,
        context: LaunchContext,
        server: ControlServer,
        injector: Injector,
        monitor: ActivityMonitor,
        limit_s: float,
    ) -> None:
        self._context, self._server, self._injector, self._monitor = context, server, injector, monitor
        self._limit_s = limit_s

    def is_certain(self) -> bool:
        """Asked at each tick. The ranks are probed at one tick, and their answers read at the next."""
        waited = self._monitor.quiet_ticks - _QUIET_TICKS
        ranks = self._context.table.live("rank")
        if waited < 0 or all(child.stopped for child in ranks) or self._has_outside_help():
            self._server.answers.clear()
            return False
        if self._server.answers and all(map(self._cannot_move, ranks)):
            answers = [self._server.answers.pop(child) for child in list(self._server.answers)]
            return not outside.could_help(self._context, answers)
        if waited % _TICKS_BETWEEN_PROBES == 0:
            self._server.answers.clear()
            for child in ranks:
                if child.answers:
                    self._server.order(child, "probe")
        return False

    def _has_outside_help(self) -> bool:
        """A lone torchrun only waits for its workers. Any other launcher may have timers of its own."""
        context = self._context
        if self._injector.next_due_s() < self._limit_s:
            return True
        if context.network and context.network.idle_s() < _QUIET_TICKS * TICK_S:  # a slow link moves unseen
            return True
        lone = len(context.spec.commands) == 1
        helpers = [child for child in context.table.live("launcher", "service") if not child.frozen]
        orphans = [child for child in context.table.live() if child.parent and not child.parent.live]
        return any(not (lone and child.is_agent) for child in helpers) or bool(orphans or context.strays())

    def _cannot_move(self, child: Child) -> bool:
        if child.frozen:
            return True
        answer = child.last_look if child.holds_gil else self._server.answers.get(child)
        if not answer or (answer["deadline"] is not None and answer["deadline"] < self._limit_s):
            return False
        threads = self._monitor.threads.get(child.pid, {}).keys()
        return bool(threads) and threads <= {child.control_thread, *child.hung_threads, *answer["passive"]}
