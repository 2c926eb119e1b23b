"""Whom one call is waiting for at a given moment.

Finds a rendezvous that read an address which an earlier attempt or launch had left in the store.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.analysis.order import completed, failed_wait
from faultlab.history.model import Call, Firing, Link, Process, Wait
from faultlab.protocol.points import COLLECTIVES, OPERATIONS


class Blocker(NamedTuple):
    process: Process
    link: Firing | None = None  # set if the process is to blame only as the place of a network fault


def blockers(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    """Empty if the history does not say."""
    if call.left_out:
        return []
    if call.op in OPERATIONS:
        return _of_operation(facts, call, t)
    if call.op in ("init", "new_group", "connect"):
        return _of_creation(facts, call, t)
    if call.op == "destroy":
        return _of_destroy(facts, call, t)
    return _of_store(facts, call, t) if call.op.startswith("store.") else []


def is_gone(process: Process, t: float) -> bool:
    """Peers can notice the end of a process a moment before the harness does."""
    return any(end and end.t <= t for end in (process.leaving, process.exit))


def _is_out(facts: LaunchFacts, process: Process, t: float) -> bool:
    return is_gone(process, t) or _is_stopped_by_fault(facts, process, t)


def _is_stopped_by_fault(facts: LaunchFacts, process: Process, t: float) -> bool:
    """A fault holds the process, or has ended it."""
    if facts.stop_at(process, t):
        return True
    hits = [firing for firing in facts.hits(process, t) if facts.fault(firing).makes_victim]
    return bool(hits) and (is_gone(process, t) or not process.calls or process.calls[-1].t < hits[-1].t)


def _each(processes: Iterable[Process]) -> list[Blocker]:
    return [Blocker(process) for process in processes]


def _likeliest(facts: LaunchFacts, candidates: list[Process], t: float) -> list[Blocker]:
    """Of several processes, any one of which could have ended a wait."""
    faulted = [process for process in candidates if _is_stopped_by_fault(facts, process, t)]
    return _each(faulted or [process for process in candidates if not is_gone(process, t)] or candidates)


def _of_operation(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    peers = facts.order.peers(call)
    if call.op == "recv" and call.detail.get("peer") is None:
        return _bad_links(facts, [call.process, *peers], t) or _likeliest(facts, peers, t)
    halves = {peer: facts.order.counterpart(call, peer, t) for peer in peers}
    unfinished = [half for half in halves.values() if half and not _is_through(half, t)]
    absent = [peer for peer, half in halves.items() if half is None]
    faulted = [half.process for half in unfinished if _is_stopped_by_fault(facts, half.process, t)]
    if not (absent or faulted) and (elsewhere := _in_other_operations(call, unfinished)) is not None:
        return elsewhere
    return (
        _each(absent + faulted)
        or _bad_links(facts, [call.process, *peers], t)
        or _dropped_out(unfinished, t)
        or _each(peer for peer in peers if _is_stopped_by_fault(facts, peer, t))
        or _bad_links(facts, [call.process, *peers], t, states=("slow",))
    )


def _in_other_operations(call: Call, halves: list[Call]) -> list[Blocker] | None:
    """None unless operations collide. A majority waits for the rest; equal sides wait for each other."""
    sides = Counter(half.op for half in [call, *halves])
    if len(sides) == 1 or call.op not in COLLECTIVES:
        return None
    outvoted = sides[call.op] < max(sides.values())
    return [] if outvoted else _each(half.process for half in halves if half.op != call.op)


def _is_through(call: Call, t: float) -> bool:
    return call.done is not None and call.done <= t and not failed_wait(call)


def _dropped_out(unfinished: list[Call], t: float) -> list[Blocker]:
    """The first peer to fail or die in an operation. The others failed as a result."""
    ends = {}
    for call in unfinished:
        failed, end = failed_wait(call), call.process.exit
        ends[call.process] = failed.end if failed and failed.end is not None else end.t if end else inf
    dead = [call.process for call in unfinished if call.done is None and ends[call.process] < inf]
    first = min(ends, key=ends.__getitem__, default=None)
    if first and ends[first] < t:
        return [Blocker(first)]
    # A crash reaches the peers before the harness hears of it.
    return _each(process for process in dead if process.exit and not process.exit.ended_as)[:1]


def _bad_links(
    facts: LaunchFacts,
    ends: list[Process],
    t: float,
    *,
    store: bool = False,
    states: tuple[str, ...] = ("partitioned", "reset"),
) -> list[Blocker]:
    among = set(ends)
    latest: dict[tuple[Process, Process, int], Link] = {}
    for link in facts.launch.links:
        if link.t <= t and link.store == store and link.source in among and link.target in among:
            latest[link.source, link.target, link.fault] = link
    bad = {
        (link.fault, end)
        for link in latest.values()
        if link.state in states
        for end in (link.source, link.target)
    }
    if not bad:
        return []
    return [
        Blocker(target, firing)
        for firing in facts.launch.firings
        for target in firing.targets or [firing.process]
        if (firing.index, target) in bad
    ]


def _of_creation(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    opened = next((store.address for store in call.process.stores), None)
    address = call.group.store if call.group else call.detail.get("store", opened)
    if found := _of_host(facts, call.process, address, t):
        return found
    if call.group is None:
        peers = _by_number(facts, call.process, range(call.process.world_size or 0), t)
        return _each(peer for peer in peers if _is_out(facts, peer, t) or not _is_in(peer, call, t))
    joined = {index: member for index, member in call.group.members.items() if member.t <= t}
    ranks = next(member.ranks for member in call.group.members.values() if member.process is call.process)
    later = [member.process for member in call.group.members.values() if member.t > t]
    never = [rank for index, rank in enumerate(ranks) if index not in call.group.members]
    others = [member.process for member in joined.values() if member.process is not call.process]
    faulted = [process for process in others if _is_stopped_by_fault(facts, process, t)]
    return (
        _each(later + _by_number(facts, call.process, never, t) + faulted)
        or _bad_links(facts, [call.process, *others], t)
        or _each(process for process in others if is_gone(process, t))
        or _each(m.process for m in joined.values() if m.process in others and _has_retried(m.call, t))
    )


def _has_retried(creation: Call | None, t: float) -> bool:
    """Whether its process has left this group's init for another."""
    later = (call for call in creation.process.calls if creation.t < call.t <= t) if creation else ()
    return any(call.op == "init" for call in later)


