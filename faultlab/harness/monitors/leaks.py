"""Finds the processes that outlive their rank or launcher."""

from __future__ import annotations

import functools
import os
import re
import shlex

import psutil

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.child import Child
from faultlab.protocol import events
from faultlab.protocol.plan import LAUNCHER_VARIABLE, OWNER_VARIABLE
from faultlab.system import linux


class LeakWatch:
    """A leak is recorded and left running: it may hold sockets that others are waiting on."""

    def __init__(self, context: LaunchContext) -> None:
        self._context, self._table, self._grace_s = context, context.table, context.spec.leak_grace_s
        self._reported: set[int] = set()
        self._watched: dict[int, int] = {}  # pid -> pidfd
        if self._grace_s is not None:
            context.table.on_end.append(lambda _: context.loop.after(self._grace_s or 0, self._look))

    def is_settled(self) -> bool:
        """Once ranks and launchers have ended: whether each stray has ended too, or been reported."""
        if self._grace_s is None:
            return True
        if self._watched:
            return False
        self._look()
        for pid, _ in self._orphans():
            if pid not in self._reported and (fd := linux.pidfd_open(pid)) is not None:
                self._watched[pid] = fd
                self._context.loop.watch(fd, functools.partial(self._forget, pid))
        return not self._watched

    def close(self) -> None:
        for pid in list(self._watched):
            self._forget(pid)

    def _forget(self, pid: int) -> None:
        if (fd := self._watched.pop(pid, None)) is not None:
            self._context.loop.unwatch(fd)
            os.close(fd)

    def _look(self) -> None:
        now_s = self._context.loop.clock.now()
        for pid, owner in self._orphans():
            ended_s = (owner or self._last_to_end()).ended or now_s
            if pid in self._reported or pid in self._context.preempted:
                continue
            if now_s >= ended_s + (self._grace_s or 0):
                self._report(pid, owner)

    def _last_to_end(self) -> Child:
        return max(self._table.all, key=lambda child: child.ended or 0)

    def _orphans(self) -> list[tuple[int, Child | None]]:
        """Processes whose owner has ended by itself or by a fault. With no owner known, all must have."""
        orphans: list[tuple[int, Child | None]] = []
        all_ended = not self._table.live("rank", "launcher")
        for pid in self._context.tree.others():
            child = self._table.with_pid(pid)
            if child and child.parent is None:
                continue
            owner = child.parent if child else self._owner(pid)
            if owner is None and all_ended:
                orphans.append((pid, None))
            elif owner and not owner.live and not owner.ended_as and owner.role in ("rank", "launcher"):
                orphans.append((pid, owner))
        return orphans

    def _owner(self, pid: int) -> Child | None:
        """By descent while that is unbroken; else by what its parent said, its environment or its group."""
        if ancestor := self._table.nearest_ancestor(pid):
            return ancestor
        newest_first = self._table.all[::-1]
        while pid > 1 and pid != self._context.tree.pid:
            environ, group = linux.read(f"/proc/{pid}/environ"), linux.stat(pid)[2:3]
            owner, launcher = (_number(environ, name) for name in (OWNER_VARIABLE, LAUNCHER_VARIABLE))
            clues = (
                (child for child in newest_first if pid in child.forks),
                (child for child in newest_first if child.id == owner),
                (child for child in newest_first if [str(child.pid).encode()] == group),
                (child for child in self._table.all if launcher is not None and child.launcher == launcher),
            )
            if found := next((child for clue in clues for child in clue), None):
                return found
            pid = linux.parent(pid)
        return None

    def _report(self, pid: int, owner: Child | None) -> None:
        self._reported.add(pid)
        self._forget(pid)
        if child := self._table.with_pid(pid):
            child.leaked = True
        self._context.journal.emit(
            events.Leak,
            pid=pid,
            command=_command(pid, owner),
            owner=owner.id if owner else None,
            process=child.id if child else None,
        )


def _number(environ: bytes, name: str) -> int | None:
    found = re.search(rb"(?:^|\0)" + name.encode() + rb"=(\d+)", environ)
    return int(found[1]) if found else None


def _command(pid: int, owner: Child | None) -> str:
    try:
        words = psutil.Process(pid).cmdline()
    except psutil.Error:
        return "unknown"
    is_fork = (owner and pid in owner.forks) or any(
        re.search(r"faultlab\.(rank|warm)", word) for word in words
    )
    return "a forked child" if is_fork else shlex.join(words)[:200]
