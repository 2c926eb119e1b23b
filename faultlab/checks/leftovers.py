"""cleanup: a rank left while a group was alive or it still held a store.

leak: a process outlived its rank or launcher, or a store's file was left behind.

dump: a rank ended without a whole flight-recorder dump.
"""

from __future__ import annotations

from collections import Counter

from faultlab.checks.analysis.endings import scrubbed
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Census, Leak, Leaving, Process, Store
from faultlab.wording import at, clipped, counted, describe_ranks, limit, listed

_FORCED = "faultlab.recovery.forced_exit(code) deletes every group and the store before it exits."
_ORDINARY = (
    "A group's threads can abort the process while Python shuts down. "
    "Call destroy_process_group() before the program ends, or leave by faultlab.recovery.forced_exit."
)
_PINNED = (
    "destroy_process_group() was called, but a group lives for as long as anything refers to it. "
    "Drop those references first, or leave by faultlab.recovery.forced_exit, which does not depend on them."
)


def check_cleanup(facts: LaunchFacts) -> Results:
    always = facts.expect.cleanup == "always"
    judged = ("forced", "ordinary") if always else ("forced",)
    left = [(p, p.leaving) for p in facts.launch.ranks if p.leaving and p.leaving.how in judged]
    if always and not left:
        yield "`cleanup: always` had nothing to check: no rank was seen to leave by itself"
    unclean = [(process, leaving) for process, leaving in left if leaving.alive]
    for alike in grouped(unclean, lambda one: (_kind(one[1]), one[1].site)):
        yield _finding(facts, alike)
    if unseen := [process for process in facts.launch.ranks if _exited_unseen_in_a_group(process)]:
        yield facts.finding(
            "cleanup",
            f"{describe_ranks(unseen)} exited from native code with the default group not destroyed",
            t=min(map(facts.gone_at, unseen)),
            processes=unseen,
            culprits=unseen,
            kind="native exit",
            hint=_FORCED,
        )


def _exited_unseen_in_a_group(process: Process) -> bool:
    end = process.exit
    if process.leaving or end is None or end.code is None or end.ended_as:
        return False
    joined = any(call.op == "init" and call.done is not None for call in process.calls)
    return joined and not _destroyed_all(process)


def _kind(leaving: Leaving) -> str:
    return scrubbed(leaving.via or leaving.how)


def _finding(facts: LaunchFacts, unclean: list[tuple[Process, Leaving]]) -> Finding:
    processes = [process for process, _ in unclean]
    first, leaving = min(unclean, key=lambda one: one[1].t)
    forced = leaving.how == "forced"
    how = f"left by {leaving.via or 'force'}{at(leaving.site)}" if forced else "ended"
    holders = dict.fromkeys(holder for _, one in unclean for holder in one.alive.holders)
    return facts.finding(
        "cleanup",
        f"{describe_ranks(processes)} {how} with {_alive(leaving.alive)} still alive",
        t=leaving.t,
        processes=processes,
        culprits=processes,
        site=leaving.site,
        kind=_kind(leaving),
        detail=[f"held by {holder}" for holder in holders],
        hint=_PINNED if _destroyed_all(first) and holders else _FORCED if forced else _ORDINARY,
    )


def _destroyed_all(process: Process) -> bool:
    """Destroying a subgroup does not count, nor does destroying a default group that was then replaced."""
    for call in reversed(process.calls):
        if call.op == "init":
            break
        members = call.group.members.values() if call.op == "destroy" and call.group else ()
        of_subgroup = any(member.call and member.call.op == "new_group" for member in members)
        if call.op == "destroy" and call.done is not None and not of_subgroup:
            return True
    return False


def _alive(census: Census) -> str:
    parts = [name if count == 1 else f"{count} x {name}" for name, count in Counter(census.threads).items()]
    evidence = [f"threads {', '.join(parts)}"] if parts else []
    if census.sockets:
        evidence.append(counted(census.sockets, "socket"))
    is_group = any("tcpstore" not in name for name in census.threads) or not census.stores
    group = [f"a process group ({'; '.join(evidence)})"] if is_group else []
    return listed([*group, *census.stores])


_ORPHANS = "A child does not die with its parent unless it asks to, as with prctl(PR_SET_PDEATHSIG)."
_UNCOUNTED = "A FileStore that is given no world size never removes its file."
_RACED = (
    "Every rank released the store, but when two do so at the same moment, torch can leave the file. "
    "Remove it after the job, or give each launch a file of its own."
)


