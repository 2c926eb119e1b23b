"""Finds the network faults that fired but affected no traffic, which makes a run invalid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from faultlab.harness.network.relay.rules import STORE, Peer
from faultlab.harness.processes.child import Child
from faultlab.protocol.plan import FaultPlan


class FaultEffects:
    def __init__(self) -> None:
        self._rules: list[tuple[FaultPlan, Child]] = []
        self._met: defaultdict[tuple[int, Child], set[Peer]] = defaultdict(set)
        self._missed: dict[tuple[Child, bool], str] = {}  # by process, and whether it is the store's link

    def add(self, fault: FaultPlan, child: Child) -> int:
        self._rules.append((fault, child))
        return len(self._rules) - 1

    def note_met(self, fault: int, child: Child, peer: Peer) -> None:
        self._met[fault, child].add(peer)

    def note_missed(self, child: Child, store: bool, why: str) -> None:
        self._missed.setdefault((child, store), why)

    def doubts(self, budgets: dict[int, int]) -> Iterator[str]:
        """`budgets` holds the bytes left to each rule that is still letting them through."""
        alike: defaultdict[tuple[int, int | None], list[int]] = defaultdict(list)
        for rule, (fault, child) in enumerate(self._rules):
            # Of all ranks, one may host the store, or find its links reset by another's firing.
            alike[fault.index, None if fault.ranks == "all" else child.rank].append(rule)
        for rules in alike.values():
            fault, children = self._rules[rules[0]][0], list(dict.fromkeys(self._rules[r][1] for r in rules))
            trouble = self._bypassed(fault, children) or self._unmet(fault, children)
            if not trouble and all(budgets.get(rule) for rule in rules):
                passed = (fault.link_bytes or 0) - min(budgets[rule] for rule in rules)
                trouble = f"was to let {fault.link_bytes} bytes through first, but only {passed} came"
            if trouble:
                whom = "all ranks" if fault.ranks == "all" else children[0].name
                yield f"the {fault.do} on {whom} {trouble}"

    def _bypassed(self, fault: FaultPlan, children: list[Child]) -> str | None:
        peers = fault.options["peers"]
        for (child, store), why in self._missed.items():
            if store and fault.cuts_store and child in children:
                return f"could not intercept the traffic between {child.name} and its store: {why}"
            is_involved = child in children or peers is None or child.rank in peers
            if not store and fault.cuts_peers and is_involved:
                return f"could not intercept the traffic between {child.name} and its peers: {why}"
        return None

    def _unmet(self, fault: FaultPlan, children: list[Child]) -> str | None:
        met = {peer for child in children for peer in self._met[fault.index, child]}
        own = {child.rank for child in children}
        unmet = [peer for peer in fault.options["peers"] or () if peer not in met and {peer} != own]
        if met and not unmet:
            return None
        names = " or ".join("a TCPStore in another process" if p == STORE else f"rank {p}" for p in unmet)
        said = f"had no link to act on: there was no connection to {names or 'another rank'} while it lasted"
        if STORE in unmet and any(child.hosts for child in children):
            return f"{said}; the rank hosts the store itself, so use `store: external`"
        return said
