"""The control socket, over which observed processes and the harness talk.

A process opens a new connection for each request, because its program may close any descriptor. Orders go the
other way by long polling: the control thread of each process keeps an `order` request open, and the harness
answers it when there is something to do.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from faultlab.harness.errors import HarnessError, StartOver
from faultlab.harness.observed import Observed
from faultlab.harness.processes.process_table import Child, returncode_of
from faultlab.protocol import events, wire
from faultlab.protocol.plan import CONTROL_SOCKET, FaultPlan, Plan, Program
from faultlab.protocol.wire import Message, Wire
from faultlab.system import linux

if TYPE_CHECKING:
    from faultlab.harness.context import LaunchContext

Handler = Callable[[Message], Message | None]
Reply = Callable[[Message], None]

_NUMBERS_PER_PLAN = 10**12  # Each plan of a process numbers its events in a range of its own.


class ControlServer:
    """Passes each request to the handler of its kind, and replies with what that handler returns."""

    def __init__(self, context: Observed) -> None:
        self.handlers: dict[str, Handler] = {}
        self.delayed_handlers: dict[str, Callable[[Message, Reply], None]] = {}  # These reply later.
        self.answers: dict[Child, Message] = {}  # What each rank last said about its threads.
        self._context, self._loop = context, context.loop
        self._listener = wire.listen(os.path.join(context.folder, CONTROL_SOCKET))
        self._connections: set[Wire] = set()
        self._control_threads: dict[Child, Wire] = {}
        self._orders: defaultdict[Child, deque[Message]] = defaultdict(deque)
        self._ready: dict[Child, Wire | None] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Accept no requests while processes start, since one could ask before its pid is known here."""
        self._loop.unwatch(self._listener.fileno())
        yield
        self._loop.watch(self._listener.fileno(), self._accept)

    def order(self, child: Child, order: str, **fields: Any) -> None:
        """Queue an order for the control thread of a process."""
        self._orders[child].append({"order": order} | fields)
        self._deliver(child)

    def let_ready_ranks_go(self) -> None:
        """Let the ranks begin their function together, or as soon as one of them can never be ready."""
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
        with contextlib.suppress(OSError):  # The fault that it reported may have killed the process.
            connection.send(**message)
        self._drop(connection)

    def _drop(self, connection: Wire) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._loop.unwatch(connection.fileno())
            connection.close()


class Reports:
    """Handles what processes report about themselves. Each `_on_KIND` method handles one kind of request."""

    def __init__(
        self, context: Observed, server: ControlServer, faults_for: Callable[[Child], list[FaultPlan]]
    ) -> None:
        self._context, self._table, self._faults_for = context, context.table, faults_for
        self._server = server
        server.handlers |= {name[4:]: getattr(self, name) for name in dir(self) if name.startswith("_on_")}

    def plan_for(self, child: Child, program: Program | None) -> Plan:
        """Return a plan for a process, with a new spool. A process that calls exec gets another plan."""
        context = self._context
        spool = os.path.join(context.folder, f"spool-{child.id}-{child.plans}")
        context.journal.follow(spool)
        first_number = child.plans * _NUMBERS_PER_PLAN
        child.plans += 1
        faults, settings = self._faults_for(child), context.settings_of(child)
        return Plan(
            child.id, context.folder, spool, first_number, child.files, child.rank, faults, settings, program
        )

    def _on_join(self, request: Message) -> Message:
        """Record a Python process that has started below a command, or has turned out to be a rank."""
        child = self._table.join(request["pid"], request["launcher"], request["argv"])
        child.is_agent = request["is_agent"]
        if request["rank"] is not None:
            slot = int(request["local_rank"]) if (request["local_rank"] or "").isdigit() else None
            child.round, child.is_elastic = request["round"], bool(request["round"]) or None
            self._table.make_rank(child, request["rank"], request["world_size"], slot)
        return {"plan": self.plan_for(child, None)}

    def _on_child(self, request: Message) -> None:
        self._table.all[request["p"]].forks.add(request["pid"])
        self._context.journal.emit(events.Child, p=request["p"], pid=request["pid"])

    def _on_signal(self, request: Message) -> None:
        if target := self._table.with_pid(request["pid"]):
            target.note_signal(request["signal"])
            target.signalled = True
            name = linux.signal_name(request["signal"])
            self._context.journal.emit(events.Signal, p=request["p"], target=target.id, signal=name)

    def _on_status(self, request: Message) -> None:
        self._table.all[request["p"]].code = request["code"]

    def _on_store(self, request: Message) -> None:
        child = self._table.all[request["p"]]
        child.uses.append(request["port"])
        if request["hosted"]:
            child.hosts.add(request["port"])

    def _on_store_file(self, request: Message) -> None:
        self._context.store_files.add(request["path"])

    def _on_ending(self, request: Message) -> Message:
        """Return the exit code of a process that has just ended."""
        child = self._table.latest_with_pid(request["pid"])
        if child and child.live:
            return {"code": returncode_of(child, self._context.folder)}
        return {"code": child.code if child else None}


class Requests(Reports):
    """Also handles the requests that come only from processes which faultlab has started."""

    def __init__(
        self, context: LaunchContext, server: ControlServer, faults_for: Callable[[Child], list[FaultPlan]]
    ) -> None:
        super().__init__(context, server, faults_for)
        self._learner = context.spec.learner
        if context.network:
            server.handlers |= {"listen": context.network.on_listen, "missed": context.network.on_missed}

    def _on_timed_out(self, request: Message) -> None:
        """Pass a timeout of simulated NCCL on to the heartbeat monitors. The real ones poll the store."""
        for child in self._table.live("rank"):
            self._server.order(child, "timed_out", store=request["store"])

    def _on_start_over(self, request: Message) -> None:
        self._learner.rule_out(request["module"], request["reason"], in_torch=request["in_torch"])
        raise StartOver

    def _on_unconfined(self, request: Message) -> None:
        raise HarnessError(f"the kernel refused to set up the sandbox ({request['error']})")

    def _on_broken(self, request: Message) -> None:
        raise HarnessError(f"faultlab broke in {self._table.all[request['p']].name}: {request['error']}")
