"""A launch's network faults: sends commands to the relay, and records each link's state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from faultlab.harness.journal import Journal
from faultlab.harness.network.doubts import FaultEffects
from faultlab.harness.network.relay.client import RelayClient
from faultlab.harness.processes.child import Child
from faultlab.harness.processes.process_table import ProcessTable
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.protocol import events
from faultlab.protocol.plan import FaultPlan
from faultlab.protocol.wire import Message


class Network:
    def __init__(
        self, tree: ProcessTree, journal: Journal, table: ProcessTable, folder: str, seed: int
    ) -> None:
        self._loop, self._journal, self._table, self._seed = tree.loop, journal, table, seed
        self._effects = FaultEffects()
        self._on_spent: dict[int, Callable[[], object]] = {}  # by rule
        self._unrecorded: dict[int, Child | None] = {}  # by pid: whom a store's unrecorded host counts as
        self._concluded = False
        self._client = RelayClient(tree, Path(folder, "relay.log"), self._on_notice)
        self.relay_pid = self._client.pid

    def add(self, fault: FaultPlan, child: Child, on_spent: Callable[[int], object]) -> int:
        """Returns the rule's number. With `bytes`, the links wait for `begin` once those have passed."""
        rule, options = self._effects.add(fault, child), fault.options
        self._on_spent[rule] = functools.partial(on_spent, rule)
        self._client.order(
            "add",
            id=rule,
            fault=fault.index,
            state=fault.effect.links,
            pid=child.pid,
            peers=options["peers"],
            direction=options["direction"],
            by_s=options["by"] or 0.0,
            jitter_s=options["jitter"],
            rate=options["rate"] or 0.0,
            budget=fault.link_bytes,
            seed=f"{self._seed} {rule}",
        )
        return rule

    def begin(self, rule: int) -> None:
        self._client.order("begin", rule=rule)

    def remove(self, rule: int) -> None:
        self._client.order("remove", rule=rule)

    def idle_s(self) -> float:
        """For how long the relay has had nothing that it could deliver."""
        return float(self._client.order("status")["idle_s"])

    def on_listen(self, request: Message) -> Message:
        """A process asks for a port of the relay that forwards to one of the run's."""
        child = self._table.all[request["p"]]
        where = {name: request.get(name) for name in ("host", "port", "member")}
        return self._client.order("listener", pid=child.pid, rank=child.rank, **where)

    def on_missed(self, request: Message) -> None:
        """A process has links that do not pass through the relay."""
        self._effects.note_missed(self._table.all[request["p"]], request["store"], request["why"])

    def conclude(self) -> None:
        """Records why any fault proved nothing. Later changes to links come from the shutdown."""
        if not self._concluded:
            budgets = dict(self._client.order("status")["budgets"])
            self._concluded = True
            for reason in self._effects.doubts(budgets):
                self._journal.emit(events.Blind, reason=reason)

    def close(self) -> None:
        self._client.close()

    def _on_notice(self, notice: Message) -> None:
        if self._concluded:
            return
        if notice["notice"] == "spent":  # not at once: this may be in the middle of an order
            self._loop.after(0, self._on_spent.pop(notice["rule"]))
        elif notice["notice"] == "link":
            self._record_link(notice)
        elif child := self._child(notice["pid"]):
            if notice["notice"] == "met":
                self._effects.note_met(notice["fault"], child, notice["peer"])
            else:
                self._effects.note_missed(child, notice["store"], notice["why"])

    def _record_link(self, notice: Message) -> None:
        source, target = self._child(notice["source"]), self._child(notice["target"])
        if source and target:
            self._journal.emit(
                events.Link,
                t=notice["t"],
                p=source.id,
                target=target.id,
                state=notice["state"],
                store=notice["store"],
                fault=notice["fault"],
            )

    def _child(self, pid: int) -> Child | None:
        if known := next((child for child in reversed(self._table.all) if child.pid == pid), None):
            return known
        if pid not in self._unrecorded:
            self._unrecorded[pid] = self._table.nearest_ancestor(pid)
        return self._unrecorded[pid]
