"""leak: a process outlived its rank or launcher, or a store's file was left behind."""

from __future__ import annotations

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Leak, Process, Store
from faultlab.wording import clipped, describe_ranks, limit

_ORPHANS = "A child does not die with its parent unless it asks to, as with prctl(PR_SET_PDEATHSIG)."
_UNCOUNTED = "A FileStore that is given no world size never removes its file."
_RACED = (
    "Every rank released the store, but when two do so at the same moment, torch can leave the file. "
    "Remove it after the job, or give each launch a file of its own."
)


def check(facts: LaunchFacts) -> Results:
    for leaks in grouped(facts.launch.leaks, _kind):
        yield _processes(facts, leaks)
    files = facts.launch.store_files
    if facts.expect.store_removed and not files:
        yield "store_removed had nothing to check: no FileStore was created; set `store: file`"
    abrupt = any(map(_died_abruptly, facts.launch.ranks))
    for path in (path for path, left in files.items() if left):
        if facts.expect.store_removed or not (abrupt or _released_by_all(facts, path)):
            yield _file(facts, path)


def _kind(leak: Leak) -> str:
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
        kind=_kind(leaks[0]),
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
