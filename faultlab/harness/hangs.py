"""Tells a hang, and a starved machine, from a program that is only slow.

The monitor samples the threads of a launch a few times a second. When they have been idle for two ticks in a
row, it asks each rank what its threads are waiting for. It declares a hang before the time limit only if
nothing, inside the run or outside it, could end any of those waits before that limit. If it is not sure, it
lets the run go on, because a false hang is a false failure. docs/how-it-works.md lists the conditions.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path

from faultlab.harness import idleness
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.server import ControlServer
from faultlab.harness.memory import MemoryGuard
from faultlab.harness.processes.process_table import Child
from faultlab.protocol import events
from faultlab.protocol.points import CREATIONS
from faultlab.protocol.wire import Message
from faultlab.system import linux, sockets
from faultlab.system.sockets import ESTABLISHED, LISTEN, Socket

_TICK_S, _LONGEST_TICK_S = 0.15, 0.6
_TICK_S_PER_THREAD = 0.003  # With many threads, ticks are rarer, so that they take a few percent of a core.
_POLLING_SHARE = 0.05  # An idle process may use this much of a core: gloo's loop wakes 100 times a second.
_QUIET_TICKS = 2
# `has_seen_enough` reads the whole history. It is asked once a second at most, for this share of the time.
_LOOK_S, _LOOK_SHARE = 1.0, 0.05
_TICKS_BETWEEN_QUESTIONS = 7  # Answering takes CPU time and the GIL, so a rank is asked about once a second.

_KEY_WAITS = {"store.get", "store.wait"}
_RENDEZVOUS_WAITS = {"connect", *CREATIONS}


class HangMonitor:
    """Watches a launch from the start of its program. Sets `is_deadlocked`, and records starvation."""

    def __init__(self, context: LaunchContext, server: ControlServer, injector: Injector) -> None:
        self.is_deadlocked = self.has_seen_enough = False
        self._context, self._server, self._injector = context, server, injector
        self._limit_s = context.loop.clock.now() + context.spec.time_limit_s
        self._quiet_ticks = 0  # This many ticks in a row saw no event and no work.
        self._interval_s = _TICK_S
        self._sample: idleness.Sample = {}
        self._began_s = self._ticked_s = self._starved_until_s = time.monotonic()
        self.memory = MemoryGuard(context)
        if context.spec.has_seen_enough:
            context.loop.after_real(_LOOK_S, self._look)
        context.loop.after_real(self._interval_s, self._tick)

    def _tick(self) -> None:
        had_events = self._context.journal.drain()
        now_s, pids = time.monotonic(), [child.pid for child in self._context.table.live()]
        span_s = now_s - self._ticked_s
        before, after = self._sample, idleness.sample(pids)
        queued = (new.queued_s - before.get(tid, idleness.Reading()).queued_s for tid, new in after.items())
        queued_s = max(queued, default=0.0)
        # Ranks that compete with each other for the cores do not count as starved.
        if idleness.cpu_time_s(before, after) < span_s / 2:
            self._note_starved(now_s, max(queued_s, span_s - self._interval_s))
        is_idle = idleness.stayed_blocked(before, after, polling_s=_POLLING_SHARE * span_s * len(pids))
        is_quiet = is_idle and not had_events and queued_s <= span_s / 2
        self._quiet_ticks = self._quiet_ticks + 1 if is_quiet else 0
        self._interval_s = min(max(_TICK_S, len(after) * _TICK_S_PER_THREAD), _LONGEST_TICK_S)
        self._sample, self._ticked_s = after, time.monotonic()
        self.is_deadlocked = self._is_hang_certain()
        self._context.loop.after_real(self._interval_s, self._tick)

    def _look(self) -> None:
        has_seen_enough, now_s = self._context.spec.has_seen_enough, time.monotonic()
        assert has_seen_enough
        if self._context.journal.drain():
            self._quiet_ticks = -1  # The next tick will not see these events, and must not count as quiet.
        self.has_seen_enough = has_seen_enough(now_s - self._began_s)
        if not self.has_seen_enough:
            self._context.loop.after_real(max(_LOOK_S, (time.monotonic() - now_s) / _LOOK_SHARE), self._look)

    def _note_starved(self, now_s: float, seconds: float) -> None:
        seconds = min(seconds, now_s - self._starved_until_s)
        if seconds > _TICK_S / 2:
            self._context.journal.emit(events.Starved, seconds=round(seconds, 3))
            self._starved_until_s = now_s

    def _is_hang_certain(self) -> bool:
        """Return whether nothing can move. The ranks are asked at one tick, and answer by the next."""
        waited = self._quiet_ticks - _QUIET_TICKS
        ranks = self._context.table.live("rank")
        if waited < 0 or all(child.stopped for child in ranks) or self._could_the_run_help():
            self._server.answers.clear()
            return False
        if self._server.answers and all(map(self._cannot_move, ranks)):
            answers = list(self._server.answers.values())
            self._server.answers.clear()
            return not _could_an_outsider_help(self._context, answers)
        if waited % _TICKS_BETWEEN_QUESTIONS == 0:
            self._server.answers.clear()
            for child in ranks:
                if child.takes_orders:
                    self._server.order(child, "snapshot")
        return False

    def _could_the_run_help(self) -> bool:
        """Return whether a pending fault, the relay or a process that is not a rank could end a wait."""
        context = self._context
        if self._injector.next_due_s() < self._limit_s:
            return True
        # Data can be crossing a slow link while all ranks look idle.
        if context.network and context.network.idle_s() < _QUIET_TICKS * _TICK_S:
            return True
        # A single torchrun only waits for its workers. Any other launcher may have timers of its own.
        has_one_command = len(context.spec.commands) == 1 and (context.spec.cluster.nodes or 1) == 1
        for child in context.table.live("launcher", "service"):
            if not child.frozen and not (has_one_command and child.is_agent):
                return True
        has_orphans = any(child.parent and not child.parent.live for child in context.table.live())
        return has_orphans or bool(context.strays())

    def _cannot_move(self, child: Child) -> bool:
        """Return whether each thread of a rank is hung or passive, with no timeout before the limit."""
        if child.frozen:
            return True
        answer = child.snapshot_at_hang if child.holds_gil else self._server.answers.get(child)
        if not answer or (answer["deadline"] is not None and answer["deadline"] < self._limit_s):
            return False
        threads = set(linux.threads(child.pid))
        return bool(threads) and threads <= {child.control_thread, *child.hung_threads, *answer["passive"]}


def _could_an_outsider_help(context: LaunchContext, answers: Iterable[Message]) -> bool:
    """Return whether a process outside the run could end one of the waits that the ranks have reported."""
    table = [*sockets.table("tcp"), *sockets.table("tcp6")]
    return _is_connected_outside(context, table) or any(
        _waits_at_public_store(context, table, answer) for answer in answers
    )


def _is_connected_outside(context: LaunchContext, table: list[Socket]) -> bool:
    """Return whether a rank, or a launcher that hosts a store, has a connection that leaves the run."""
    ours = _held_by([child.pid for child in context.table.live()], table)
    inside = ours + _held_by([context.network.relay_pid] if context.network else [], table)
    listening = {sock.port for sock in inside if sock.state == LISTEN}
    unaccepted = [sock for sock in table if not sock.inode and sock.port in listening]
    far_ends = {(sock.far_port, sock.port) for sock in inside + unaccepted}
    return any(sock.state == ESTABLISHED and (sock.port, sock.far_port) not in far_ends for sock in ours)


def _waits_at_public_store(context: LaunchContext, table: list[Socket], answer: Message) -> bool:
    """Return whether a rank waits at a store whose address the program chose, so that others may know it."""
    # Once a fault has made a victim, a rendezvous is assumed to be waiting for that rank.
    has_victim = any(child.victim for child in context.table.all)
    if not set(answer["waits"]) & (_KEY_WAITS if has_victim else _KEY_WAITS | _RENDEZVOUS_WAITS):
        return False
    launchers = _held_by([child.pid for child in context.table.live("launcher")], table)
    private_ports = context.spec.ports.numbers | {sock.port for sock in launchers if sock.state == LISTEN}
    folder = context.spec.folder.resolve()
    return not private_ports.issuperset(answer["store_ports"]) or any(
        not Path(path).resolve().is_relative_to(folder) for path in answer["store_files"]
    )


def _held_by(pids: list[int], table: list[Socket]) -> list[Socket]:
    targets = {target for pid in pids for _, target in linux.open_files(pid)}
    return [sock for sock in table if f"socket:[{sock.inode}]" in targets]
