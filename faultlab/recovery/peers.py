"""How watchdogs ask each other to dump, through the default group's store.

A store call can block indefinitely, so all are made on one thread that nothing waits for without a bound.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from itertools import count

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from faultlab.c10d import recorder

_POLL_S = 0.1
_ANSWER_POLL_S = 0.01
_ANSWER_WITHIN_S = 1.0  # a frozen peer never answers

_log = logging.getLogger("faultlab.recovery")


class Peers:
    def __init__(self, on_asked: Callable[[str], None]) -> None:
        self._on_asked = on_asked
        self._wake = threading.Event()
        self._asking = False
        self._closed = False
        self._dumped = threading.Event()
        self._answered = threading.Event()
        self._dumping = False
        self._thread = threading.Thread(target=self._run, name="faultlab-watchdog-peers", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        self._asking = True
        self._wake.set()

    def say_dumped(self) -> None:
        self._dumped.set()

    def wait_for_dumps(self, asked_at_s: float, deadline_s: float) -> None:
        """Ending sooner would take the store away, or have the launcher end peers in mid-dump."""
        # After a slow dump of our own, the store still needs a moment to report the peers' progress.
        patience_s = max(asked_at_s + _ANSWER_WITHIN_S, time.monotonic() + 2 * _POLL_S)
        self._answered.wait(min(patience_s, deadline_s) - time.monotonic())
        # Past that, only for as long as the store shows that a peer is still dumping.
        while self._dumping and (left_s := deadline_s - time.monotonic()) > 0:
            self._dumping = False
            if self._answered.wait(min(_ANSWER_WITHIN_S, left_s)):
                return

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(_ANSWER_WITHIN_S)

    def _run(self) -> None:
        """Follows the default group, which may be made, destroyed and made again under one watchdog."""
        served: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        while not self._closed:
            if dist.is_initialized() and dist.group.WORLD not in served:
                try:
                    served.add(dist.group.WORLD)  # type: ignore[arg-type]
                    self._serve(recorder.store_connection(), lambda: dist.group.WORLD in served)
                except (RuntimeError, ValueError, TypeError) as error:  # the store or the group has gone
                    _log.info("The watchdog cannot reach its peers: %s", str(error))
            if self._asking:
                break
            self._wake.wait(_POLL_S)
        self._answered.set()

    def _serve(self, store: Store, is_current: Callable[[], bool]) -> None:
        # A store outlives a watchdog, and under torchrun a restart: earlier requests are not for this one.
        rounds = (f"faultlab/watchdog/{number}" for number in count())
        keys = next(keys for keys in rounds if not store.check([f"{keys}/asked"]))
        rank = dist.get_rank()
        # By rank, and never removed: at exit, the store's host may have finished already.
        if not store.check([f"{keys}/watching/{rank}"]):
            store.set(f"{keys}/watching/{rank}", "")
            store.add(f"{keys}/watching", 1)
        while not self._asking:
            if self._closed or not is_current():
                return
            if store.check([f"{keys}/asked"]):
                self._on_asked(f"the watchdog of rank {store.get(f'{keys}/asked').decode()} asked")
            self._wake.wait(_POLL_S)
        store.compare_set(f"{keys}/asked", "", str(rank))
        self._exchange(store, keys)

    def _exchange(self, store: Store, keys: str) -> None:
        store.add(f"{keys}/begun", 1)
        while not self._dumped.wait(_POLL_S):
            if self._closed:
                return
        store.add(f"{keys}/done", 1)
        while not self._closed and (done := store.add(f"{keys}/done", 0)) < store.add(f"{keys}/watching", 0):
            self._dumping = done < store.add(f"{keys}/begun", 0)
            time.sleep(_ANSWER_POLL_S)
