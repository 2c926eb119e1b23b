"""`do: hold`: decides when a held thread goes on.

Each rank is asked whether it is blocked. A rank can be in a wait that is about to return, so its answer
counts only if no thread has run between a sample before the question and one after it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer, Reply
from faultlab.harness.hangs import GLOO_LOOP, threads_of
from faultlab.harness.processes.process_table import Child
from faultlab.protocol.events import HoldEnd
from faultlab.protocol.wire import Message

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.001, 0.02
_BACKOFF = 1.3
# A thread that waits at a FileStore sleeps 10 ms between reads, so it needs this many rounds to see its key.
_FILE_STORE_ROUNDS = 8


@dataclass(eq=False)
class _Hold:
    child: Child
    reply: Reply


class Holds:
    def __init__(self, context: LaunchContext, server: ControlServer) -> None:
        self._context, self._server = context, server
        self._holds: list[_Hold] = []
        self._is_polling = False
        self._interval_s = _SHORTEST_INTERVAL_S
        self._is_blocked: dict[Child, bool | None] = {}  # in this round; None until it has answered
        self._blocked_rounds = 0
        self._sample: dict[int, float] | None = None
        self._asked_at: dict[int, float] | None = None  # the ranks' sample before the latest question
        server.delayed_handlers["hold"] = self._on_hold
        server.handlers["blocked"] = self._on_blocked

    def _on_hold(self, request: Message, reply: Reply) -> None:
        hold = _Hold(self._context.table.all[request["p"]], reply)
        self._holds.append(hold)
        self._release_after(request["duration"], hold, "duration")
        self._release_after(request["spare"], hold, "timeout")
        self._start_over()
        if not self._is_polling:
            self._poll()

    def _on_blocked(self, request: Message) -> None:
        self._is_blocked[self._context.table.all[request["p"]]] = request["is_blocked"]
        for hold in self._holds:
            self._release_after(request["spare"], hold, "timeout")

    def _release_after(self, delay_s: float | None, hold: _Hold, why: HoldEnd) -> None:
        if delay_s is not None:
            self._context.loop.after(delay_s, functools.partial(self._release, hold, why))

    def _release(self, hold: _Hold, why: HoldEnd) -> None:
        if hold in self._holds:
            self._holds.remove(hold)
            hold.reply({"ended_by": why})
            self._start_over()

    def _start_over(self) -> None:
        self._sample, self._blocked_rounds, self._interval_s = None, 0, _SHORTEST_INTERVAL_S
        self._asked_at = None

    def _poll(self) -> None:
        self._holds = [hold for hold in self._holds if hold.child.live]
        ranks = [rank for rank in self._context.table.live("rank") if not (rank.stopped or rank.holds_gil)]
        self._interval_s = min(self._interval_s * _BACKOFF, _LONGEST_INTERVAL_S)
        have_answered = all(self._is_blocked.get(rank, False) is not None for rank in ranks)
        if self._holds and have_answered and self._may_answer_otherwise(ranks):
            self._finish_round(ranks)
            self._is_blocked = dict.fromkeys(ranks if self._holds else ())
            for rank in self._is_blocked:
                self._server.order(rank, "blocked")
        self._is_polling = bool(self._holds)
        if self._is_polling:
            self._context.loop.after(self._interval_s, self._poll)

    def _may_answer_otherwise(self, ranks: list[Child]) -> bool:
        """A rank that sleeps, or waits for work as a Pool's worker does, is not blocked until it has run."""
        earlier, self._asked_at = self._asked_at, self._cpu_times("rank")
        is_settled = any(self._is_blocked.get(rank) is False for rank in ranks)
        is_starting = any(map(self._server.waits_to_begin, ranks))
        return earlier is None or earlier != self._asked_at or is_starting or not is_settled

    def _finish_round(self, ranks: list[Child]) -> None:
        blocked = (self._is_blocked.get(rank) or self._server.waits_to_begin(rank) for rank in ranks)
        if not all(blocked) or self._some_rank_is_yet_to_start():
            self._sample, self._blocked_rounds = None, 0
            return
        earlier, self._sample = self._sample, self._cpu_times("rank", "launcher", "store")
        self._blocked_rounds += 1
        has_polled = self._blocked_rounds >= _FILE_STORE_ROUNDS or not self._context.store_files
        if earlier is not None and earlier == self._sample and has_polled:
            # One at a time: threads that went on together would race as if nothing had held them.
            self._release(min(self._holds, key=lambda hold: hold.child.rank or 0), "blocked")
        elif self._blocked_rounds == 1 or self._interval_s == _LONGEST_INTERVAL_S:
            # A rank that waits for its peers in TCPStore's constructor polls every 10 ms. It looks idle
            # only between two samples that are closer together than that, so the back-off must not last.
            self._interval_s = _SHORTEST_INTERVAL_S

    def _some_rank_is_yet_to_start(self) -> bool:
        started = [child for child in self._context.table.all if child.role == "rank" and child.pid]
        return not started or len(started) < max(rank.world_size or 0 for rank in started)

    def _cpu_times(self, *roles: str) -> dict[int, float] | None:
        """By thread, or None if one is runnable. Launchers count, as they can host the store."""
        times = {}
        for child in self._context.table.live(*roles):
            for tid, thread in threads_of(child.pid).items():
                if thread.runnable:
                    return None
                if tid != child.control_thread and thread.name != GLOO_LOOP:
                    times[tid] = thread.ran_s
        return times
