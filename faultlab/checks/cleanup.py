"""cleanup: a rank left while a group was alive or it still held a store."""

from __future__ import annotations

from collections import Counter

from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.analysis.signature import scrubbed
from faultlab.findings import Finding
from faultlab.grouping import grouped
from faultlab.history.model import Census, Leaving, Process
from faultlab.wording import at, counted, describe_ranks, listed

_FORCED = "faultlab.recovery.forced_exit(code) deletes every group and the store before it exits."
_ORDINARY = (
    "A group's threads can abort the process while Python shuts down. "
    "Call destroy_process_group() before the program ends, or leave by faultlab.recovery.forced_exit."
)
_PINNED = (
    "destroy_process_group() was called, but a group lives for as long as anything refers to it. "
    "Drop those references first, or leave by faultlab.recovery.forced_exit, which does not depend on them."
)


def check(facts: LaunchFacts) -> Results:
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
