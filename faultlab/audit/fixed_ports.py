"""Keeps the runs of a job apart if it always uses the same port, as torchrun does by default."""

from __future__ import annotations

import threading
from collections.abc import Callable

from faultlab.runner.result import Run


class FixedPorts:
    """Runs take turns until two have shown that their ports differ, or else their ranks would meet."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._seen: set[str] = set()
        self._fixed: set[str] = set()
        self._may_overlap = False

    def notes(self) -> list[str]:
        remedy = "with '${port}' in its place they can overlap"
        return [
            f"runs took turns, as the job always uses port {port}; {remedy}" for port in sorted(self._fixed)
        ]

    def in_turn(self, make_run: Callable[[], Run]) -> Run:
        with self._turn:
            if not self._may_overlap:
                self._learn(run := make_run())
                return run
        return make_run()

    def _learn(self, run: Run) -> None:
        launches = [launch for launch in run.history.launches if launch.groups]
        stores = (store for launch in launches for process in launch.processes for store in process.stores)
        ports = {store.address for store in stores if store.kind == "TCPStore" and store.hosted}
        self._fixed |= ports & self._seen
        self._may_overlap = bool(launches) and not self._fixed and bool(self._seen or not ports)
        self._seen |= ports