def check_leak(facts: LaunchFacts) -> Results:
    for leaks in grouped(facts.launch.leaks, _leak_kind):
        yield _processes(facts, leaks)
    files = facts.launch.store_files
    if facts.expect.store_removed and not files:
        yield "store_removed had nothing to check: no FileStore was created; set `store: file`"
    abrupt = any(map(_died_abruptly, facts.launch.ranks))
    for path in (path for path, left in files.items() if left):
        if facts.expect.store_removed or not (abrupt or _released_by_all(facts, path)):
            yield _file(facts, path)


def _leak_kind(leak: Leak) -> str:
    return (
        f"{leak.process.role if leak.process else 'child'} of {leak.owner.role if leak.owner else 'launch'}"
    )


def _processes(facts: LaunchFacts, leaks: list[Leak]) -> Finding:
    owners = [leak.owner for leak in leaks if leak.owner]
    orphans = [leak.process for leak in leaks if leak.process]
    who = describe_ranks(orphans) or ("a process" if len(leaks) == 1 else f"{len(leaks)} processes")
    whom = describe_ranks(owners) or "the launch"
    killed = any(owner.exit and owner.exit.signal for owner in owners)
    return facts.finding(
        "leak",
        f"{who} outlived {whom} by more than {limit(facts.expect.leak_grace)}",
        t=min((owner.exit.t for owner in owners if owner.exit), default=leaks[0].t),
        processes=orphans or owners,
        culprits=owners,
        kind=_leak_kind(leaks[0]),
        detail=[f"pid {leak.pid}: {clipped(leak.command)}" for leak in leaks],
        hint=_ORPHANS if killed else None,
    )


def _died_abruptly(process: Process) -> bool:
    """With no chance to release its store."""
    end, leaving = process.exit, process.leaving
    if end is None or end.signal or end.ended_as or leaving is None:
        return True
    return leaving.how != "ordinary" and bool(leaving.alive)


def _opened(facts: LaunchFacts, path: str) -> list[tuple[Process, Store]]:
    return [(p, store) for p in facts.launch.processes for store in p.stores if store.address == path]


def _released_by_all(facts: LaunchFacts, path: str) -> bool:
    """Then the program has done its part, and only a race in torch can have kept the file.

    A FileStore's destructor updates two counters in two steps, and removes the file if it was last at both.
    """
    opened = _opened(facts, path)
    return bool(opened) and all(
        0 < (store.world_size or 0) <= len(opened) and process.leaving and not process.leaving.alive.stores
        for process, store in opened
    )


def _file(facts: LaunchFacts, path: str) -> Finding:
    opened = _opened(facts, path)
    users = [process for process, _ in opened]
    holders = [p for p in users if p.leaving and p.leaving.alive.stores]
    owners = [process for process in users if _died_abruptly(process)] or holders
    cause = f"{describe_ranks(owners)} never released the store; " if owners else ""
    uncounted = any((store.world_size or -1) < 0 for _, store in opened)
    return facts.finding(
        "leak",
        f"{cause}the FileStore's file {path} was left behind",
        t=facts.launch.end,
        processes=users,
        culprits=owners or users,
        kind="store file",
        hint=_UNCOUNTED if uncounted else _RACED if _released_by_all(facts, path) else None,
        may_follow=True,
    )


_LACKS = {
    "missing": "no flight-recorder dump",
    "torn": "only a torn flight-recorder dump",
    "stale": "only a flight-recorder dump from before this launch",
}


def check_dump(facts: LaunchFacts) -> Results:
    asked = [process for process in facts.ranks if facts.ran_as_written and facts.asked[process].dump]
    if unseen := [process for process in asked if process.dump is None]:
        yield f"the dump of {describe_ranks(unseen)} was not looked for"
    bad = [(process, process.dump) for process in asked if process.dump and process.dump.state != "whole"]
    for alike in grouped(bad, lambda one: one[1].state):
        processes, dump = [process for process, _ in alike], alike[0][1]
        paths = (
            dump.path if all(other.path == dump.path for _, other in alike) else f"{dump.path} and the like"
        )
        yield facts.finding(
            "dump",
            f"{describe_ranks(processes)} ended with {_LACKS[dump.state]} at {paths}",
            t=min(map(facts.gone_at, processes)),
            processes=processes,
            culprits=processes,
            kind=dump.state,
            may_follow=True,
        )
