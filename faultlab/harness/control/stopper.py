"""`stop_after`: holds the ranks where the job is to be stopped, and says when the launch can be ended.

1. A rank asks at its gate (`rank/gate.py`) whether it may go on. The launch's `StopRule` answers from the
   history so far.
2. A rank that has come far enough gets no answer. The stopper waits for the other ranks to get there, and for
   the saves that are still being written in the background.
3. It records that the stop is `reached`. The job's state at that moment is the one that the checks compare.
4. If a fault is so recent that the job may not have reacted to it yet, the ranks go on, and are later held a
   second time. Otherwise the launch is over.
"""

from __future__ import annotations

from faultlab.harness import idleness
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.server import ControlServer, Reply
from faultlab.harness.processes.process_table import Child
from faultlab.harness.spec import StopRule
from faultlab.protocol import events
from faultlab.protocol.wire import Message

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S, _BACKOFF = 0.005, 0.5, 1.3
_POLLING_SHARE = 0.05  # An idle process may use this much of a core.
_QUIET_S = 0.05  # Nothing may have run for so long, before a save in the background counts as finished.
# A thread that only sleeps, or a rank that takes no steps, is waited for no longer than this.
_PATIENCE_S = 10.0


class Stopper:
    def __init__(
        self, context: LaunchContext, server: ControlServer, injector: Injector, rule: StopRule
    ) -> None:
        self.is_done = False  # The launch can be ended.
        self._context, self._injector, self._rule = context, injector, rule
        self._held: dict[Child, Reply | None] = {}  # The reply is None while the rank is on its way back.
        self._busy: dict[Child, bool] = {}  # whether a held rank has other threads with work left
        self._have_asked: set[Child] = set()
        self._has_recorded = self._is_polling = False
        self._asked_s = self._held_s = self._quiet_since_s = self._interval_s = 0.0
        self._sample: idleness.Sample = {}
        server.delayed_handlers |= {"gate": self._on_gate, "waiting": self._on_waiting}

    def wants_more_time(self, elapsed_s: float) -> bool:
        """Return whether a launch that has run out of time is still training, and can be stopped instead."""
        self._context.journal.drain()
        is_moving = self._context.loop.clock.now() - self._asked_s < elapsed_s / 2
        return bool(self._have_asked) and is_moving and self._rule.stop_soon()

    def _on_gate(self, request: Message, reply: Reply) -> None:
        child = self._context.table.all[request["p"]]
        self._have_asked.add(child)
        self._asked_s = self._context.loop.clock.now()
        self._context.journal.drain()
        if child.role != "rank":  # It may yet join a group, and so become one.
            reply({"after": 1 + request["arrivals"]})
        elif left := self._rule.arrivals_left(
            child.id, request["arrivals"], request["files"], request["cpu"]
        ):
            reply({"after": left})
        else:
            self._held[child], self._held_s, self._interval_s = reply, self._asked_s, _SHORTEST_INTERVAL_S
            self._check()

    def _on_waiting(self, request: Message, reply: Reply) -> None:
        child = self._context.table.all[request["p"]]
        if child not in self._held:
            reply({"after": 1})
            return
        self._held[child], self._busy[child] = reply, request["is_busy"]
        if self._has_recorded:
            self._check()

    def _poll(self) -> None:
        self._is_polling = False
        self._check()

    def _check(self) -> None:
        self._held = {child: reply for child, reply in self._held.items() if child.live}
        if self.is_done or not self._held:
            self._has_recorded = False
            return
        if all(reply or child.stopped or child.frozen for child, reply in self._held.items()):
            if self._has_recorded:
                self.is_done = True
                return
            if self._is_settled():
                self._reach()
            else:
                self._ask_again("poll")
        if not self._is_polling:
            self._is_polling, self._interval_s = True, min(self._interval_s * _BACKOFF, _LONGEST_INTERVAL_S)
            self._context.loop.after(self._interval_s, self._poll)

    def _reach(self) -> None:
        self._context.journal.drain()
        if self._rule.has_reacted():
            self._has_recorded = True
            self._ask_again("record")
            return
        self._context.journal.emit(events.StopReached)
        held, self._held, self._busy = self._held, {}, {}
        for reply in filter(None, held.values()):
            reply({"after": 1})

    def _ask_again(self, why: str) -> None:
        for child, reply in self._held.items():
            if reply:
                self._held[child] = None
                reply({"again": why})

    def _is_settled(self) -> bool:
        """Return whether every rank has come as far as it can, and no save is under way."""
        now_s = self._context.loop.clock.now()
        is_overdue = now_s > self._held_s + _PATIENCE_S
        ranks = self._context.table.live("rank")
        behind = [rank for rank in ranks if rank not in self._held and not rank.stopped]
        if not (behind or self._rule.saves_in_background()):
            return True
        # A fault's timer, such as a grace period, must not run out because faultlab holds the job.
        if self._injector.next_due_s() < now_s + 2 * _LONGEST_INTERVAL_S and not self._rule.has_reacted():
            return True
        if not (self._is_quiet(now_s) or is_overdue):
            return False
        if not all(self._rule.is_blocked(r.id) or (is_overdue and r not in self._have_asked) for r in behind):
            return False
        may_save = self._rule.saves_in_background() and any(self._busy.get(r, True) for r in self._held)
        return not self._rule.is_saving() if is_overdue else not may_save

    def _is_quiet(self, now_s: float) -> bool:
        """Return whether nothing has been recorded and nothing has run for a while, but the held threads."""
        ranks = self._context.table.live("rank")
        pids = [*(rank.pid for rank in ranks), *self._context.strays()]
        held = {rank.pid for rank in self._held}
        before = self._sample
        self._sample = {tid: reading for tid, reading in idleness.sample(pids).items() if tid not in held}
        polling_s = _POLLING_SHARE * self._interval_s * len(pids)
        has_events = self._context.journal.drain()
        if has_events or not idleness.stayed_blocked(before, self._sample, polling_s=polling_s):
            self._quiet_since_s = now_s
        return now_s - max(self._quiet_since_s, self._held_s) >= _QUIET_S
