"""Samples the threads of a run for the virtual clock, and finds out what each is blocked in.

`faultlab.harness.idleness` decides whether the threads stayed blocked. The clock asks that before every jump,
so this module makes sampling cheap: it keeps files in /proc open, and keeps what it has read about a thread
or a process until that has run again.
"""

from __future__ import annotations

import ctypes
import os
import platform
import resource
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from faultlab.c10d.facts import GLOO_LOOP_THREAD
from faultlab.harness import idleness
from faultlab.harness.clock.memory import NEVER, WAKE_SIGNAL, Memory, Slot
from faultlab.system import linux

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel")
# Opening a file in /proc costs several times as much as reading it. All runs share this many descriptors.
_KEPT_OPEN = threading.Semaphore(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 512))

# Each system call has one number on x86-64 and another on AArch64.
_NUMBERS = {
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "connect": (42, 203),
    "accept": (43, 202),
    "accept4": (288, 242),
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "sendmsg": (46, 211),
    "recvmsg": (47, 212),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "futex": (202, 98),
    "rt_sigtimedwait": (128, 137),
    "rt_sigsuspend": (130, 133),
    "pause": (34, None),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "tgkill": (234, 131),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
IS_KNOWN_MACHINE = _COLUMN is not None
NUMBERS = {name: numbers[_COLUMN or 0] for name, numbers in _NUMBERS.items()}
_NAMES = {number: name for name, number in NUMBERS.items()}

_UNTIMED = {"rt_sigsuspend", "pause", "wait4", "waitid"}
# These give the position of the argument that holds the timeout.
_TIMEOUT_POINTER = {"ppoll": 2, "select": 4, "pselect6": 4, "futex": 3, "rt_sigtimedwait": 2}
_TIMEOUT_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}


@dataclass(eq=False)
class Process:
    pid: int
    name: str = ""
    is_outdated: bool = True
    has_library: bool = False
    has_gpu: bool = False
    has_used_sockets: bool = True  # It has run since its sockets were last checked.
    tids: list[int] = field(default_factory=list)
    children: list[int] = field(default_factory=list)
    sockets: dict[int, str] = field(default_factory=dict)  # The protocol of each socket, by inode.
    _mapped: dict[int, str] = field(default_factory=dict)

    def update(self) -> None:
        """Read again which sockets and devices the process has open."""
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
        """Return the name of the library or program that is mapped at an address."""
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
    progress: object = None  # This changes whenever the thread has run.
    has_run: bool = True  # It has run since the pollers were last updated.
    call: str | None = None  # The system call that it is in, if that is a known one.
    obstacle: str | None = None
    _files: dict[str, int] = field(default_factory=dict)

    @property
    def is_asleep(self) -> bool:
        return self.state == idleness.ASLEEP

    @property
    def has_ended(self) -> bool:
        return self.state == idleness.ENDED

    @property
    def deadline(self) -> int:
        return self.slot.deadline or NEVER

    @property
    def is_gloo_loop(self) -> bool:
        return self.name == GLOO_LOOP_THREAD

    def read(self, name: str) -> bytes:
        """Read a file of this thread in /proc. Unlike `linux.read`, this raises if the file is unreadable."""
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

    def read_state(self) -> tuple[str, bytes]:
        """Read the thread's name and state again, and return them."""
        self.name, self.state = idleness.name_and_state(self.read("stat"))
        if self.tid == self.process.pid:
            self.process.name = self.name
        return self.name, self.state

    def is_blocked_now(self) -> bool:
        return self.read_state()[1] in idleness.BLOCKED_STATES


