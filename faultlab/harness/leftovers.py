"""Records what a launch leaves behind: processes that outlive their owner, and files.

The checks see only the history, so whatever they need to know about the disk must be recorded here.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import io
import itertools
import json
import os
import pickletools
import re
import shlex
import sys
from collections import deque
from collections.abc import Container, Iterator

import psutil

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.process_table import Child
from faultlab.history.folders import DEFAULT_OUT
from faultlab.protocol import events
from faultlab.sandbox.paths import BYTECODE, is_within
from faultlab.system import linux

_MOST_ENTRIES = 50_000  # The working folder may hold a data set, which would take too long to list.
_SKIPPED_NAMES = frozenset({BYTECODE, DEFAULT_OUT, ".git", "site-packages"})


class LeakWatch:
    """Finds the processes that outlive their rank or launcher by more than the leak grace.

    A leak is recorded and left running, because it may hold sockets that other processes are waiting on.
    """

    def __init__(self, context: LaunchContext) -> None:
        self._context, self._table, self._grace_s = context, context.table, context.spec.leak_grace_s
        self._reported: set[int] = set()
        self._watched: dict[int, int] = {}  # The pidfd of each orphan that is still in its grace, by pid.
        if self._grace_s is not None:
            context.table.on_end.append(
                lambda _: context.loop.after(self._grace_s or 0, self._report_overdue)
            )

    def is_settled(self) -> bool:
        """Return whether every orphan has ended or been reported. Call this once the program has ended."""
        if self._grace_s is None:
            return True
        if self._watched:
            return False
        self._report_overdue()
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

    def _report_overdue(self) -> None:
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
        """Return the processes whose owner has ended by itself or by a fault, each with that owner.

        A process with no known owner is an orphan only when all ranks and launchers have ended.
        """
        orphans: list[tuple[int, Child | None]] = []
        all_ended = not self._table.live("rank", "launcher")
        for pid in self._context.tree.others():
            child = self._table.with_pid(pid)
            if child and (child.parent is None or child.top):
                continue
            owner = child.parent if child else self._context.owner_of(pid)
            if owner is None and all_ended:
                orphans.append((pid, None))
            elif owner and not owner.live and not owner.ended_as and owner.role in ("rank", "launcher"):
                orphans.append((pid, owner))
        return orphans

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


def _command(pid: int, owner: Child | None) -> str:
    try:
        words = psutil.Process(pid).cmdline()
    except psutil.Error:
        return "unknown"
    is_fork = (owner and pid in owner.forks) or any(
        re.search(r"faultlab\.(rank|warm)", word) for word in words
    )
    return "a forked child" if is_fork else shlex.join(words)[:200]


def record(context: LaunchContext) -> None:
    """Record the store files, changed files, expected files and dumps of a launch that has ended."""
    spec, emit = context.spec, context.journal.emit
    for path in sorted(context.store_files):
        if path == spec.settings.store_file and is_released(path, spec.ranks):
            os.remove(path)
        emit(events.StoreFile, path=path, left=os.path.exists(path))
    _record_changed_files(context)
    for child in context.table.all:
        if child.rank is None or not child.pid:
            continue
        expected = spec.expected(child.rank, context.table.is_victim(child))
        workdir = context.nodes.settings(child.node).workdir
        for pattern in expected.files:
            filled = context.nodes.fill(pattern, child.rank, child.node).removeprefix(workdir + os.sep)
            found = glob.iglob(filled, root_dir=workdir, recursive=True)
            emit(events.File, p=child.id, glob=pattern, found=any(found))
        if expected.dump:
            path = context.nodes.fill(expected.dump, child.rank, child.node)
            state = dump_state(os.path.join(workdir, path), context.began_at)
            emit(events.Dump, p=child.id, path=path, state=state)


def _record_changed_files(context: LaunchContext) -> None:
    """Record which files changed, if there are recorded file operations to compare them with."""
    spec, settings = context.spec, context.spec.settings
    if not (settings.survey or settings.files):
        return
    left_out = {*context.store_files, os.path.realpath(spec.folder.parent)}
    # A private copy reaches above the working folder, and holds the job's folders that lie elsewhere.
    copies = [folder for folder in settings.private if is_within(folder, str(spec.folder))]
    if paths := _changed_files(min(copies, key=len, default=settings.workdir), context.began_at, left_out):
        names, text = (
            sorted(set(map(context.nodes.name_of, some))) for some in (paths, filter(_is_text, paths))
        )
        context.journal.emit(events.ChangedFiles, paths=names, text=text)


def _is_text(path: str) -> bool:
    """Return whether a file begins as a log does: it has no zero byte, and is not one JSON document."""
    try:
        with open(path, "rb") as file:
            head = file.read(4096)
    except OSError:
        return False
    return b"\0" not in head and (not head.startswith(b"{") or b"}\n{" in head)


def is_released(path: str, world_size: int) -> bool:
    """Return whether a FileStore's file still exists although all ranks have released it.

    The store's destructor updates two counters in two steps. When two ranks do that at once, neither may see
    that it was the last. If faultlab chose the file, the program is not to blame for that.
    """
    log, fields = io.BytesIO(linux.read(path)), []
    while length := log.read(4):
        fields.append(log.read(int.from_bytes(length, sys.byteorder)))
    values = dict(zip(fields[::2], fields[1::2], strict=False))
    return values.get(b"refcount/") == b"0" and values.get(b"cleanup/") == b"%d" % world_size


def dump_state(path: str, since: float = 0.0) -> events.DumpState:
    """Return the state of a flight-recorder dump, which is JSON or a pickle. A pickle is never loaded."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mtime < since:
                return "stale"
            data = file.read()
    except OSError:
        return "missing"
    try:
        if data.lstrip().startswith(b"{"):
            whole = "entries" in json.loads(data)
        else:
            whole = "entries" in [argument for _, argument, _ in pickletools.genops(data)]
    except ValueError:
        return "torn"
    return "whole" if whole else "torn"


def _changed_files(folder: str, since: float, left_out: Container[str]) -> list[str]:
    """Return the absolute paths of the files modified since a time, skipping the paths in `left_out`."""
    changed = []
    for entry in itertools.islice(_entries(folder, left_out), _MOST_ENTRIES):
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False) and entry.stat().st_mtime >= since:
                changed.append(entry.path)
    return changed


def _entries(top: str, left_out: Container[str]) -> Iterator[os.DirEntry[str]]:
    """Yield the entries below a folder, upper levels first."""
    folders = deque([top])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.name not in _SKIPPED_NAMES and entry.path not in left_out:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry
