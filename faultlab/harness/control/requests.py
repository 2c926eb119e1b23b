"""What observed processes tell the harness, and the plans that they are given."""

from __future__ import annotations

import os

from faultlab.harness.context import LaunchContext
from faultlab.harness.control.injector import Injector
from faultlab.harness.control.server import ControlServer
from faultlab.harness.errors import HarnessError, StartOver
from faultlab.harness.processes import statuses
from faultlab.harness.processes.child import Child
from faultlab.protocol import events
from faultlab.protocol.plan import Plan, Program
from faultlab.protocol.wire import Message
from faultlab.system import linux

_NUMBERS_PER_PLAN = 10**12


class Requests:
    def __init__(self, context: LaunchContext, server: ControlServer, injector: Injector) -> None:
        self._context, self._table, self._injector = context, context.table, injector
        server.handlers |= {name[4:]: getattr(self, name) for name in dir(self) if name.startswith("_on_")}
        server.handlers |= {"fire": injector.on_fire, "defer": injector.on_defer}
        if context.network:
            server.handlers |= {"listen": context.network.on_listen, "missed": context.network.on_missed}

    def plan_for(self, child: Child, program: Program | None) -> Plan:
        context = self._context
        spool = os.path.join(context.folder, f"spool-{child.id}-{child.plans}")
        context.journal.follow(spool)
        first_number = child.plans * _NUMBERS_PER_PLAN
        child.plans += 1
        faults, settings = self._injector.faults_for(child), context.spec.settings
        return Plan(
            child.id, context.folder, spool, first_number, child.files, child.rank, faults, settings, program
        )

    def _on_join(self, request: Message) -> Message:
        child = self._table.join(request["pid"], request["launcher"], request["argv"])
        child.is_agent = request["is_agent"]
        if request["rank"] is not None:
            slot = int(request["local_rank"]) if (request["local_rank"] or "").isdigit() else None
            child.round = request["round"]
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

    def _on_start_over(self, request: Message) -> None:
        learner = self._context.spec.learner
        learner.rule_out(request["module"], request["reason"], in_torch=request["in_torch"])
        raise StartOver

    def _on_ending(self, request: Message) -> Message:
        """How a process ended that has just done so."""
        child = next((child for child in reversed(self._table.all) if child.pid == request["pid"]), None)
        return {"code": child and (statuses.of(child, self._context.folder) if child.live else child.code)}

    def _on_unconfined(self, request: Message) -> None:
        raise HarnessError(f"the kernel refused to set up the sandbox ({request['error']})")

    def _on_broken(self, request: Message) -> None:
        raise HarnessError(f"faultlab broke in {self._table.all[request['p']].name}: {request['error']}")