def _is_in(peer: Process, call: Call, t: float) -> bool:
    """Whether a peer is, or was meanwhile, in a call of the same kind."""
    return any(
        other.op == call.op
        and not other.left_out
        and other.t <= t
        and (other.done is None or other.done >= call.t)
        for other in peer.calls
    )


def _by_number(facts: LaunchFacts, asker: Process, ranks: Iterable[int], t: float) -> list[Process]:
    """Who had these rank numbers at `t`. Replica groups reuse them, so the asker's launcher comes first."""
    known = (p for p in facts.launch.ranks if p.started <= t or p.attempt == asker.attempt)
    by_rank = {p.rank: p for p in sorted(known, key=lambda p: (p.launcher == asker.launcher, p.started))}
    return [by_rank[rank] for rank in ranks if by_rank.get(rank, asker) is not asker]


def _of_destroy(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    """It waits for the operations in flight."""
    in_flight = (
        other
        for other in reversed(call.process.calls)
        if other.op in OPERATIONS and other.t <= t and (other.done is None or other.done > t)
    )
    last = next(in_flight, None)
    return blockers(facts, last, t) if last else []


def store_host(facts: LaunchFacts, address: str | None, t: float) -> Process | None:
    opened = [
        (store.t, process.id, process)
        for process in facts.launch.processes
        for store in process.stores
        if store.hosted and store.address == address and store.t <= t
    ]
    return max(opened)[2] if opened else None


def _of_host(facts: LaunchFacts, client: Process, address: str | None, t: float) -> list[Blocker]:
    host = store_host(facts, address, t)
    if host is None or host is client:
        return []
    # The server is a native thread, which goes on through a hang or a delay.
    stop = facts.stop_at(host, t)
    down = facts.fault(stop).effect.freezes if stop else _is_out(facts, host, t)
    return [Blocker(host)] if down else _bad_links(facts, [client, host], t, store=True)


def _of_store(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    address = call.detail.get("store")
    if found := _of_host(facts, call.process, address, t):
        return found
    if call.parent:
        return blockers(facts, call.parent, t)
    if call.op not in ("store.get", "store.wait"):
        return []
    keys = set(call.detail.get("keys", ()))
    readers, writers = {call.process}, set()
    for other in facts.store_calls.get(address, ()):
        if not keys.isdisjoint(other.detail.get("keys", ())):
            if other.op in ("store.set", "store.add") and (other.left_out or other.t > t):
                writers.add(other.process)
            elif other.op in ("store.get", "store.wait") and call.t <= (other.done or inf):
                readers.add(other.process)
    clients = [
        process
        for process in facts.launch.processes
        if process.role == call.process.role and any(store.address == address for store in process.stores)
    ]
    return _each(writers - readers) or _likeliest(facts, [p for p in clients if p not in readers], t)


class StaleRead(NamedTuple):
    reader: Process
    key: str
    writer: Process | None  # None if the key is from an earlier launch


def stale_read(facts: LaunchFacts, wait: Wait) -> StaleRead | None:
    """The first such read by any member of the group that `wait` is creating."""
    creation = wait.call.parent or wait.call
    if creation.op not in ("init", "new_group") or creation.group is None:
        return None
    address = creation.group.store
    creations = {member.call for member in creation.group.members.values()}
    files = {store.address for store in wait.process.stores if store.kind == "FileStore"}
    inherited = address in files and address not in facts.launch.store_files
    writers: dict[str, Process] = {}
    for call in sorted(facts.store_calls.get(address, ()), key=_took_effect):
        keys = call.detail.get("keys", ())
        if call.op in ("store.set", "store.add") and not call.left_out:
            writers |= dict.fromkeys(keys, call.process)
        elif call.detail.get("method") == "get" and keys and call.parent in creations and completed(call):
            writer = writers.get(keys[0])
            if writer.exit and writer.exit.t < call.process.started if writer else inherited:
                return StaleRead(call.process, keys[0], writer)
    return None


def _took_effect(call: Call) -> float:
    return call.done if call.op == "store.get" and call.done is not None else call.t
