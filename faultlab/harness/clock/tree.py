"""The threads of a run, and whether they are all asleep.

What is read about a thread or a process is kept until it has run again.
"""

from __future__ import annotations

import os
import resource
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from faultlab.c10d.facts import GLOO_LOOP_THREAD
from faultlab.harness.clock import syscalls
from faultlab.harness.clock.memory import NEVER, WAKE_SIGNAL, Memory, Slot
from faultlab.system import linux

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel")
_ASLEEP, _STOPPED, _ENDED = b"S", b"T", b"Z"
# To open a file in /proc costs several times as much as to read it. All runs share this allowance.
_KEPT_OPEN = threading.Semaphore(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 512))


@dataclass(eq=False)
class Process:
    pid: int
    name: str = ""
    is_outdated: bool = True
    has_library: bool = False
    has_gpu: bool = False
    has_used_sockets: bool = True  # or may have, since they were last found in order
    tids: list[int] = field(default_factory=list)
    children: list[int] = field(default_factory=list)
    sockets: dict[int, str] = field(default_factory=dict)  # inode -> protocol
    _mapped: dict[int, str] = field(default_factory=dict)

    def update(self) -> None:
        self.has_library, self.has_gpu = self.catches_wake_signal(), False
        known, self.sockets = self.sockets, {}
        for fd in os.listdir(f"/proc/{self.pid}/fd"):
            path = f"/proc/{self.pid}/fd/{fd}"
            target = os.readlink(path)
            self.has_gpu |= target.startswith(_GPU_DEVICES)
            if target.startswith("socket:["):
                inode = int(target[8:-1])
                self.sockets[inode] = (
                    known.get(inode) or os.getxattr(path, "system.sockprotoname")[:-1].decode()
                )
        self.is_outdated, self.has_used_sockets = False, True

    def list_threads(self) -> None:
        self.tids = linux.threads(self.pid)
        lists = (linux.read(f"/proc/{self.pid}/task/{tid}/children") for tid in self.tids)
        self.children = [int(child) for text in lists for child in text.split()]

    def catches_wake_signal(self) -> bool:
        return linux.is_caught(WAKE_SIGNAL, self.pid)

    def file_at(self, address: int) -> str:
        """The name of the library or program that is mapped there."""
        if address not in self._mapped:
            self._mapped[address] = ""
            for line in linux.read(f"/proc/{self.pid}/maps").splitlines():
                start, end = (int(bound, 16) for bound in line.partition(b" ")[0].split(b"-"))
                if start <= address < end:
                    self._mapped[address] = os.fsdecode(line.rpartition(b"/")[2])
        return self._mapped[address]


@dataclass(eq=False)
class Thread:
    process: Process
    tid: int
    slot: Slot
    name: str = ""
    state: bytes = b""
    progress: object = None  # changes whenever it has run
    has_run: bool = True  # since the controller last took note of it
    call: str | None = None  # the system call that it is in, if that is a known one
    obstacle: str | None = None
    _files: dict[str, int] = field(default_factory=dict)

    @property
    def is_asleep(self) -> bool:
        return self.state == _ASLEEP

    @property
    def has_ended(self) -> bool:
        return self.state == _ENDED

    @property
    def deadline(self) -> int:
        return self.slot.deadline or NEVER

    @property
    def is_gloo_loop(self) -> bool:
        return self.name == GLOO_LOOP_THREAD

    def read(self, name: str) -> bytes:
        """Unlike `linux.read`, it raises: a thread that cannot be seen must not count as asleep."""
        if name not in self._files:
            fd = os.open(f"/proc/{self.process.pid}/task/{self.tid}/{name}", os.O_RDONLY)
            if not _KEPT_OPEN.acquire(blocking=False):
                with open(fd, "rb", buffering=0) as file:
                    return file.readall()
            self._files[name] = fd
        return os.pread(self._files[name], 1024, 0)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])
            _KEPT_OPEN.release()

    def is_idle(self) -> bool:
        head, _, rest = self.read("stat").rpartition(b") ")
        self.name, self.state = os.fsdecode(head.partition(b"(")[2]), rest[:1]
        if self.tid == self.process.pid:
            self.process.name = self.name
        return self.state in (_ASLEEP, _STOPPED, _ENDED)


