"""Decides whether and when each fault fires.

A process that reaches the point of a fault asks the harness, and waits for the answer. The injector counts
the firings, finds the targets, records the fault and arms the faults that follow it. It then carries out the
action itself if that comes from outside, such as a kill. Otherwise it tells the process to act.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from faultlab.harness import idleness
from faultlab.harness.actions import ACTIONS
from faultlab.harness.actions.context import ActionContext, Cancel, targets_of
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.holds import Holds
from faultlab.harness.control.server import ControlServer, Reply
from faultlab.harness.processes.process_table import Child
from faultlab.history.rank_identity import has_same_number
from faultlab.protocol import events
from faultlab.protocol.plan import ARMED_FILE, FaultPlan
from faultlab.protocol.points import path_of
from faultlab.protocol.wire import Message
from faultlab.system import linux

_PASSING_ON_S, _PASSING_ON_POLL_S = 2.0, 0.005


class Injector:
    def __init__(self, context: LaunchContext, server: ControlServer) -> None:
        self.latest_s: float | None = None  # When a fault last took effect.
        self._context, self._server, self._faults = context, server, context.spec.faults
        self._fired: Counter[tuple[int, Child]] = Counter()
        self._armed: set[int] = set()
        self._pending: dict[object, tuple[float, Child]] = {}
        self._over = False
        Holds(context, server)  # This registers its own handlers with the server.
        server.handlers["defer"] = self._on_defer
        server.delayed_handlers["fire"] = self._on_fire

    def faults_for(self, child: Child) -> list[FaultPlan]:
        """Return the faults that a new process, or a new rank, must watch for, and start their timers."""
        faults = [
            fault for fault in self._faults if _applies(fault, child) and self._can_fire_again(fault, child)
        ]
        for fault in faults:
            if fault.at is None and fault.index in self._armed:
                self._defer(fault, child, None)
        return [self._filled(fault, child) for fault in faults]

    def next_due_s(self, child: Child | None = None) -> float:
        """Return when the next timer runs out. With `child`, only timers about that process count."""
        due = (due_s for due_s, about in self._pending.values() if child in (None, about))
        return min(due, default=math.inf)

    def stop(self) -> None:
        self._over = True
        if self._context.network:
            self._context.network.conclude()

    def _on_fire(self, request: Message, reply: Reply) -> None:
        fault, child = self._faults[request["fault"]], self._context.table.all[request["p"]]
        thread = request["thread"] if fault.effect.pauses == "thread" else None
        has_fired = self._fire(fault, child, request["call"], thread)
        if has_fired and fault.target == "job":
            self._reply_once_passed_on(reply, self._context.loop.clock.now() + _PASSING_ON_S, {})
            return
        if not has_fired or fault.outside:
            reply({})
            return
        if fault.effect.hangs:
            child.stopped |= thread in (None, child.pid)  # If a side thread hangs, the process goes on.
            child.snapshot_at_hang = request["snapshot"]
            child.holds_gil |= fault.effect.pauses == "gil"
            child.hung_threads.add(request["thread"])
        reply({"act": True})

    def _reply_once_passed_on(self, reply: Reply, limit_s: float, before: idleness.Sample) -> None:
        """Keep a rank at its point until the launchers have done with a signal what they do at once.

        Otherwise the step at which a rank hears of the signal would depend on the speed of the machine.
        """
        loop = self._context.loop
        pids = [child.pid for child in self._context.table.live("launcher")]
        now = idleness.sample(pids)
        is_settled = idleness.stayed_blocked(before, now) and all(map(linux.is_running, pids))
        if is_settled or loop.clock.now() > limit_s:
            reply({})
        else:
            loop.after(_PASSING_ON_POLL_S, lambda: self._reply_once_passed_on(reply, limit_s, now))

    def _on_defer(self, request: Message) -> None:
        self._defer(self._faults[request["fault"]], self._context.table.all[request["p"]], request["call"])

    def later(self, delay_s: float, about: Child, callback: Callable[[], object]) -> Cancel:
        """Set a timer that could change the launch, and return a function that cancels it.

        No hang is declared while such a timer runs. It does nothing once the injector has stopped.
        """
        token = object()
        self._pending[token] = self._context.loop.clock.now() + delay_s, about

        def run_out() -> None:
            if self._pending.pop(token, None) and not self._over:
                callback()

        self._context.loop.after(delay_s, run_out)
        return lambda: self._pending.pop(token, None)

    def _defer(self, fault: FaultPlan, child: Child, call: int | None) -> None:
        """Fire a fault once its `later` has passed."""
        if fault.outside:
            self.later(fault.later_s, child, lambda: self._fire(fault, child, call))
        else:
            order = functools.partial(self._server.order, child, "fire", fault=fault.index, call=call)
            self.later(fault.later_s, child, order)

    def _fire(self, fault: FaultPlan, child: Child, call: int | None, thread: int | None = None) -> bool:
        """Fire a fault that `child` has triggered, and return whether it did fire."""
        if self._over or not self._can_fire_again(fault, child):
            return False
        ranks = [child]
        if fault.hits_all_at_once:  # The other ranks may be blocked, and never reach the point.
            ranks = [
                rank
                for rank in self._context.table.live("rank")
                if _applies(fault, rank) and self._can_fire_again(fault, rank)
            ]
        found = (target for rank in ranks for target in targets_of(self._context, fault, rank))
        targets = list(dict.fromkeys(found))
        if not targets:
            return False
        self._fired.update((fault.index, rank) for rank in ranks)
        take_effect = functools.partial(self._take_effect, fault, child, targets, call=call, thread=thread)
        if fault.link_bytes is None:
            take_effect()
        if fault.outside:
            ACTIONS[fault.do](ActionContext(self._context, fault, child, targets, self.later, take_effect))
        return True

    def _take_effect(
        self, fault: FaultPlan, child: Child, targets: list[Child], call: int | None, thread: int | None
    ) -> bool:
        """Record a fault and arm its followers. Return False if the launch is already over."""
        if self._over:
            return False
        for target in targets:
            if fault.effect.signal and (caught := linux.caught_signals(target.pid)):
                self._context.journal.emit(events.Caught, p=target.id, signals=caught)
        self.latest_s = self._context.loop.clock.now()
        self._context.loop.clock.note_event()
        for deadline_s in self._context.spec.deadlines_s:  # The clock must not jump over a deadline.
            self._context.loop.wake_after(deadline_s)
        self._context.journal.emit(
            events.Fault,
            t=self.latest_s,
            p=child.id,
            index=fault.index,
            targets=[target.id for target in targets],
            call=call,
            thread=thread,
        )
        for target in targets:
            target.victim |= fault.effect.makes_victim
        self._arm_followers(fault)  # This comes before the action, which may lead to their points.
        return True

    def _arm_followers(self, leader: FaultPlan) -> None:
        for fault in self._faults:
            if fault.follows == leader.index and fault.index not in self._armed:
                self._armed.add(fault.index)
                Path(self._context.folder, ARMED_FILE.format(fault.index)).touch()
                for child in self._context.table.live():
                    if fault.at is None and _applies(fault, child):
                        self._defer(fault, child, None)

    def _can_fire_again(self, fault: FaultPlan, child: Child) -> bool:
        """Return whether a fault has fired less than `times` on this rank, in all its attempts."""
        counts = (
            count
            for (index, other), count in self._fired.items()
            if index == fault.index
            and has_same_number(other, child, ended_before=(other.ended or math.inf) < child.started)
        )
        return fault.times is None or sum(counts) < fault.times

    def _filled(self, fault: FaultPlan, child: Child) -> FaultPlan:
        """Return the fault with the placeholders in its point and key filled in for this process."""
        nodes = self._context.nodes
        at, key = (text and nodes.fill(text, child.rank, child.node) for text in (fault.at, fault.key))
        if at and (path := path_of(at)) is not None:
            at = at.removesuffix(path) + nodes.settings(child.node).name_of(path)
        return dataclasses.replace(fault, at=at, key=key)


def _applies(fault: FaultPlan, child: Child) -> bool:
    if fault.launcher not in (None, child.launcher):
        return False
    if fault.ranks is None:
        return child.role == "launcher"
    is_named = fault.ranks == "all" or (isinstance(fault.ranks, list) and child.rank in fault.ranks)
    return child.role == "rank" and is_named and fault.attempt in (None, child.attempt)
