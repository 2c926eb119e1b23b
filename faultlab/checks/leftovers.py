"""The three checks on what a rank leaves behind when it ends.

- `cleanup`: a rank left while a group was alive or while it still held a store.
- `leak`: a process outlived its rank or launcher, or a store's file was left behind.
- `dump`: a rank ended without a whole flight-recorder dump.
"""

from __future__ import annotations

from collections import Counter

from faultlab.checks.analysis.endings import scrubbed
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.findings import Finding, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Leak, Process
from faultlab.protocol.events import Census, Leaving, Store
from faultlab.wording import at, clipped, counted, describe_ranks, limit, listed

_FORCED_EXIT_HINT = "faultlab.recovery.forced_exit(code) deletes every group and the store before it exits."
_ORDINARY_EXIT_HINT = (
    "A group's threads can abort the process while Python shuts down. "
    "Call destroy_process_group() before the program ends, or leave by faultlab.recovery.forced_exit."
)
_PINNED_HINT = (
    "destroy_process_group() was called, but a group lives for as long as anything refers to it. "
    "Drop those references first, or leave by faultlab.recovery.forced_exit, which does not depend on them."
)


def check_cleanup(facts: LaunchFacts) -> Results:
    always = facts.expect.cleanup == "always"
    judged = ("forced", "ordinary") if always else ("forced",)
    left = [(p, p.leaving) for p in facts.launch.ranks if p.leaving and p.leaving.how in judged]
    if always and not left:
        message = "`cleanup: always` had nothing to check: no rank was seen to leave by itself"
        yield Untested("nothing-to-check", message)
    unclean = [(process, leaving) for process, leaving in left if leaving.alive]
    for alike in grouped(unclean, lambda pair: (_leaving_kind(pair[1]), pair[1].site)):
        yield _cleanup_finding(facts, alike)
    if unseen := [process for process in facts.launch.ranks if _exited_unseen_in_a_group(process)]:
        yield facts.finding(
            "cleanup",
            f"{describe_ranks(unseen)} exited from native code with the default group not destroyed",
            t=min(map(facts.gone_at, unseen)),
            processes=unseen,
            culprits=unseen,
            kind="native exit",
            code="exit-without-cleanup",
            hint=_FORCED_EXIT_HINT,
        )


def _exited_unseen_in_a_group(process: Process) -> bool:
    end = process.exit
    if process.leaving or end is None or end.code is None or end.ended_as:
        return False
    joined = any(call.op == "init" and call.done is not None for call in process.calls)
    return joined and not _destroyed_all(process)


def _leaving_kind(leaving: Leaving) -> str:
    return scrubbed(leaving.via or leaving.how)


def _cleanup_finding(facts: LaunchFacts, unclean: list[tuple[Process, Leaving]]) -> Finding:
    processes = [process for process, _ in unclean]
    first, leaving = min(unclean, key=lambda pair: pair[1].t)
    forced = leaving.how == "forced"
    how = f"left by {leaving.via or 'force'}{at(leaving.site)}" if forced else "ended"
    exit_hint = _FORCED_EXIT_HINT if forced else _ORDINARY_EXIT_HINT
    holders = dict.fromkeys(holder for _, other in unclean for holder in other.alive.holders)
    return facts.finding(
        "cleanup",
        f"{describe_ranks(processes)} {how} with {_describe_alive(leaving.alive)} still alive",
        t=leaving.t,
        processes=processes,
        culprits=processes,
        site=leaving.site,
        kind=_leaving_kind(leaving),
        code="exit-without-cleanup",
        detail=[f"held by {holder}" for holder in holders],
        hint=_PINNED_HINT if _destroyed_all(first) and holders else exit_hint,
    )


def _destroyed_all(process: Process) -> bool:
    """Return whether the process destroyed its last default group. Destroying a subgroup does not count."""
    for call in reversed(process.calls):
        if call.op == "init":
            break
        members = call.group.members.values() if call.op == "destroy" and call.group else ()
        of_subgroup = any(member.call and member.call.op == "new_group" for member in members)
        if call.op == "destroy" and call.done is not None and not of_subgroup:
            return True
    return False


def _describe_alive(census: Census) -> str:
    parts = [name if count == 1 else f"{count} x {name}" for name, count in Counter(census.threads).items()]
    evidence = [f"threads {', '.join(parts)}"] if parts else []
    if census.sockets:
        evidence.append(counted(census.sockets, "socket"))
    is_group = any("tcpstore" not in name for name in census.threads) or not census.stores
    group = [f"a process group ({'; '.join(evidence)})"] if is_group else []
    return listed([*group, *census.stores])


