"""`do: hold`: decides when a held thread goes on.

A hold lasts until every rank is blocked. The harness finds that out in rounds, in each of which it asks every
rank whether it is in a wait. A rank can be in a wait that is about to return, so the answers count only if
all threads stayed blocked from a sample before the question to a sample after it.
"""

from __future__ import annotations

import functools

from faultlab.harness import idleness
from faultlab.harness.context import LaunchContext
from faultlab.harness.control.server import ControlServer, Reply
from faultlab.harness.processes.process_table import Child
from faultlab.protocol.events import HoldEnd
from faultlab.protocol.wire import Message

# Most holds end within a few rounds. After those, rounds become rarer, so that they do not slow the ranks.
_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.001, 0.02
_BACKOFF = 1.3
# A thread that waits at a FileStore, or for its peers in TCPStore's constructor, sleeps 10 ms between two
# looks. So it needs this many rounds to see that its wait is over.
_POLLING_ROUNDS = 8


class Holds:
    """The threads that are being held. Each waits for the reply to its `hold` request."""

    def __init__(self, context: LaunchContext, server: ControlServer) -> None:
        self._context, self._server = context, server
        self._holds: dict[Reply, Child] = {}
        self._is_polling = False
        self._is_blocked: dict[Child, bool | None] = {}  # The value is None until the rank has answered.
        self._start_over()
        server.delayed_handlers["hold"] = self._on_hold
        server.handlers["blocked"] = self._on_blocked

    def _start_over(self) -> None:
        self._interval_s = _SHORTEST_INTERVAL_S
        self._is_one_polling = False
        self._blocked_rounds = 0  # This many rounds in a row have found every rank in a wait.
        self._last_round: idleness.Sample = {}
        self._last_poll: idleness.Sample = {}

    def _on_hold(self, request: Message, reply: Reply) -> None:
        self._holds[reply] = self._context.table.all[request["p"]]
        self._release_after(request["duration"], reply, "duration")
        self._release_after(request["spare"], reply, "timeout")
        self._start_over()
        if not self._is_polling:
            self._poll()

    def _on_blocked(self, request: Message) -> None:
        """Take a rank's answer. `spare` is how long a hold may last without tripping that rank's timeouts."""
        self._is_blocked[self._context.table.all[request["p"]]] = request["is_blocked"]
        self._is_one_polling |= request["polls"]
        for reply in self._holds:
            self._release_after(request["spare"], reply, "timeout")

    def _release_after(self, delay_s: float | None, reply: Reply, why: HoldEnd) -> None:
        if delay_s is not None:
            self._context.loop.after(delay_s, functools.partial(self._release, reply, why))

    def _release(self, reply: Reply, why: HoldEnd) -> None:
        if self._holds.pop(reply, None):
            reply({"ended_by": why})
            self._start_over()

    def _poll(self) -> None:
        """Finish the current round and begin the next, if every rank has answered."""
        self._holds = {reply: child for reply, child in self._holds.items() if child.live}
        ranks = [rank for rank in self._context.table.live("rank") if not (rank.stopped or rank.holds_gil)]
        self._interval_s = min(self._interval_s * _BACKOFF, _LONGEST_INTERVAL_S)
        have_answered = all(self._is_blocked.get(rank, False) is not None for rank in ranks)
        if self._holds and have_answered and self._is_worth_asking(ranks):
            self._finish_round(ranks)
            self._is_blocked = dict.fromkeys(ranks if self._holds else ())
            for rank in self._is_blocked:
                self._server.order(rank, "blocked")
        self._is_polling = bool(self._holds)
        if self._is_polling:
            self._context.loop.after(self._interval_s, self._poll)

    def _is_worth_asking(self, ranks: list[Child]) -> bool:
        """Return whether another round could end a hold.

        A rank that sleeps, or waits for work as a Pool's worker does, says that it is not blocked. It will
        say the same until some thread has run.
        """
        before, self._last_poll = self._last_poll, self._sample("rank")
        one_said_no = any(self._is_blocked.get(rank) is False for rank in ranks)
        is_starting = any(map(self._server.waits_to_begin, ranks))
        return is_starting or not one_said_no or not idleness.stayed_blocked(before, self._last_poll)

    def _finish_round(self, ranks: list[Child]) -> None:
        blocked = (self._is_blocked.get(rank) or self._server.waits_to_begin(rank) for rank in ranks)
        if not all(blocked) or self._some_rank_is_yet_to_start():
            self._last_round, self._blocked_rounds = {}, 0
            return
        # Launchers are sampled too, because they can host the store.
        before, self._last_round = self._last_round, self._sample("rank", "launcher", "store")
        self._blocked_rounds += 1
        may_poll = self._is_one_polling or self._context.store_files
        has_polled = self._blocked_rounds >= _POLLING_ROUNDS or not may_poll
        if has_polled and idleness.stayed_blocked(before, self._last_round):
            # Only one hold ends. Threads that went on together would race as if nothing had held them.
            self._release(min(self._holds, key=lambda reply: self._holds[reply].rank or 0), "blocked")
        elif self._blocked_rounds == 1 or self._interval_s == _LONGEST_INTERVAL_S:
            # A rank that waits for its peers in TCPStore's constructor polls every 10 ms. It looks idle
            # only between two samples that are closer together than that, so the back-off must not last.
            self._interval_s = _SHORTEST_INTERVAL_S

    def _some_rank_is_yet_to_start(self) -> bool:
        started = [child for child in self._context.table.all if child.role == "rank" and child.pid]
        return not started or len(started) < max(rank.world_size or 0 for rank in started)

    def _sample(self, *roles: str) -> idleness.Sample:
        """Sample the processes with these roles. Their control threads run only to answer the question."""
        children = self._context.table.live(*roles)
        control_threads = {child.control_thread for child in children}
        return idleness.sample([child.pid for child in children], ignoring_work_of=control_threads)