class Tree:
    """The processes below some roots. Methods raise FileNotFoundError or ProcessLookupError if one ends."""

    def __init__(self, roots: Collection[int], memory: Memory) -> None:
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.changes = 0  # How often the set of threads has changed.
        self._roots, self._memory = roots, memory
        self._busy: Thread | None = None

    def seems_idle(self) -> bool:
        """Take the first sample, and return whether all threads look blocked. Alone, it proves nothing."""
        busy, self._busy = self._busy, None
        if busy and not busy.is_blocked_now():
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
        """Take the second sample, and return whether every thread has stayed blocked since the first."""
        before, after = {}, {}
        for tid, thread in self.threads.items():
            before[tid] = idleness.Reading(thread.name, thread.state, thread.progress)
            after[tid] = idleness.Reading(*thread.read_state(), self._progress(thread))
        return idleness.stayed_blocked(before, after)

    def update(self, unchanged: Collection[Process] = ()) -> bool:
        """List the threads again, and return whether they have changed."""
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
            if not os.path.exists(f"/proc/{tid}"):  # A process is missed while it moves to a new parent.
                self._memory.clear_slot(tid)
        if self._busy and self._busy.tid not in threads:
            self._busy = None
        has_changed = threads.keys() != self.threads.keys()
        self.changes += has_changed
        self.processes, self.threads = processes, threads
        return has_changed

    def close(self) -> None:
        """Close the files that are kept open. The tree can still be used afterwards."""
        for thread in self.threads.values():
            thread.close()

    def _unchanged(self) -> set[Process]:
        """Return the processes that cannot have a new child, because nothing at or below them has run."""
        unchanged: set[Process] = set()
        for process in reversed(self.processes.values()):
            if not process.is_outdated and all(self.processes[pid] in unchanged for pid in process.children):
                unchanged.add(process)
        return unchanged

    def _progress(self, thread: Thread) -> object:
        """Return a value that changes whenever a thread has done work.

        gloo's loop wakes every 10 ms to do nothing, so only the wakes that came before its deadline count.
        """
        if thread.is_gloo_loop and (slot := self._memory.slot(thread.tid)).deadline:
            return slot.wakes
        return thread.read("schedstat")

    def _look_at(self, thread: Thread) -> bool:
        """Read a thread again if it has run, and return whether it is blocked."""
        progress = self._progress(thread)
        if progress != thread.progress or thread.is_gloo_loop:
            # A thread that lost its core on the way into a wait shows as asleep, but not in `syscall`.
            call = thread.read("syscall") if thread.is_blocked_now() else b"running"
            if call.startswith(b"running"):
                self._busy = thread
                return False
            thread.call = _NAMES.get(int(call.split()[0]))  # The line begins with the call's number.
            is_unpublished = thread.is_asleep and not self._memory.slot(thread.tid).deadline
            thread.obstacle = (
                _obstacle_in_syscall(thread.process.pid, call, self._memory) if is_unpublished else None
            )
        if progress != thread.progress:
            thread.progress, thread.has_run, thread.process.is_outdated = progress, True, True
        thread.slot = self._memory.slot(thread.tid)
        return True


def _obstacle_in_syscall(pid: int, line: bytes, memory: Memory) -> str | None:
    """Return why time cannot jump past a wait that has published no deadline.

    `line` is from /proc/PID/task/TID/syscall. Return None if the system call has no timeout, so that only
    another thread can end it.
    """
    number, *arguments = (int(word, 0) for word in line.split())
    name = _NAMES.get(number)
    if name is None:
        return f"waits in system call {number}, whose end faultlab cannot foresee"
    if name in _UNTIMED:
        return None
    if name in _TIMEOUT_POINTER:
        is_timed = arguments[_TIMEOUT_POINTER[name]] != 0
    elif name in _TIMEOUT_MILLISECONDS:
        is_timed = ctypes.c_int(arguments[_TIMEOUT_MILLISECONDS[name]]).value >= 0
    else:
        return _obstacle_at(os.readlink(f"/proc/{pid}/fd/{arguments[0]}"), memory)
    return f"waits in {name} with a timeout that does not go through libc" if is_timed else None


def _obstacle_at(target: str, memory: Memory) -> str | None:
    if target.startswith("socket:["):
        has_timeout = memory.has_timeout(int(target[8:-1]))
        return "waits on a socket with SO_RCVTIMEO or SO_SNDTIMEO" if has_timeout else None
    return None if target.startswith(("pipe:", "anon_inode:")) else f"waits for {target}"
