"""A watchdog that saves the flight recorder before it ends anything."""

import logging
import os
import threading
import time
from concurrent import futures
from pathlib import Path
from typing import Literal

import torch.distributed as dist

from faultlab.c10d import recorder
from faultlab.recovery import aborting, teardown
from faultlab.recovery.durations import Duration, seconds
from faultlab.recovery.exiting import forced_exit
from faultlab.recovery.overdue import Overdue
from faultlab.recovery.peers import Peers

_EXIT_CODE = 1
_EXIT_GRACE_S = 5.0
_LONGEST_PAUSE_S = 0.5
_EMPTY = "which is whole but empty: no collective ran, or TORCH_FR_BUFFER_SIZE must be set above 0"

_log = logging.getLogger("faultlab.recovery")


class Watchdog:
    """Within its `with` block, watches every gloo operation of this process.

    When one has lasted `timeout`, or a peer's watchdog asks, it dumps the flight recorder to `dump`, where
    `{rank}` stands for the rank, and waits for that for at most `dump_wait`. Then it ends the process with
    `forced_exit(1)`, or with `then="abort"` it aborts every group. It fires once.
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
        """Why it fired, in words, or None."""
        return self._fired

    def __enter__(self) -> "Watchdog":
        if self._thread is not None:
            raise RuntimeError("this Watchdog is running already: make another one")
        self._wake.clear()
        self._asked = self._fired = None
        overdue = Overdue(self._timeout_s)
        self._warn_of_limits(overdue)
        self._thread = threading.Thread(
            target=self._run, args=[overdue], name="faultlab-watchdog", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Once it has fired, this waits for it: an error on its way out must not cut the dump short."""
        self._wake.set()
        if self._thread is not None:
            self._thread.join(min(self._dump_wait_s + 2 * _EXIT_GRACE_S, threading.TIMEOUT_MAX))
        self._thread = None

    def _warn_of_limits(self, overdue: Overdue) -> None:
        if unwatched := [group for group in aborting.registered_groups() if not aborting.uses_gloo(group)]:
            _log.error("The watchdog sees only gloo's operations, not those of %r.", unwatched[0].name())
        if overdue.blind_because:
            _log.warning(
                "The watchdog cannot see send, recv or monitored_barrier, as %s.", overdue.blind_because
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

    def _run(self, overdue: Overdue) -> None:
        peers = Peers(self._on_asked)
        try:
            while not (reason := overdue.look()) and not self._wake.wait(self._pause_s()):
                pass
            self._fired = reason or self._asked
            if self._fired:
                self._fire(peers)
        finally:
            peers.close()

    def _pause_s(self) -> float:
        return min(self._timeout_s / 20, _LONGEST_PAUSE_S)

    def _fire(self, peers: Peers) -> None:
        try:
            if self._then == "exit":  # in case the dump hangs with the GIL held
                teardown.exit_at_the_latest(_EXIT_CODE, self._dump_wait_s + _EXIT_GRACE_S)
            self._save_evidence(peers)
        finally:
            if self._then == "exit":
                forced_exit(_EXIT_CODE, grace=_EXIT_GRACE_S)
            _abort_every_group()

    def _save_evidence(self, peers: Peers) -> None:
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


def _dump_in_monitor_thread(path: Path) -> "futures.Future[str]":
    """The result says how it went. No executor, as an exit would wait for its thread."""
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
        except (NotImplementedError, RuntimeWarning) as error:  # the other groups' waiters must still wake
            _log.error("Watchdog: %s", str(error))
