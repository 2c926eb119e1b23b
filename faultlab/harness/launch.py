"""One launch from start to end. Deadlines are kept here, as nothing inside a rank can be trusted to."""

from __future__ import annotations

import contextlib
import math
import time

from faultlab.harness.context import Stage
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.requests import Requests
from faultlab.harness.control.server import Desk
from faultlab.harness.errors import CannotStart, HarnessError
from faultlab.harness.journal import Journal
from faultlab.harness.monitors import leftovers
from faultlab.harness.monitors.activity import Pulse
from faultlab.harness.monitors.deadlock import Deadlock
from faultlab.harness.monitors.leaks import LeakWatch
from faultlab.harness.processes import stopping
from faultlab.harness.processes.child import Child
from faultlab.harness.processes.process_tree import Host
from faultlab.harness.processes.starting import Starter, with_output
from faultlab.harness.spec import LaunchSpec

# How long a launcher has to notice that only stopped ranks are left. Were faultlab to end those under
# it, the launcher might restart the job, and faultlab would be judging a recovery of its own making.
_LAUNCHER_GRACE_S = 5.0


def launch(spec: LaunchSpec, host: Host, journal: Journal) -> None:
    """Whatever is raised, the history so far is kept. Closing the host then ends the processes."""
    with contextlib.ExitStack() as stack:
        stage = stack.enter_context(contextlib.closing(Stage(spec, host, journal)))
        stack.callback(journal.end_launch)
        desk = stack.enter_context(contextlib.closing(Desk(stage)))
        leaks = stack.enter_context(contextlib.closing(LeakWatch(stage)))
        stack.callback(setattr, host, "on_exit", None)
        host.on_exit = stage.roster.reaped
        _Supervisor(stage, desk, leaks).run()


class _Supervisor:
    def __init__(self, stage: Stage, desk: Desk, leaks: LeakWatch) -> None:
        self._stage, self._roster, self._desk, self._leaks = stage, stage.roster, desk, leaks
        self._injector = Injector(stage, desk)
        self._starter = Starter(stage, desk, Requests(stage, desk, self._injector).plan_for)
        self._deadlocked = False
        self._alone_since_s: float | None = None  # since when only stopped ranks have been left
        stage.roster.on_end.append(self._on_end)

    def run(self) -> None:
        stage = self._stage
        try:
            self._start()
        except CannotStart as trouble:
            stage.journal.emit("blind", reason=str(trouble))
        else:
            self._supervise()
        self._injector.stop()
        stopping.end_all(stage)
        self._check_nurseries()
        leftovers.record(stage)
        stage.journal.drain()
        stage.journal.emit("end")

    def _start(self) -> None:
        spec = self._stage.spec
        try:
            self._starter.warm_up()
        finally:
            self._stage.journal.emit("launch", launch=spec.number, time_limit=spec.time_limit_s)
        self._starter.start_helpers()
        with self._desk.paused():
            self._starter.start_program()

    def _supervise(self) -> None:
        stage, limit_s = self._stage, self._stage.spec.time_limit_s
        pulse = Pulse(stage)
        deadlock = Deadlock(stage, self._desk, self._injector, pulse, time.monotonic() + limit_s)

        def tick() -> None:
            pulse.tick()
            self._deadlocked = deadlock.is_certain()
            stage.loop.after(pulse.interval_s, tick)

        stage.loop.after(pulse.interval_s, tick)
        stage.loop.run_until(lambda: self._is_done() or self._deadlocked, limit_s)
        self._injector.stop()
        if self._moving():
            stopping.give_up(stage, self._desk, early=self._deadlocked)
            return
        stopping.end_program(stage)
        stage.loop.run_until(self._leaks.is_settled, (stage.spec.leak_grace_s or 0) + 1)

    def _moving(self) -> list[Child]:
        """The ranks and commands that the launch waits for."""
        moving = [
            child for child in self._roster.live("rank", "launcher") if not (child.stopped or child.leaked)
        ]
        ranks = [child for child in moving if child.role == "rank"]
        commands = [child for child in moving if child.role == "launcher" and child.parent is None]
        in_vain = time.monotonic() > (self._alone_since_s or math.inf) + _LAUNCHER_GRACE_S
        return ranks or ([] if in_vain else commands)

    def _note_if_only_stopped_are_left(self) -> None:
        roster = self._roster
        live = roster.live("rank", "launcher")
        stopped = [child for child in live if child.stopped]
        begun = {child.launcher for child in roster.all if child.role == "rank"}
        alone = (
            bool(stopped)
            and not any(child.signalled for child in stopped)  # its launcher is dealing with it
            and all(child.stopped or (child.role == "launcher" and child.launcher in begun) for child in live)
        )
        self._alone_since_s = (self._alone_since_s or time.monotonic()) if alone else None

    def _is_done(self) -> bool:
        self._check_nurseries()
        self._desk.let_ready_ranks_go()
        self._note_if_only_stopped_are_left()
        return not self._moving() and not any(map(self._is_owed_time, self._roster.live("rank", "launcher")))

    def _is_owed_time(self, child: Child) -> bool:
        """A stopped rank may yet be ended by its own watchdog, or by a fault that is still to come."""
        if self._injector.next_due_s(child) < math.inf:
            return True
        if child.rank is None or self._injector.latest_s is None:
            return False
        within_s = self._stage.spec.expected(child.rank, self._roster.is_victim(child)).within_s
        return within_s is not None and time.monotonic() <= self._injector.latest_s + within_s

    def _check_nurseries(self) -> None:
        for nursery in self._stage.nurseries:
            if not nursery.alive:
                raise HarnessError(f"{nursery.name} died during the run")

    def _on_end(self, child: Child) -> None:
        unasked = not (child.ended_as or child.victim)
        if (
            child.role in ("service", "store")
            and child.code
            and unasked
            and self._roster.live("rank", "launcher")
        ):
            reason = with_output(child, f"ended with status {child.code}, and no fault made it")
            self._stage.journal.emit("blind", reason=reason)
