"""Moves the virtual clock of one process tree, and wakes the threads whose time has come.

Each step takes a first sample of the threads, looks for an obstacle such as a connection that leaves the run,
and takes a second sample. If no thread has run in between, the clock jumps. The kernel's timers know nothing
of a jump, so the controller then wakes each overtaken wait with a signal when it is due.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import selectors
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from faultlab.harness.clock import library, tree
from faultlab.harness.clock.memory import NEVER, VARIABLE, WAKE_SIGNAL, Memory
from faultlab.harness.clock.pollers import Pollers
from faultlab.harness.clock.sockets import Sockets
from faultlab.harness.clock.tree import Thread, Tree
from faultlab.system import linux

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.0001, 0.01
_SHORTEST_JUMP = 300_000  # In nanoseconds. A shorter wait is over before a jump would be.
_FILE_TIME_ERROR = 20_000_000  # In nanoseconds. A longer jump must show in the dates of files.


class Obstacle(NamedTuple):
    """A reason why time did not jump although every thread was blocked."""

    pid: int
    name: str
    reason: str  # This continues a sentence whose subject is the process.


@functools.cache
def unavailable() -> str | None:
    """Return why this installation or machine has no virtual clock, or None if it has one."""
    if not tree.IS_KNOWN_MACHINE:
        return "the virtual clock needs x86-64 or AArch64"
    if not library.path().exists():
        return (
            f"faultlab's clock library is not built; install a C compiler and run `{library.BUILD_COMMAND}`"
        )
    try:
        ctypes.CDLL(str(library.path()))  # It does nothing in a process that is given no clock.
    except OSError as error:
        return f"faultlab's clock library does not load ({error})"
    for name in ("children", "schedstat", "syscall"):
        if not os.path.exists(f"/proc/thread-self/{name}"):
            return f"this kernel has no /proc/PID/task/TID/{name}"
    if linux.read("/proc/thread-self/schedstat").split()[2:] in ([], [b"0"]):
        return "this kernel does not count how often a thread has run"
    try:
        with contextlib.closing(Sockets()) as sockets, contextlib.closing(Memory()) as memory:
            sockets.check_support()
            memory.reset()
    except OSError as error:
        return f"this kernel refuses sock_diag or memfd_create ({error})"
    return None


class Controller:
    """Has no thread of its own. The harness calls `step`, so time never jumps while the harness is busy."""

    def __init__(
        self, root: int, folder: str, selector: selectors.BaseSelector, servers: Callable[[], Collection[int]]
    ) -> None:
        """Control the clock of the processes below `root`. `folder` must last as long as the controller.

        `selector` holds the descriptors over which the harness serves them, and time does not jump while one
        has unread input. `servers` returns the processes that only start others, and so need no library.
        """
        self.roots = {root}  # Further roots are helpers of the run, such as the network relay.
        self.obstacles = defaultdict[Obstacle, float](float)  # The real seconds that each has cost.
        self._root, self._selector, self._servers = root, selector, servers
        self._memory, self._sockets = Memory(), Sockets()
        self.memory_path = self._memory.path
        self._library = os.open(library.path(), os.O_RDONLY)
        link = os.path.join(folder, "clock.so")
        os.symlink(library.path(), link)
        # LD_PRELOAD cannot hold these characters, and a process in the sandbox cannot open the last path.
        paths = str(library.path()), link, f"/proc/{os.getpid()}/fd/{self._library}"
        self._library_path = next(path for path in paths if set(path).isdisjoint(" :$"))
        self._tree = Tree(self.roots, self._memory)
        self.reset()

    def reset(self) -> None:
        """Go back to real time. No remaining process may be in a timed wait."""
        self.close_proc_files()
        self._memory.reset()
        self.obstacles.clear()
        self._tree, self._pollers = Tree(self.roots, self._memory), Pollers()
        self._overtaken: dict[Thread, int] = {}  # The deadlines of waits whose kernel timers are now late.
        self._alarms_sent: dict[int, int] = {}  # The deadline of the last alarm, by pid.
        self._alarms_seen, self._changes_seen = self._memory.alarms_set, 0
        self._alarms_before_run = self._alarms_seen
        self._pause_s, self._held_since_s = _SHORTEST_PAUSE_S, 0.0

    def close_proc_files(self) -> None:
        """Close the files in /proc that are kept open for speed. The next step opens them again."""
        self._tree.close()
        self._sockets.forget()

    @property
    def offset_s(self) -> float:
        return self._memory.offset / 1e9

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        """Return `env`, with the variables that put a new process on this clock."""
        others = env.get("LD_PRELOAD")
        preload = f"{others}:{self._library_path}" if others else self._library_path
        return env | {"LD_PRELOAD": preload, VARIABLE: self._memory.path}

    def note_event(self) -> None:
        """Note that the harness has acted on the tree, so that every poller must next poll on time."""
        self._pollers.forget()

    def step(self, limit_s: float | None) -> float:
        """Jump if possible, at most to `limit_s`, and return the real seconds until the next step.

        If `limit_s` is None, the clock does not jump, but threads that are due are still woken.
        """
        self._pause_s = min(self._pause_s * 1.5, _LONGEST_PAUSE_S)
        held_since_s, self._held_since_s = self._held_since_s, 0.0
        try:
            obstacle = None if limit_s is None else self._try_to_jump(int(min(limit_s * 1e9 + 1000, NEVER)))
        except (FileNotFoundError, ProcessLookupError):  # A thread has just ended, so the run was busy.
            obstacle = None
        except OSError as error:
            obstacle = Obstacle(0, "a process", f"cannot be inspected ({error.strerror or error})")
        if obstacle:
            self._held_since_s = time.monotonic()
            self.obstacles[obstacle] += self._held_since_s - (held_since_s or self._held_since_s)
        next_due = min(self._wake_overtaken(), self._send_alarms())
        return max(min(self._pause_s, (next_due - self._now()) / 1e9), 0)

    def close(self) -> None:
        self.close_proc_files()
        self._memory.close()
        self._sockets.close()
        os.close(self._library)

    def _now(self) -> int:
        return time.monotonic_ns() + self._memory.offset

    def _try_to_jump(self, limit: int) -> Obstacle | None:
        if not self._tree.seems_idle():
            return None
        if obstacle := self._obstacle():
            return obstacle
        timers = (thread.deadline for thread in self._tree.threads.values() if not thread.is_gloo_loop)
        file_time = self._memory.file_time(distinct=min([limit, *timers]) - self._now() > _FILE_TIME_ERROR)
        if self._tree.is_still_idle() and not self._selector.select(0):
            for process in self._tree.processes.values():
                process.has_used_sockets = False
            self._jump(limit, file_time)
        return None

    def _jump(self, limit: int, file_time: int) -> None:
        threads, pollers = self._tree.threads.values(), self._pollers
        if self._tree.changes != self._changes_seen:
            self._changes_seen = self._tree.changes
            pollers.forget()
        pollers.update(threads, self._now())
        stop = pollers.next_stop(threads, min([limit, *self._alarms().values()]))
        if stop >= NEVER:
            return
        self._overtaken = {thread: thread.deadline for thread in pollers.waiting(threads)}
        self._pause_s = _SHORTEST_PAUSE_S
        # If a deadline is very near, the kernel may be waking that thread, and time must not jump under it.
        first = min([stop, *(due for thread, due in self._overtaken.items() if thread.is_asleep)])
        now = self._now()
        if first - now > _SHORTEST_JUMP:
            self._memory.jump(stop - now, file_time)

    def _obstacle(self) -> Obstacle | None:
        servers = self._servers()
        living = [thread for thread in self._tree.threads.values() if not thread.has_ended]
        for thread in living:
            if reason := thread.obstacle or self._obstacle_in_process(thread, servers):
                return self._obstacle_of(thread.process.pid, reason)
        processes = [process for process in self._tree.processes.values() if process.pid not in servers]
        protocols = {inode: name for process in processes for inode, name in process.sockets.items()}
        used = {inode for process in processes if process.has_used_sockets for inode in process.sockets}
        if found := self._sockets.obstacle(protocols, used, self._harness_sockets):
            inode, reason = found
            holder = next(process for process in processes if inode in process.sockets)
            return self._obstacle_of(holder.pid, reason)
        return Obstacle(0, "the run", "has had a million jumps, the most") if self._memory.is_full else None

    def _obstacle_in_process(self, thread: Thread, servers: Collection[int]) -> str | None:
        process = thread.process
        if not process.has_library and process.pid not in servers:
            return "has not loaded the clock library: it is linked statically, or its environment was cleared"
        if process.has_gpu:
            return "uses a GPU"
        if thread.slot.itimer_until > self._now():
            return "has an interval timer running"
        if thread.slot.timer_until > self._now():
            return "has set a timer with timer_create or timerfd"
        return None

    def _harness_sockets(self) -> set[int]:
        servers = (self._tree.processes[pid] for pid in self._tree.processes.keys() & self._servers())
        inodes = {inode for process in servers for inode in process.sockets}
        return inodes | {os.fstat(key.fd).st_ino for key in self._selector.get_map().values()}

    def _obstacle_of(self, pid: int, reason: str) -> Obstacle:
        return Obstacle(pid, self._tree.processes[pid].name, reason)

    def _wake_overtaken(self) -> int:
        """Wake the overtaken waits that are due, and return the next deadline.

        A stopped thread takes its signal when it is continued.
        """
        now = self._now()
        for thread, deadline in list(self._overtaken.items()):
            if self._memory.slot(thread.tid).deadline != deadline:
                del self._overtaken[thread]
            elif deadline <= now:
                del self._overtaken[thread]
                self._pause_s = _SHORTEST_PAUSE_S
                if thread.process.catches_wake_signal():  # Without a handler, the signal would kill it.
                    linux.libc.syscall(tree.NUMBERS["tgkill"], thread.process.pid, thread.tid, WAKE_SIGNAL)
        return min(self._overtaken.values(), default=NEVER)

    def _alarms(self) -> dict[int, int]:
        """Return the deadlines of the alarms that are still to be sent, by pid."""
        if self._memory.alarms_set == self._alarms_before_run:
            return {}
        alarms = {pid: self._memory.slot(pid).alarm for pid in self._tree.processes}
        return {pid: due for pid, due in alarms.items() if due and due != self._alarms_sent.get(pid)}

    def _send_alarms(self) -> int:
        """Send SIGALRM to the processes whose alarm is due, and return the next deadline."""
        count = self._memory.alarms_set
        if count != self._alarms_seen:
            self._alarms_seen = count
            self._tree.update()
        for pid, due in self._alarms().items():
            if due <= self._now():
                self._alarms_sent[pid], self._pause_s = due, _SHORTEST_PAUSE_S
                linux.signal_descendant(pid, self._root, signal.SIGALRM)
        return min(self._alarms().values(), default=NEVER)
