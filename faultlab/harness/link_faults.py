"""The harness's side of network faults.

A launch with a network fault gets a relay process, through which the connections of its ranks pass. `Network`
turns each firing into a rule for that relay, and records what the relay reports about each link. At the end,
it finds the faults that fired but affected no traffic, which make the run invalid.
"""

from __future__ import annotations

import functools
import os
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from faultlab.harness.errors import HarnessError
from faultlab.harness.journal import Journal
from faultlab.harness.processes.interpreters import python_calling
from faultlab.harness.processes.process_table import Child, ProcessTable
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.harness.relay.rules import STORE, Peer
from faultlab.protocol import events
from faultlab.protocol.plan import FaultPlan
from faultlab.protocol.wire import Message, Wire
from faultlab.system import linux

_ANSWER_S = 60.0  # The relay answers at once unless it is broken, so this only has to outlast heavy load.


class Network:
    """Owns the relay of one launch, and keeps track of the rules that it was given."""

    def __init__(
        self, tree: ProcessTree, journal: Journal, table: ProcessTable, folder: str, seed: int
    ) -> None:
        self._loop, self._journal, self._table, self._seed = tree.loop, journal, table, seed
        self._rules: list[tuple[FaultPlan, Child]] = []
        self._met: defaultdict[tuple[int, Child], set[Peer]] = defaultdict(set)  # The peers that a fault hit.
        self._missed: dict[tuple[Child, bool], str] = {}  # Why a link, to a store or not, was not relayed.
        self._on_spent: dict[int, Callable[[], object]] = {}  # The callbacks, by rule.
        self._unrecorded: dict[int, Child | None] = {}
        self._concluded = False
        self._client = _RelayClient(tree, Path(folder, "relay.log"), self._on_notice)
        self.relay_pid = self._client.pid

    def add(self, fault: FaultPlan, child: Child, on_spent: Callable[[int], object]) -> int:
        """Give the relay a rule for one firing, and return the rule's number.

        With `bytes`, the relay calls `on_spent` once those have passed, and holds the links until `begin`.
        """
        rule, options = len(self._rules), fault.options
        self._rules.append((fault, child))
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
        """Return for how long the relay has had nothing to deliver."""
        return float(self._client.order("status")["idle_s"])

    def on_listen(self, request: Message) -> Message:
        """Give a process a port of the relay that forwards to one of the run's own ports."""
        child = self._table.all[request["p"]]
        where = {name: request.get(name) for name in ("host", "port", "member")}
        return self._client.order("listener", pid=child.pid, rank=child.rank, **where)

    def on_missed(self, request: Message) -> None:
        """Note that a process has links that do not pass through the relay."""
        self._missed.setdefault((self._table.all[request["p"]], request["store"]), request["why"])

    def conclude(self) -> None:
        """Record which faults had no effect. Later changes to links are only due to the shutdown."""
        if not self._concluded:
            budgets = dict(self._client.order("status")["budgets"])
            self._concluded = True
            for reason in self._ineffective(budgets):
                self._journal.emit(events.Blind, reason=reason)

    def close(self) -> None:
        self._client.close()

    def _on_notice(self, notice: Message) -> None:
        if self._concluded:
            return
        if notice["notice"] == "spent":  # This may be in the middle of an order, so the callback must wait.
            self._loop.after(0, self._on_spent.pop(notice["rule"]))
        elif notice["notice"] == "link":
            self._record_link(notice)
        elif child := self._child(notice["pid"]):
            if notice["notice"] == "met":
                self._met[notice["fault"], child].add(notice["peer"])
            else:
                self._missed.setdefault((child, notice["store"]), notice["why"])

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
        """Return the process with this pid. An unrecorded host of a store counts as its ancestor."""
        if known := self._table.latest_with_pid(pid):
            return known
        if pid not in self._unrecorded:
            self._unrecorded[pid] = self._table.nearest_ancestor(pid)
        return self._unrecorded[pid]

    def _ineffective(self, budgets: dict[int, int]) -> Iterator[str]:
        """Yield a message for each fault that had no effect.

        `budgets` gives the bytes that are left to each rule that is still letting bytes through.
        """
        alike: defaultdict[tuple[int, int | None], list[int]] = defaultdict(list)
        for rule, (fault, child) in enumerate(self._rules):
            # `rank: all` is judged as a whole. One rank may host the store, or find its links already reset.
            alike[fault.index, None if fault.ranks == "all" else child.rank].append(rule)
        for rules in alike.values():
            fault, _ = self._rules[rules[0]]
            children = list(dict.fromkeys(self._rules[rule][1] for rule in rules))
            problem = self._bypassed(fault, children) or self._unmet(fault, children)
            if not problem and all(budgets.get(rule) for rule in rules):
                passed = (fault.link_bytes or 0) - min(budgets[rule] for rule in rules)
                problem = f"was to let {fault.link_bytes} bytes through first, but only {passed} came"
            if problem:
                whom = "all ranks" if fault.ranks == "all" else children[0].name
                yield f"the {fault.do} on {whom} {problem}"

    def _bypassed(self, fault: FaultPlan, children: list[Child]) -> str | None:
        """Describe a link that the fault covers but that did not pass through the relay, if any."""
        peers = fault.options["peers"]
        for (child, store), why in self._missed.items():
            if store and fault.cuts_store and child in children:
                return f"could not intercept the traffic between {child.name} and its store: {why}"
            is_involved = child in children or peers is None or child.rank in peers
            if not store and fault.cuts_peers and is_involved:
                return f"could not intercept the traffic between {child.name} and its peers: {why}"
        return None

    def _unmet(self, fault: FaultPlan, children: list[Child]) -> str | None:
        """Describe the peers to which there was no link while the fault lasted, if there are any."""
        met = {peer for child in children for peer in self._met[fault.index, child]}
        own_ranks = {child.rank for child in children}
        unmet = [peer for peer in fault.options["peers"] or () if peer not in met and {peer} != own_ranks]
        if met and not unmet:
            return None
        names = ["a TCPStore in another process" if peer == STORE else f"rank {peer}" for peer in unmet]
        whom = " or ".join(names) or "another rank"
        message = f"had no link to act on: there was no connection to {whom} while it lasted"
        if STORE in unmet and any(child.hosts for child in children):
            return f"{message}; the rank hosts the store itself, so use `store: external`"
        return message


