"""A watchdog that saves the flight recorder before it ends anything.

It uses three threads. The first polls for an overdue operation, and decides when to exit or abort. The second
talks to the other ranks' watchdogs. The third writes the dump. A store call or a dump can hang, so the first
thread never waits for the other two without a limit.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from itertools import count
from pathlib import Path
from typing import Literal

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from faultlab.c10d import native, recorder
from faultlab.recovery import aborting, gloo, teardown
from faultlab.recovery.teardown import Duration, forced_exit, seconds

_EXIT_CODE = 1
_EXIT_GRACE_S = 5.0
_LONGEST_PAUSE_S = 0.5  # The watchdog fires at most this late, however long its timeout is.
_POLL_S = 0.1
_ANSWER_POLL_S = 0.01
_ANSWER_WITHIN_S = 1.0  # A frozen peer never answers.
_EMPTY = "which is whole but empty: no collective ran, or TORCH_FR_BUFFER_SIZE must be set above 0"

_log = logging.getLogger("faultlab.recovery")


class Watchdog:
    """Watches every gloo operation of this process, within its `with` block.

    When an operation has lasted `timeout`, or a peer's watchdog asks, it dumps the flight recorder to `dump`,
    where `{rank}` stands for the rank. It waits for the dump for at most `dump_wait`. Then it ends the
    process with `forced_exit(1)` or, with `then="abort"`, it aborts every group. It fires only once.
    """

    def __init__(
        self,
        *,
        timeout: Duration,
        dump: str | os.PathLike[str],
        dump_wait: Duration = 60.0,
        then: Literal["exit", "abort"] = "exit",
    ) -> None:
        if then not in ("exit", "abort"):
            raise ValueError(f"then must be 'exit' or 'abort', not {then!r}")
        if not isinstance(dump, str | os.PathLike) or not os.fspath(dump):
            raise TypeError(f"dump must be a file's path, such as 'traces/rank_{{rank}}', not {dump!r}")
        self._timeout_s = seconds("timeout", timeout)
        self._dump_wait_s = seconds("dump_wait", dump_wait, may_be_zero=True)
        self._dump = os.path.abspath(dump)
        self._then = then
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._asked: str | None = None
        self._fired: str | None = None

    @property
    def fired(self) -> str | None:
        """The reason why the watchdog fired, or None if it has not."""
        return self._fired

    def __enter__(self) -> Watchdog:
        if self._thread is not None:
            raise RuntimeError("this Watchdog is running already: make another one")
        self._wake.clear()
        self._asked = self._fired = None
        detector = _OverdueDetector(self._timeout_s)
        self._warn_of_limits(detector)
        self._thread = threading.Thread(
            target=self._run, args=[detector], name="faultlab-watchdog", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop watching. If the watchdog has fired, wait, so that an error cannot cut the dump short."""
        self._wake.set()
        if self._thread is not None:
            self._thread.join(min(self._dump_wait_s + 2 * _EXIT_GRACE_S, threading.TIMEOUT_MAX))
        self._thread = None

    def _warn_of_limits(self, detector: _OverdueDetector) -> None:
        if unwatched := [group for group in aborting.registered_groups() if not aborting.uses_gloo(group)]:
            _log.error("The watchdog sees only gloo's operations, not those of %r.", unwatched[0].name())
        if detector.blind_because:
            _log.warning(
                "The watchdog cannot see send, recv or monitored_barrier, as %s.", detector.blind_because
            )
        path = self._path()
        folder = next(folder for folder in path.parents if os.path.exists(folder))
        if os.path.isdir(path) or not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            _log.error("The watchdog will not be able to write its dump to %s: choose another path.", path)

    def _path(self) -> Path:
        rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", 0)
        return Path(self._dump.replace("{rank}", str(rank)))

    def _on_asked(self, reason: str) -> None:
        self._asked = reason
        self._wake.set()

    def _run(self, detector: _OverdueDetector) -> None:
        peers = _Peers(self._on_asked)
        try:
            reason = detector.find_overdue()
            while not reason and not self._wake.wait(min(self._timeout_s / 20, _LONGEST_PAUSE_S)):
                reason = detector.find_overdue()
            self._fired = reason or self._asked
            if self._fired:
                self._fire(peers)
        finally:
            peers.close()

    def _fire(self, peers: _Peers) -> None:
        try:
            if self._then == "exit":  # The dump may hang with the GIL held.
                teardown.exit_at_the_latest(_EXIT_CODE, self._dump_wait_s + _EXIT_GRACE_S)
            self._save_evidence(peers)
        finally:
            if self._then == "exit":
                forced_exit(_EXIT_CODE, grace=_EXIT_GRACE_S)
            _abort_every_group()

    def _save_evidence(self, peers: _Peers) -> None:
        path, began_s = self._path(), time.monotonic()
        peers.ask()
        dumped = _dump_in_monitor_thread(path)
        dumped.add_done_callback(lambda _: peers.say_dumped())
        _log.error("Watchdog: %s (timeout: %g s). Dumping to %s.", self._fired, self._timeout_s, path)
        futures.wait([dumped], min(self._dump_wait_s, threading.TIMEOUT_MAX))
        waited_s = time.monotonic() - began_s
        outcome = dumped.result() if dumped.done() else "and gave up (dump_wait)"
        _log.warning("Watchdog: waited %.3f s for the dump, %s.", waited_s, outcome)
        peers.wait_for_dumps(began_s, began_s + self._dump_wait_s)