_ORPHAN_HINT = "A child does not die with its parent unless it asks to, as with prctl(PR_SET_PDEATHSIG)."
_NO_WORLD_SIZE_HINT = "A FileStore that is given no world size never removes its file."
_RACE_HINT = (
    "Every rank released the store, but when two do so at the same moment, torch can leave the file. "
    "Remove it after the job, or give each launch a file of its own."
)


def check_leak(facts: LaunchFacts) -> Results:
    for leaks in grouped(facts.launch.leaks, _leak_kind):
        yield _leaked_processes(facts, leaks)
    files = facts.launch.store_files
    if facts.expect.store_removed and not files:
        message = "store_removed had nothing to check: no FileStore was created; set `store: file`"
        yield Untested("nothing-to-check", message)
    abrupt = any(map(_died_abruptly, facts.launch.ranks))
    for path, is_left in files.items():
        if is_left and (facts.expect.store_removed or not (abrupt or _released_by_all(facts, path))):
            yield _leaked_file(facts, path)


def _leak_kind(leak: Leak) -> str:
    role = leak.process.role if leak.process else "child"
    return f"{role} of {leak.owner.role if leak.owner else 'launch'}"


def _leaked_processes(facts: LaunchFacts, leaks: list[Leak]) -> Finding:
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
        code="leaked-process",
        detail=[f"pid {leak.pid}: {clipped(leak.command)}" for leak in leaks],
        hint=_ORPHAN_HINT if killed else None,
    )


def _died_abruptly(process: Process) -> bool:
    """Return whether the process ended with no chance to release its store."""
    end, leaving = process.exit, process.leaving
    if end is None or end.signal or end.ended_as or leaving is None:
        return True
    return leaving.how != "ordinary" and bool(leaving.alive)


def _opened(facts: LaunchFacts, path: str) -> list[tuple[Process, Store]]:
    return [(p, store) for p in facts.launch.processes for store in p.stores if store.address == path]


def _released_by_all(facts: LaunchFacts, path: str) -> bool:
    """Return whether every user released a store, so that only a race in torch can have kept its file.

    A FileStore's destructor updates two counters in two steps, and removes the file if it was last at both.
    """
    opened = _opened(facts, path)
    return bool(opened) and all(
        0 < (store.world_size or 0) <= len(opened) and process.leaving and not process.leaving.alive.stores
        for process, store in opened
    )


def _leaked_file(facts: LaunchFacts, path: str) -> Finding:
    opened = _opened(facts, path)
    users = [process for process, _ in opened]
    holders = [p for p in users if p.leaving and p.leaving.alive.stores]
    owners = [process for process in users if _died_abruptly(process)] or holders
    cause = f"{describe_ranks(owners)} never released the store; " if owners else ""
    uncounted = any((store.world_size or -1) < 0 for _, store in opened)
    return facts.finding(
        "leak",
        f"{cause}the FileStore's file {path} was left behind",
        processes=users,
        culprits=owners or users,
        kind="store file",
        code="leaked-store-file",
        hint=_NO_WORLD_SIZE_HINT if uncounted else _RACE_HINT if _released_by_all(facts, path) else None,
        may_follow=True,
    )


_BAD_DUMPS = {
    "missing": "no flight-recorder dump",
    "torn": "only a torn flight-recorder dump",
    "stale": "only a flight-recorder dump from before this launch",
}


def check_dump(facts: LaunchFacts) -> Results:
    asked = [process for process in facts.ranks if facts.ran_as_written and facts.asked[process].dump]
    if unseen := [process for process in asked if process.dump is None]:
        yield Untested("not-observed", f"the dump of {describe_ranks(unseen)} was not looked for")
    bad = {process: process.dump for process in asked if process.dump and process.dump.state != "whole"}
    for processes in grouped(bad, lambda process: bad[process].state):
        dump = bad[processes[0]]
        others = " and the like" if any(bad[process].path != dump.path for process in processes) else ""
        yield facts.finding(
            "dump",
            f"{describe_ranks(processes)} ended with {_BAD_DUMPS[dump.state]} at {dump.path}{others}",
            t=min(map(facts.gone_at, processes)),
            processes=processes,
            culprits=processes,
            kind=dump.state,
            code="missing-dump",
            may_follow=True,
        )