class _RelayClient:
    """Starts, commands and ends the relay.

    The relay is not below the keeper, because there it would count as one of the program's processes.
    """

    def __init__(self, tree: ProcessTree, log: Path, on_notice: Callable[[Message], None]) -> None:
        self._loop, self._log, self._on_notice = tree.loop, log, on_notice
        ours, theirs = socket.socketpair()
        command = python_calling("faultlab.harness.relay.main", "main", "-I", "-S")
        with theirs, log.open("wb") as errors:
            self._process = subprocess.Popen(
                [*command, str(os.getpid()), str(tree.pid)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
                cwd="/",
                env=self._loop.clock.environment(dict(os.environ)),
            )
        self._loop.clock.include(self._process.pid)
        self.pid = self._process.pid
        ours.settimeout(_ANSWER_S)
        self._wire = Wire(ours)
        self._loop.watch(ours.fileno(), self._on_readable)

    def order(self, order: str, /, **fields: Any) -> Message:
        """Send an order, and return its answer once all earlier notices have been passed on."""
        try:
            self._wire.send(order=order, **fields)
        except OSError:
            raise self._failure("died") from None
        while not (answers := self._read()):
            pass
        return answers[0]

    def close(self) -> None:
        self._loop.unwatch(self._wire.fileno())
        self._wire.close()
        self._loop.clock.exclude(self._process.pid)
        self._process.kill()
        self._process.wait()

    def _on_readable(self) -> None:
        """Read notices, unless an order earlier in this turn of the loop has already read them."""
        if linux.is_readable(self._wire.fileno()):
            self._read()

    def _read(self) -> list[Message]:
        try:
            messages = self._wire.read()
        except EOFError:
            raise self._failure("died") from None
        except TimeoutError:
            raise self._failure(f"gave no answer in {_ANSWER_S:g} s") from None
        for message in messages:
            if "notice" in message:
                self._on_notice(message)
        return [message["answer"] for message in messages if "answer" in message]

    def _failure(self, what: str) -> HarnessError:
        return HarnessError(f"the network relay {what}\n{self._log.read_text(errors='replace')}".strip())
