"""Ends a launch before it takes the last of the machine's memory, or of its container's.

The guard reads how much is left, and does so more often as that shrinks. When only the reserve is left, it
ends the launch if faultlab's runs are what took the memory. If other programs took it, the launch goes on,
but the kernel's OOM killer will choose its processes first. A launch that ends in either way is not judged.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from pathlib import Path

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.process_table import Child
from faultlab.protocol import events
from faultlab.system import linux, memory

_FASTEST_GROWTH = 20e9  # in bytes a second; several ranks that fill tensors on huge pages come near it
_SHORTEST_TICK_S, _LONGEST_TICK_S = 0.01, 0.25
_TICKS_BETWEEN_COUNTS = (
    25  # An exact count is slow, and is made at only one in this many ticks of a shortage.
)
_GROWTH_TO_RECORD = 1.1
_FIRST_CHOICE = "1000"  # the highest oom_score_adj, which needs no privilege and which children inherit

_lock = threading.Lock()
_guards = weakref.WeakSet["MemoryGuard"]()  # Several runs can be going on at once, each in its own thread.


class MemoryGuard:
    """Watches a launch from the start of its program. It never makes the virtual clock wait or jump."""

    def __init__(self, context: LaunchContext) -> None:
        self._context, self._limits = context, memory.Limits()
        self._has_ended_it = False
        self._held = 0  # This is 0 unless memory is short.
        self._short_ticks = self._peak = 0
        self._offered: set[Child] = set()
        self._oom_kills = self._limits.oom_kills()
        room = self._limits.tightest()
        self._available_at_start = room.available if room else 0
        with _lock:
            _guards.add(self)
        context.table.on_end.append(self._on_end)
        self._tick()

    def _tick(self) -> None:
        self._offer_to_oom_killer()
        room = self._limits.tightest()
        if room and room.spare < 0:
            self._on_shortage(room)
        else:
            self._held = 0
        if self._context.spec.settings.survey:
            self._record_peak()
        if not self._has_ended_it:
            safe_s = room.spare / _FASTEST_GROWTH if room else _LONGEST_TICK_S
            self._context.loop.after_real(min(max(safe_s, _SHORTEST_TICK_S), _LONGEST_TICK_S), self._tick)

    def _record_peak(self) -> None:
        used = memory.held_at_least(linux.descendants(self._context.tree.pid))
        if used > self._peak * _GROWTH_TO_RECORD:
            self._peak = used
            self._context.journal.emit(events.PeakMemory, used=used)

    def _offer_to_oom_killer(self) -> None:
        for child in set(self._context.table.live("rank", "launcher")) - self._offered:
            self._offered.add(child)
            if linux.descends_from(child.pid, self._context.tree.pid):
                with contextlib.suppress(OSError):
                    Path(f"/proc/{child.pid}/oom_score_adj").write_text(_FIRST_CHOICE)

    def _on_shortage(self, room: memory.Room) -> None:
        pids = self._context.tree.others()
        self._held = max(self._held, memory.held_at_least(pids))
        if not self._is_to_blame(room) and self._short_ticks % _TICKS_BETWEEN_COUNTS == 0:
            self._held = max(memory.held(pids), memory.held_at_least(pids))
        self._short_ticks += 1
        if self._is_to_blame(room):
            self._end_launch(room.available)

    def _is_to_blame(self, room: memory.Room) -> bool:
        """Return whether faultlab's runs took most of what has gone, and this one is the largest of them.

        Runs that hold less than the reserve are too small to matter, even on a machine that was full already.
        """
        with _lock:
            held = [guard._held for guard in _guards if guard._context.table.live()]
        gone = self._available_at_start - room.available
        return sum(held) >= max(room.reserve, gone / 2) and self._held >= max(held)

    def _on_end(self, child: Child) -> None:
        """Notice a process that the kernel has killed for lack of memory, or whose worker it has killed."""
        has_failed_by_itself = child.code and not (child.ended_as or child.victim or child.signalled)
        is_suspect = has_failed_by_itself and (child.code == -signal.SIGKILL or self._short_ticks)
        if is_suspect and self._limits.oom_kills() > self._oom_kills:
            self._end_launch(0)

    def _end_launch(self, available: int) -> None:
        if self._has_ended_it:
            return
        context, self._has_ended_it = self._context, True
        context.journal.emit(events.OutOfMemory, used=self._held, available=available)
        for child in context.table.live():
            child.ended_as, child.needed = child.ended_as or "over", "kill"
        for pid in context.tree.others():  # Launchers come before their ranks, and so cannot restart them.
            context.tree.signal(pid, signal.SIGKILL)
