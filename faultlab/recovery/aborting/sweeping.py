"""Wakes the waits that closing a group's connections does not reach, also those that begin later.

Such a wait is an any-source recv, or one for a half-transferred payload. A thread looks for them for as long
as an aborted group can be used: until it is gone, or a while after it was destroyed if something pins it.
"""

import atexit
import os
import threading
import time
from dataclasses import dataclass

from torch.distributed import distributed_c10d as c10d

from faultlab.recovery import gloo

THREAD_NAME = "faultlab-abort"
_EAGER_PAUSE_S = 0.003
_EAGER_FOR_S = 1.0
_IDLE_PAUSE_S = 0.025


@dataclass
class _Aborted:
    message: bytes
    group_id: int  # no reference, as that would keep the group alive
    used_at_s: float


class _Sweeper:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # `gloo.wake` is safe in only one thread at a time.
        self.lock = threading.RLock()
        self._aborted: dict[int, _Aborted] = {}
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._eager_until_s = 0.0

    def abort(self, contexts: list[gloo.Context], message: bytes, group_id: int = 0) -> None:
        with self.lock:
            for context in contexts:
                gloo.close(context, message)
                self._aborted[gloo.remember(context)] = _Aborted(message, group_id, time.monotonic())
            self._eager_until_s = time.monotonic() + _EAGER_FOR_S
            self._sweep()
            if self._thread is None and not self._stopping.is_set():
                thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        """A thread that is alive at interpreter shutdown can keep a FileStore's file from being removed."""
        self._stopping.set()
        if thread := self._thread:
            thread.join(timeout=1)

    def _run(self) -> None:
        while True:
            eager = time.monotonic() < self._eager_until_s
            stopping = self._stopping.wait(_EAGER_PAUSE_S if eager else _IDLE_PAUSE_S)
            with self.lock:
                self._sweep()
                self._forget_unused()
                if stopping or not self._aborted:
                    self._thread = None
                    return

    def _sweep(self) -> None:
        for waiter in gloo.waiters():
            if aborted := self._aborted.get(waiter.counts):
                aborted.used_at_s = time.monotonic()
                gloo.wake(waiter, aborted.message)

    def _forget_unused(self) -> None:
        registered = set(map(id, c10d._world.pg_map))  # one step under the GIL, and no reference is kept
        for counts, aborted in list(self._aborted.items()):
            if aborted.group_id in registered:
                aborted.used_at_s = time.monotonic()
            if not gloo.is_alive(counts) or time.monotonic() > aborted.used_at_s + _EAGER_FOR_S:
                del self._aborted[counts]


sweeper = _Sweeper()
atexit.register(sweeper.stop)
os.register_at_fork(after_in_child=sweeper.reset)
