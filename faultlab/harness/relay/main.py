"""Runs the relay's loop and takes the harness's orders. The relay ends when the harness does."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import sys
import time
from typing import Any

from faultlab.harness.relay.listeners import CannotRelay, Listener, Listeners
from faultlab.harness.relay.router import Poller, Router
from faultlab.harness.relay.rules import End, Rule
from faultlab.protocol.wire import Message, Wire
from faultlab.system import linux


def main() -> None:
    harness, keeper = map(int, sys.argv[1:])
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # 64 ranks need 4,000.
    # The socket does not close when the harness dies if a fork of the harness holds it.
    harness_ended = linux.pidfd_open(harness)
    if harness_ended is not None and os.getppid() == harness:
        with contextlib.suppress(EOFError, BrokenPipeError):
            _Relay(Wire(socket.socket(fileno=0)), keeper, until=harness_ended).serve()


class _Relay:
    """Each `_on_ORDER` method carries out one order, which is answered once it has taken effect."""

    def __init__(self, wire: Wire, keeper: int, until: int) -> None:
        self._wire, self._until = wire, until
        self._poller = Poller(wire.fileno(), until)
        self._router = Router(self._poller, self._tell)
        self._listeners = Listeners(self._router, self._poller, self._tell, keeper)

    def serve(self) -> None:
        wait_s = 0.0
        while self._until not in (ready := self._poller.wait(wait_s)):
            # Traffic comes before orders, so that a fault does not catch what a rank sent before it.
            wake_s = self._router.pump()
            if self._wire.fileno() in ready:
                for order in self._wire.read():
                    self._wire.send(answer=getattr(self, "_on_" + order.pop("order"))(**order) or {})
                wake_s = 0.0
            wait_s = min(wake_s, self._listeners.retry()) - time.monotonic()

    def _tell(self, notice: str, /, **fields: Any) -> None:
        self._wire.send(notice=notice, **fields)

    def _on_listener(
        self, host: str, port: int, pid: int, rank: int | None, member: Message | None
    ) -> Message:
        try:
            listener = Listener(host, port, End(pid, rank))
            if member:
                self._listeners.to_member(listener, **member)
            else:
                self._listeners.to_store(listener)
        except CannotRelay as error:
            self._tell("missed", pid=pid, store=not member, why=str(error))
            return {}
        return {"port": listener.own_port}

    def _on_add(self, **fields: Any) -> None:
        self._router.add(Rule(**fields))

    def _on_begin(self, rule: int) -> None:
        self._router.begin(self._router.rules[rule])

    def _on_remove(self, rule: int) -> None:
        self._router.remove(self._router.rules[rule])

    def _on_status(self) -> Message:
        budgets = [(rule.id, rule.budget) for rule in self._router.rules.values() if not rule.begun]
        return {"idle_s": self._router.idle_s(), "budgets": budgets}
