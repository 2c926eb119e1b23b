"""Runs one launch from start to end.

1. Get a warm parent. Start the services and the store, and then the ranks or the commands.
2. Serve their requests and fire faults, until they have ended, are sure to hang, reach the time limit, or
   have come as far as `stop_after` says.
3. If they hang, take their stacks and let each rank delete its groups and store.
4. Kill whatever is left, and record leaked processes and the files that the launch left behind.

Every deadline is kept here, because nothing inside a rank can be trusted to keep one.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections import defaultdict

from faultlab.harness import leftovers
from faultlab.harness.clock import controller
from faultlab.harness.cluster import nfs
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.server import ControlServer, Requests
from faultlab.harness.control.stopper import Stopper
from faultlab.harness.errors import CannotStart, HarnessError, NeedsWiderCopy
from faultlab.harness.hangs import HangMonitor
from faultlab.harness.journal import Journal
from faultlab.harness.leftovers import LeakWatch
from faultlab.harness.processes import lifecycle
from faultlab.harness.processes.lifecycle import Starter, with_output
from faultlab.harness.processes.process_table import Child
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.harness.spec import LaunchSpec
from faultlab.protocol import events

# How long a launcher has to notice that only stopped ranks are left. If faultlab ended those first,
# the launcher might restart the job, and the checks would judge a recovery that faultlab had caused.
_LAUNCHER_GRACE_S = 5.0
# An obstacle to the clock is reported if it costs this much real time. A briefer one is mostly a process or
# a connection that is just ending.
_NOTICEABLE_S = 0.5


def launch(spec: LaunchSpec, tree: ProcessTree, journal: Journal) -> None:
    """Run one launch. If this raises, the history so far is kept, and the caller must close the tree."""
    journal.now = tree.loop.clock.now
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(contextlib.closing(LaunchContext(spec, tree, journal)))
        stack.callback(journal.end_launch)
        server = stack.enter_context(contextlib.closing(ControlServer(context)))
        leaks = stack.enter_context(contextlib.closing(LeakWatch(context)))
        stack.callback(setattr, tree, "on_exit", None)
        tree.on_exit = context.table.reaped
        _Supervisor(context, server, leaks).run()


class _Supervisor:
    def __init__(self, context: LaunchContext, server: ControlServer, leaks: LeakWatch) -> None:
        self._context, self._table, self._server, self._leaks = context, context.table, server, leaks
        self._clock = context.loop.clock
        self._injector = Injector(context, server)
        rule = context.spec.stop_rule
        self._stopper = Stopper(context, server, self._injector, rule) if rule else None
        requests = Requests(context, server, self._injector.faults_for)
        self._starter = Starter(context, server, requests, self._injector.later)
        if context.spec.settings.caches_look_ups:
            nfs.serve(context, server)
        self._alone_since_s: float | None = None  # Only stopped ranks have been left since then.
        self._is_cut_short = False  # The launch has used up its real time, so it is ended and not judged.
        self._obstacles = self._clock.controller.obstacles if self._clock.controller else {}
        self._obstacles.clear()
        context.table.on_end.append(self._on_end)

    def run(self) -> None:
        context, skipped_before_s = self._context, self._clock.skipped_s
        try:
            self._start()
        except CannotStart as error:
            context.journal.emit(events.Blind, reason=str(error))
        else:
            self._supervise()
        self._injector.stop()
        lifecycle.end_all(context)
        self._check_spawners()
        self._record_refusals()
        leftovers.record(context)
        self._starter.learn()
        context.journal.drain()
        self._record_clock(self._clock.skipped_s - skipped_before_s)
        context.journal.emit(events.End)

    def _start(self) -> None:
        spec = self._context.spec
        try:
            self._starter.warm_up()
        finally:
            self._context.journal.emit(
                events.Launch,
                launch=spec.number,
                time_limit=spec.time_limit_s,
                state=spec.settings.state or None,
                storage=spec.cluster.storage if spec.cluster.is_on_nodes else None,
                defaults=True,
            )
        self._starter.start_helpers()
        with self._server.paused():
            self._starter.start_program()

    def _supervise(self) -> None:
        context, spec = self._context, self._context.spec
        monitor = HangMonitor(context, self._server, self._injector)
        stopper, began_s = self._stopper, self._clock.now()
        real_deadline_s = time.monotonic() + (spec.real_limit_s or math.inf)

        def is_over() -> bool:
            if self._is_done() or monitor.is_deadlocked or (stopper and stopper.is_done):
                return True
            self._is_cut_short = monitor.has_seen_enough or time.monotonic() > real_deadline_s
            return self._is_cut_short

        is_late = not context.loop.run_until(is_over, spec.time_limit_s, may_skip=True) or self._is_cut_short
        if is_late and stopper and stopper.wants_more_time(self._clock.now() - began_s):
            self._is_cut_short, real_deadline_s = False, time.monotonic() + (spec.real_limit_s or math.inf)
            context.loop.run_until(is_over, spec.time_limit_s, may_skip=True)
        self._injector.stop()
        if stopper and stopper.is_done:
            self._stop()
            return
        if self._awaited():
            lifecycle.give_up(context, self._server, early=monitor.is_deadlocked)
            return
        lifecycle.end_program(context)
        context.loop.run_until(self._leaks.is_settled, (spec.leak_grace_s or 0) + 1, may_skip=True)

    def _stop(self) -> None:
        """Freeze all processes before any is killed, so that none of them can react to the end of another."""
        context = self._context
        services = {child.pid for child in self._table.live("service")}
        pids = [pid for pid in context.tree.others() if pid not in services]
        context.journal.emit(events.Stopped)
        for child in self._table.live("rank", "launcher"):
            if not (child.stopped or child.leaked):
                child.ended_as = "stop_after"
        for pid in pids:
            context.tree.signal(pid, signal.SIGSTOP)

    def _awaited(self) -> list[Child]:
        """Return the ranks, or else the commands, whose end the launch is waiting for."""
        running = [
            child for child in self._table.live("rank", "launcher") if not (child.stopped or child.leaked)
        ]
        ranks = [child for child in running if child.role == "rank"]
        commands = [child for child in running if child.role == "launcher" and child.top]
        is_grace_over = self._clock.now() > (self._alone_since_s or math.inf) + _LAUNCHER_GRACE_S
        return ranks or ([] if is_grace_over else commands)

    def _note_if_only_stopped_are_left(self) -> None:
        """Start the launchers' grace period when only they and stopped ranks are left, or else cancel it."""
        table = self._table
        live = table.live("rank", "launcher")
        stopped = [child for child in live if child.stopped]
        begun = {child.launcher for child in table.all if child.role == "rank"}
        alone = (
            bool(stopped)
            and not any(child.signalled for child in stopped)  # Its launcher is dealing with it.
            and all(child.stopped or (child.role == "launcher" and child.launcher in begun) for child in live)
        )
        if alone and not self._alone_since_s:
            self._alone_since_s = self._clock.now()
            self._context.loop.wake_after(_LAUNCHER_GRACE_S)
        elif not alone:
            self._alone_since_s = None

    def _record_refusals(self) -> None:
        if guard := self._context.spec.guard:
            self._context.loop.turn(0)
            self._check_copy()
            while guard.refusals:
                self._context.journal.emit(events.Refused, **vars(guard.refusals.pop(0)))

    def _check_copy(self) -> None:
        if (guard := self._context.spec.guard) and guard.must_start_over:
            raise NeedsWiderCopy

    def _is_done(self) -> bool:
        self._check_spawners()
        self._check_copy()
        self._server.let_ready_ranks_go()
        self._note_if_only_stopped_are_left()
        return not self._awaited() and not any(map(self._is_owed_time, self._table.live("rank", "launcher")))

    def _is_owed_time(self, child: Child) -> bool:
        """Return whether a stopped rank may yet be ended by its own watchdog, or by a pending fault."""
        if self._injector.next_due_s(child) < math.inf:
            return True
        if child.rank is None or self._injector.latest_s is None:
            return False
        within_s = self._context.spec.expected(child.rank, self._table.is_victim(child)).within_s
        return within_s is not None and self._clock.now() <= self._injector.latest_s + within_s

    def _check_spawners(self) -> None:
        for spawner in self._context.spawners:
            if not spawner.alive:
                raise HarnessError(f"{spawner.name} died during the run")

    def _on_end(self, child: Child) -> None:
        """Make the run invalid if a service or the store has failed by itself while the program ran."""
        ended_by_itself = not (child.ended_as or child.victim)
        is_helper = child.role in ("service", "store")
        if is_helper and child.code and ended_by_itself and self._table.live("rank", "launcher"):
            reason = with_output(child, f"ended with status {child.code}, and no fault caused that")
            self._context.journal.emit(events.Blind, reason=reason)

    def _record_clock(self, skipped_s: float) -> None:
        """Record how much time the clock skipped, and why any waiting took real time."""
        if self._clock.controller:
            self._clock.controller.close_proc_files()
        if self._context.spec.virtual_clock or self._is_cut_short:
            reasons = self._reasons_for_real_time()
            self._context.journal.emit(
                events.Clock, skipped=round(skipped_s, 6), reasons=reasons, cut_short=self._is_cut_short
            )

    def _reasons_for_real_time(self) -> list[str]:
        if not self._context.spec.virtual_clock:
            return ["the clock is real"]
        if reason := controller.unavailable():
            return [reason]
        names = {child.pid: child.name for child in self._table.all}
        by_reason = defaultdict[str, float](float)
        for obstacle, seconds in self._obstacles.items():
            by_reason[f"{names.get(obstacle.pid, obstacle.name)} {obstacle.reason}"] += seconds
        reasons = [reason for reason, seconds in by_reason.items() if seconds >= _NOTICEABLE_S]
        if self._is_cut_short and not reasons:
            return ["a thread kept running, or woke too often"]
        return reasons