def _dump_in_monitor_thread(path: Path) -> futures.Future[str]:
    """Start the dump, and return a future that says how it went. An executor's thread would delay an exit."""
    dumped: futures.Future[str] = futures.Future()

    def monitor() -> None:
        try:
            holds_any = recorder.write_dump(path)
        except Exception as error:
            dumped.set_result(f"but cannot write {path}: {type(error).__name__}: {error}")
        else:
            dumped.set_result("which is whole" if holds_any else _EMPTY)

    threading.Thread(target=monitor, name="faultlab-watchdog-monitor", daemon=True).start()
    return dumped


def _abort_every_group() -> None:
    for group in aborting.registered_groups():
        try:
            aborting.abort(group)
        except (NotImplementedError, RuntimeWarning) as error:  # The other groups' waiters must still wake.
            _log.error("Watchdog: %s", str(error))


class _OverdueDetector:
    """Notices an operation that has lasted too long, without hooking the operations."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._read_at_s = 0.0
        self._asleep_since_s: dict[gloo.Waiter, float] = {}
        # If this is set, send, recv and monitored_barrier cannot be watched.
        self.blind_because = native.why_unknown()

    def find_overdue(self) -> str | None:
        """Describe what is overdue, if anything. A wait counts from the first call that sees it."""
        if recorder.KEEPS_ENDED and not self.blind_because:  # Only a blocked thread proves anything.
            return self._overdue_waiter()
        return self._overdue_in_recorder() or self._overdue_waiter()

    def _overdue_in_recorder(self) -> str | None:
        # A full recorder takes milliseconds to read, so it is read only when something could be overdue.
        now_s = time.monotonic()
        if now_s < self._read_at_s:
            return None
        pending = recorder.pending()
        if overdue := [operation for operation in pending if operation.age_s >= self._timeout_s]:
            # With KEEPS_ENDED, the older entries may have ended.
            named = overdue[-1 if recorder.KEEPS_ENDED else 0]
            return f"{named.description} has been pending for {named.age_s:.2f} s"
        self._read_at_s = now_s + self._timeout_s - (max(pending[0].age_s, 0) if pending else 0)
        return None

    def _overdue_waiter(self) -> str | None:
        if self.blind_because:
            return None
        now_s = time.monotonic()
        self._asleep_since_s = {w: self._asleep_since_s.get(w, now_s) for w in gloo.waiters()}
        longest_s = now_s - min(self._asleep_since_s.values(), default=now_s)
        if longest_s < self._timeout_s:
            return None
        self._read_at_s = 0.0
        return (
            self._overdue_in_recorder()
            or f"an unrecorded operation, such as a recv, has been blocked for {longest_s:.2f} s"
        )


class _Peers:
    """Lets watchdogs ask each other to dump, through the default group's store."""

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
        """Wait for the peers' dumps. An exit would take the store away, or make the launcher end them."""
        # After a slow dump of our own, the store still needs a moment to report the peers' progress.
        patience_s = max(asked_at_s + _ANSWER_WITHIN_S, time.monotonic() + 2 * _POLL_S)
        self._answered.wait(min(patience_s, deadline_s) - time.monotonic())
        # After that, wait only for as long as the store shows that a peer is still dumping.
        while self._dumping and (left_s := deadline_s - time.monotonic()) > 0:
            self._dumping = False
            if self._answered.wait(min(_ANSWER_WITHIN_S, left_s)):
                return

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(_ANSWER_WITHIN_S)

    def _run(self) -> None:
        """Follow the default group, which may be made, destroyed and made again under one watchdog."""
        served: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        while not self._closed:
            if dist.is_initialized() and dist.group.WORLD not in served:
                try:
                    served.add(dist.group.WORLD)  # type: ignore[arg-type]
                    self._serve(recorder.store_connection(), lambda: dist.group.WORLD in served)
                except (RuntimeError, ValueError, TypeError) as error:  # The store or the group has gone.
                    _log.info("The watchdog cannot reach its peers: %s", str(error))
            if self._asking:
                break
            self._wake.wait(_POLL_S)
        self._answered.set()

    def _serve(self, store: Store, is_current: Callable[[], bool]) -> None:
        # A store outlives a watchdog, and under torchrun a restart, so each watchdog takes fresh keys.
        rounds = (f"faultlab/watchdog/{number}" for number in count())
        keys = next(keys for keys in rounds if not store.check([f"{keys}/asked"]))
        rank = dist.get_rank()
        # A rank registers once and never withdraws, because the store's host may be gone at exit.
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
