"""Samples the launch's threads, to tell CPU starvation and hangs from a slow program.

Declares a hang before the time limit, but only when nothing could end it before then.

Whether a process outside the run could end a rank's wait.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from faultlab.c10d.facts import GLOO_LOOP_THREAD
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.server import ControlServer
from faultlab.harness.processes.process_table import Child
from faultlab.protocol import events
from faultlab.protocol.wire import Message
from faultlab.system import linux

TICK_S = 0.15
GLOO_LOOP = GLOO_LOOP_THREAD.encode()
_THREAD_S = 0.003  # between ticks, for each thread, so that looking takes only a few percent of a core
_LONGEST_TICK_S = 0.6
_IDLE_SHARE = 0.05  # of a core, for each process: gloo's loop wakes a hundred times a second


class Thread(NamedTuple):
    name: bytes
    runnable: bool
    ran_s: float
    queued_s: float  # runnable, but kept off the cores


def threads_of(pid: int) -> dict[int, Thread]:
    found = {}
    for tid in linux.threads(pid):
        head, _, rest = linux.read(f"/proc/{pid}/task/{tid}/stat").rpartition(b") ")
        ran_ns, queued_ns, *_ = linux.read(f"/proc/{pid}/task/{tid}/schedstat").split() or (b"0", b"0")
        found[tid] = Thread(
            head.partition(b"(")[2], rest[:1] in b"RD", int(ran_ns) / 1e9, int(queued_ns) / 1e9
        )
    return found


class ActivityMonitor:
    def __init__(self, context: LaunchContext) -> None:
        self.quiet_ticks = 0  # in a row: no event, and no work done
        self.threads: dict[int, dict[int, Thread]] = {}  # by pid
        self.interval_s = TICK_S
        self._context = context
        self._ticked_s = self._starved_until_s = time.monotonic()

    def tick(self) -> None:
        had_events = self._context.journal.drain()
        now_s, earlier = time.monotonic(), self.threads
        self.threads = {child.pid: threads_of(child.pid) for child in self._context.table.live()}
        pairs = [
            (thread, earlier.get(pid, {}).get(tid, Thread(b"", False, 0.0, 0.0)))
            for pid, threads in self.threads.items()
            for tid, thread in threads.items()
        ]
        span_s, ran_s = now_s - self._ticked_s, sum(now.ran_s - before.ran_s for now, before in pairs)
        queued_s = max((now.queued_s - before.queued_s for now, before in pairs), default=0.0)
        # Ranks that compete with each other for the cores do not count as starved.
        if ran_s < span_s / 2:
            self._note_starved(now_s, max(queued_s, span_s - self.interval_s))
        working = ran_s > _IDLE_SHARE * span_s * len(self.threads) or any(
            now.runnable and now.name != GLOO_LOOP for now, _ in pairs
        )
        self.quiet_ticks = 0 if had_events or working or queued_s > span_s / 2 else self.quiet_ticks + 1
        self.interval_s = min(max(TICK_S, len(pairs) * _THREAD_S), _LONGEST_TICK_S)
        self._ticked_s = time.monotonic()

    def _note_starved(self, now_s: float, seconds: float) -> None:
        seconds = min(seconds, now_s - self._starved_until_s)
        if seconds > TICK_S / 2:
            self._context.journal.emit(events.Starved, seconds=round(seconds, 3))
            self._starved_until_s = now_s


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
            return not could_help(self._context, answers)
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


_ESTABLISHED, _LISTEN = b"01", b"0A"
_KEY_WAITS = {"store.get", "store.wait"}
_RENDEZVOUS = {"connect", "init", "new_group"}


class _Socket(NamedTuple):
    state: bytes
    port: int
    far_port: int
    inode: int  # 0 until it is accepted


def could_help(context: LaunchContext, answers: Iterable[Message]) -> bool:
    """`answers` are those of the ranks to a probe."""
    table = _tcp_sockets()
    return _is_connected(context, table) or any(_could_arrive(context, table, answer) for answer in answers)


def _is_connected(context: LaunchContext, table: list[_Socket]) -> bool:
    """Whether a rank, or a launcher that hosts a store, has a connection whose far end is not the run's."""
    pids = [child.pid for child in context.table.live()]
    own = _held_by(pids, table)
    inside = own + _held_by([context.network.relay_pid] if context.network else [], table)
    listening = {one.port for one in inside if one.state == _LISTEN}
    unaccepted = [one for one in table if not one.inode and one.port in listening]
    far_ends = {(one.far_port, one.port) for one in inside + unaccepted}
    return any(one.state == _ESTABLISHED and (one.port, one.far_port) not in far_ends for one in own)


def _could_arrive(context: LaunchContext, table: list[_Socket], answer: Message) -> bool:
    """Whether a rank waits at a store that others could know of, as the program chose its address."""
    lacks_a_victim = any(child.victim for child in context.table.all)
    if not set(answer["waits"]) & (_KEY_WAITS if lacks_a_victim else _KEY_WAITS | _RENDEZVOUS):
        return False
    launchers = _held_by([child.pid for child in context.table.live("launcher")], table)
    private = context.spec.ports.numbers | {one.port for one in launchers if one.state == _LISTEN}
    folder = context.spec.folder.resolve()
    return not private.issuperset(answer["store_ports"]) or any(
        not Path(path).resolve().is_relative_to(folder) for path in answer["store_files"]
    )


def _tcp_sockets() -> list[_Socket]:
    tables = (linux.read(f"/proc/net/{name}").splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = (line.split() for lines in tables for line in lines)
    return [_Socket(row[3], int(row[1][-4:], 16), int(row[2][-4:], 16), int(row[9])) for row in rows]


def _held_by(pids: list[int], table: list[_Socket]) -> list[_Socket]:
    links = set()
    for pid in pids:
        with contextlib.suppress(OSError):  # the process may have ended
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    links.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return [one for one in table if f"socket:[{one.inode}]" in links]