class Tree:
    """Its methods raise FileNotFoundError or ProcessLookupError if a thread ends under them."""

    def __init__(self, roots: Collection[int], memory: Memory) -> None:
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.changes = 0  # how often the set of threads has changed
        self._roots, self._memory = roots, memory
        self._busy: Thread | None = None

    def seems_idle(self) -> bool:
        """The first of two looks. Threads are read one by one, so it proves nothing without the second."""
        busy, self._busy = self._busy, None
        if busy and not busy.is_idle():
            self._busy = busy
            return False
        try:
            if not all(map(self._look_at, self.threads.values())):
                return False
        except (FileNotFoundError, ProcessLookupError):
            self.update()
            raise
        if self.update(self._unchanged()):
            return False
        living = {thread.process for thread in self.threads.values() if not thread.has_ended}
        for process in self.processes.values():
            if process not in living:
                process.sockets, process.is_outdated = {}, False
            elif process.is_outdated:
                process.update()
        return True

    def is_still_idle(self) -> bool:
        """If no thread has run since the first look and none is about to, none can wake another."""
        return all(
            thread.is_idle() and self._progress(thread) == thread.progress for thread in self.threads.values()
        )

    def update(self, unchanged: Collection[Process] = ()) -> bool:
        """Lists the threads again, and says whether they have changed."""
        processes, threads, pids = {}, {}, list(self._roots)
        for pid in pids:
            process = processes[pid] = self.processes.get(pid) or Process(pid)
            if process not in unchanged:
                process.list_threads()
            pids += process.children
            for tid in process.tids:
                threads[tid] = self.threads.get(tid) or Thread(process, tid, self._memory.slot(tid))
        for tid in self.threads.keys() - threads.keys():
            self.threads[tid].process.is_outdated = True
            self.threads[tid].close()
            if not os.path.exists(f"/proc/{tid}"):  # a process is missed while it moves to a new parent
                self._memory.clear_slot(tid)
        if self._busy and self._busy.tid not in threads:
            self._busy = None
        has_changed = threads.keys() != self.threads.keys()
        self.changes += has_changed
        self.processes, self.threads = processes, threads
        return has_changed

    def close(self) -> None:
        """Closes the files that it keeps open. It can still be used."""
        for thread in self.threads.values():
            thread.close()

    def _unchanged(self) -> set[Process]:
        """A process gains a child only if it, or one below it, has run."""
        unchanged: set[Process] = set()
        for process in reversed(self.processes.values()):
            if not process.is_outdated and all(self.processes[pid] in unchanged for pid in process.children):
                unchanged.add(process)
        return unchanged

    def _progress(self, thread: Thread) -> object:
        """gloo's loop wakes every 10 ms to do nothing. With many ranks, one would always have just run."""
        if thread.is_gloo_loop and (slot := self._memory.slot(thread.tid)).deadline:
            return slot.wakes
        return thread.read("schedstat")

    def _look_at(self, thread: Thread) -> bool:
        progress = self._progress(thread)
        if progress != thread.progress or thread.is_gloo_loop:
            # A thread that lost its core on the way into a wait shows as asleep, but not in `syscall`.
            if not thread.is_idle() or (call := thread.read("syscall")).startswith(b"running"):
                self._busy = thread
                return False
            thread.call = syscalls.name_in(call)
            is_unpublished = thread.is_asleep and not self._memory.slot(thread.tid).deadline
            thread.obstacle = (
                syscalls.obstacle(thread.process.pid, call, self._memory) if is_unpublished else None
            )
        if progress != thread.progress:
            thread.progress, thread.has_run, thread.process.is_outdated = progress, True, True
        thread.slot = self._memory.slot(thread.tid)
        return True
