"""Finds the processes that one call was waiting for at a given moment.

These are the edges of the wait-for graph that `blame` follows. Each kind of call has its own rule, which
tries the possible explanations from the most to the least certain: a peer that is absent or stopped, a broken
link, a peer that dropped out. `stale_read` covers the case in which a rendezvous waits for nobody, because it
read an address that a dead process left in the store.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.checks.analysis.order import completed, failed_wait
from faultlab.history.model import Call, Firing, Link, Process, Wait
from faultlab.protocol.points import COLLECTIVES, CREATIONS, OPERATIONS


class Blocker(NamedTuple):
    process: Process
    link: Firing | None = None  # set if the process is to blame only because a network fault cut it off


def blockers(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    """Return the processes that a call was waiting for at time `t`, as far as the history says."""
    if call.left_out:
        return []
    if call.op in OPERATIONS:
        return _operation_blockers(facts, call, t)
    if call.op in (*CREATIONS, "connect"):
        return _creation_blockers(facts, call, t)
    if call.op == "destroy":
        return _destroy_blockers(facts, call, t)
    return _store_blockers(facts, call, t) if call.op.startswith("store.") else []


def is_gone(process: Process, t: float) -> bool:
    """Return whether a process had left by `t`. Peers can notice that a moment before the harness does."""
    return any(end and end.t <= t for end in (process.leaving, process.exit))


def _is_gone_or_stopped(facts: LaunchFacts, process: Process, t: float) -> bool:
    return is_gone(process, t) or _is_stopped_by_fault(facts, process, t)


def _is_stopped_by_fault(facts: LaunchFacts, process: Process, t: float) -> bool:
    """Return whether a fault was holding the process at time `t`, or had ended it."""
    if facts.stop_at(process, t):
        return True
    hits = [firing for firing in facts.hits(process, t) if facts.fault(firing).makes_victim]
    return bool(hits) and (is_gone(process, t) or not process.calls or process.calls[-1].t < hits[-1].t)


def _blame(processes: Iterable[Process]) -> list[Blocker]:
    return [Blocker(process) for process in processes]


def _likeliest(facts: LaunchFacts, candidates: list[Process], t: float) -> list[Blocker]:
    """Choose whom to blame among several processes, any one of which could have ended a wait."""
    faulted = [process for process in candidates if _is_stopped_by_fault(facts, process, t)]
    return _blame(faulted or [process for process in candidates if not is_gone(process, t)] or candidates)


def _operation_blockers(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    peers = facts.order.peers(call)
    if call.op == "recv" and call.detail.get("peer") is None:
        return _bad_links(facts, [call.process, *peers], t) or _likeliest(facts, peers, t)
    counterparts = {peer: facts.order.counterpart(call, peer, t) for peer in peers}
    unfinished = [other for other in counterparts.values() if other and not _had_succeeded(other, t)]
    absent = [peer for peer, other in counterparts.items() if other is None]
    faulted = [other.process for other in unfinished if _is_stopped_by_fault(facts, other.process, t)]
    if not (absent or faulted) and (elsewhere := _in_other_operations(call, unfinished)) is not None:
        return elsewhere
    return (
        _blame(absent + faulted)
        or _bad_links(facts, [call.process, *peers], t)
        or _dropped_out(unfinished, t)
        or _blame(peer for peer in peers if _is_stopped_by_fault(facts, peer, t))
        or _bad_links(facts, [call.process, *peers], t, states=("slow",))
    )


def _in_other_operations(call: Call, counterparts: list[Call]) -> list[Blocker] | None:
    """Return the blockers if members issued different collectives at one position, and otherwise None.

    A majority waits for the rest, and sides of equal size wait for each other.
    """
    sides = Counter(other.op for other in [call, *counterparts])
    if len(sides) == 1 or call.op not in COLLECTIVES:
        return None
    outvoted = sides[call.op] < max(sides.values())
    return [] if outvoted else _blame(other.process for other in counterparts if other.op != call.op)


def _had_succeeded(call: Call, t: float) -> bool:
    return call.done is not None and call.done <= t and not failed_wait(call)


def _dropped_out(unfinished: list[Call], t: float) -> list[Blocker]:
    """Return the first peer to fail or die in an operation. The others failed as a result."""
    ends = {}
    for call in unfinished:
        failed, end = failed_wait(call), call.process.exit
        ends[call.process] = failed.end if failed and failed.end is not None else end.t if end else inf
    dead = [call.process for call in unfinished if call.done is None and ends[call.process] < inf]
    first = min(ends, key=ends.__getitem__, default=None)
    if first and ends[first] < t:
        return [Blocker(first)]
    # A crash reaches the peers before the harness hears of it.
    crashed = [process for process in dead if process.exit and not process.exit.ended_as]
    return [Blocker(crashed[0])] if crashed else []


def _bad_links(
    facts: LaunchFacts,
    ends: list[Process],
    t: float,
    *,
    store: bool = False,
    states: tuple[str, ...] = ("partitioned", "reset"),
) -> list[Blocker]:
    """Return the targets of the network faults that had put a link among `ends` into one of `states`."""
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


def _creation_blockers(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    opened = next((store.address for store in call.process.stores), None)
    address = call.group.store if call.group else call.detail.get("store", opened)
    if found := _host_blockers(facts, call.process, address, t):
        return found
    if call.group is None:
        peers = _by_number(facts, call.process, range(call.process.world_size or 0), t)
        return _blame(
            peer
            for peer in peers
            if _is_gone_or_stopped(facts, peer, t) or not _was_in_same_call(peer, call, t)
        )
    joined = {index: member for index, member in call.group.members.items() if member.t <= t}
    ranks = next(member.ranks for member in call.group.members.values() if member.process is call.process)
    later = [member.process for member in call.group.members.values() if member.t > t]
    never = [rank for index, rank in enumerate(ranks) if index not in call.group.members]
    others = [member.process for member in joined.values() if member.process is not call.process]
    faulted = [process for process in others if _is_stopped_by_fault(facts, process, t)]
    return (
        _blame(later + _by_number(facts, call.process, never, t) + faulted)
        or _bad_links(facts, [call.process, *others], t)
        or _blame(process for process in others if is_gone(process, t))
        or _blame(m.process for m in joined.values() if m.process in others and _has_retried(m.call, t))
    )


def _has_retried(creation: Call | None, t: float) -> bool:
    """Return whether the process that made this call had given it up for another init by time `t`."""
    later = (call for call in creation.process.calls if creation.t < call.t <= t) if creation else ()
    return any(call.op == "init" for call in later)


def _was_in_same_call(peer: Process, call: Call, t: float) -> bool:
    """Return whether a peer was in a call of the same kind at some time between this call and `t`."""
    return any(
        other.op == call.op
        and not other.left_out
        and other.t <= t
        and (other.done is None or other.done >= call.t)
        for other in peer.calls
    )


def _by_number(facts: LaunchFacts, caller: Process, ranks: Iterable[int], t: float) -> list[Process]:
    """Return the processes that had these rank numbers at time `t`.

    Replica groups reuse rank numbers, so the ranks of the caller's own launcher are preferred.
    """
    known = (p for p in facts.launch.ranks if p.started <= t or p.attempt == caller.attempt)
    by_rank = {p.rank: p for p in sorted(known, key=lambda p: (p.launcher == caller.launcher, p.started))}
    return [by_rank[rank] for rank in ranks if by_rank.get(rank, caller) is not caller]


def _destroy_blockers(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    """Return the blockers of the last operation in flight, or else the peers that NCCL waits for."""
    in_flight = (
        other
        for other in reversed(call.process.calls)
        if other.op in OPERATIONS and other.t <= t and (other.done is None or other.done > t)
    )
    if last := next(in_flight, None):
        return blockers(facts, last, t)
    # A peer that is still at work is usually waiting for this rank, which is then the one to blame.
    members = call.group.members.values() if call.group and call.group.is_queued else ()
    peers = (member.process for member in members if member.process is not call.process)
    return _blame(peer for peer in peers if facts.stop_at(peer, t))


def store_host(facts: LaunchFacts, address: str | None, t: float) -> Process | None:
    opened = [
        (store.t, process.id, process)
        for process in facts.launch.processes
        for store in process.stores
        if store.hosted and store.address == address and store.t <= t
    ]
    return max(opened)[2] if opened else None


def _host_blockers(facts: LaunchFacts, client: Process, address: str | None, t: float) -> list[Blocker]:
    host = store_host(facts, address, t)
    if host is None or host is client:
        return []
    # The server is a native thread, which keeps running during a hang or a delay.
    stop = facts.stop_at(host, t)
    down = facts.fault(stop).effect.freezes if stop else _is_gone_or_stopped(facts, host, t)
    return [Blocker(host)] if down else _bad_links(facts, [client, host], t, store=True)


def _store_blockers(facts: LaunchFacts, call: Call, t: float) -> list[Blocker]:
    address = call.detail.get("store")
    if found := _host_blockers(facts, call.process, address, t):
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
    return _blame(writers - readers) or _likeliest(facts, [p for p in clients if p not in readers], t)


class StaleRead(NamedTuple):
    reader: Process
    key: str
    writer: Process | None  # None if the key is from an earlier launch


def stale_read(facts: LaunchFacts, wait: Wait) -> StaleRead | None:
    """Find an address that an earlier attempt or launch left in the store, and that a rendezvous read.

    This returns the first such read by any member of the group that `wait` is creating.
    """
    creation = wait.call.parent or wait.call
    if creation.op not in CREATIONS or creation.group is None:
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
            is_stale = (writer.exit and writer.exit.t < call.process.started) if writer else inherited
            if is_stale:
                return StaleRead(call.process, keys[0], writer)
    return None


def _took_effect(call: Call) -> float:
    return call.done if call.op == "store.get" and call.done is not None else call.t
