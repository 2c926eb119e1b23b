"""The control socket. Observed processes send requests, and their control threads await commands."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from faultlab.harness.context import LaunchContext
from faultlab.harness.processes.child import Child
from faultlab.protocol import wire
from faultlab.protocol.plan import CONTROL_SOCKET
from faultlab.protocol.wire import Message, Wire

Handler = Callable[[Message], Message | None]
Reply = Callable[[Message], None]


class ControlServer:
    """Each request has a connection of its own, and is answered with what its handler returns."""

    def __init__(self, context: LaunchContext) -> None:
        self.handlers: dict[str, Handler] = {}
        self.delayed_handlers: dict[str, Callable[[Message, Reply], None]] = {}  # reply when they choose
        self.answers: dict[Child, Message] = {}  # to the latest probe
        self._context, self._loop = context, context.loop
        self._listener = wire.listen(os.path.join(context.folder, CONTROL_SOCKET))
        self._connections: set[Wire] = set()
        self._control_threads: dict[Child, Wire] = {}
        self._orders: defaultdict[Child, deque[Message]] = defaultdict(deque)
        self._ready: dict[Child, Wire | None] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While processes are being started: one can ask before the harness has heard its pid."""
        self._loop.unwatch(self._listener.fileno())
        yield
        self._loop.watch(self._listener.fileno(), self._accept)

    def order(self, child: Child, order: str, **fields: Any) -> None:
        self._orders[child].append({"order": order} | fields)
        self._deliver(child)

    def let_ready_ranks_go(self) -> None:
        """Functions begin together, unless a rank that will never be ready would hold them all."""
        if not any(self._ready.values()):
            return
        missing = [
            child for child in self._context.table.all if child.role == "rank" and child not in self._ready
        ]
        if not missing or any(child.stopped or not child.live for child in missing):
            for child, connection in self._ready.items():
                self._ready[child] = None
                if connection:
                    self._answer(connection, {})

    def waits_to_begin(self, child: Child) -> bool:
        return self._ready.get(child) is not None

    def close(self) -> None:
        for connection in list(self._connections):
            self._drop(connection)
        self._loop.unwatch(self._listener.fileno())
        self._listener.close()

    def _accept(self) -> None:
        connection = Wire(self._listener.accept()[0])
        self._connections.add(connection)
        self._loop.watch(connection.fileno(), lambda: self._read(connection))

    def _read(self, connection: Wire) -> None:
        try:
            requests = connection.read()
        except EOFError:
            self._drop(connection)
            return
        for request in requests:
            if request["ask"] == "order":
                self._on_control_thread(self._context.table.all[request["p"]], request, connection)
            elif request["ask"] == "ready":
                self._ready[self._context.table.all[request["p"]]] = connection
            elif handler := self.delayed_handlers.get(request["ask"]):
                handler(request, functools.partial(self._answer, connection))
            else:
                self._answer(connection, self.handlers[request["ask"]](request) or {})

    def _on_control_thread(self, child: Child, request: Message, connection: Wire) -> None:
        child.control_thread = request["thread"]
        if request["answer"]:
            self.answers[child] = request["answer"]
        self._control_threads[child] = connection
        self._deliver(child)

    def _deliver(self, child: Child) -> None:
        if self._orders[child] and child in self._control_threads:
            self._answer(self._control_threads.pop(child), self._orders[child].popleft())

    def _answer(self, connection: Wire, message: Message) -> None:
        with contextlib.suppress(OSError):  # it may have been killed by the fault that it reported
            connection.send(**message)
        self._drop(connection)

    def _drop(self, connection: Wire) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._loop.unwatch(connection.fileno())
            connection.close()
