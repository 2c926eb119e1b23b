"""Whether the scenario took place as written. If it did not, nothing was proved."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator

from faultlab.history.model import Launch, Process
from faultlab.protocol.points import counts_bytes, covers
from faultlab.scenario import Fault, Scenario
from faultlab.wording import counted, describe_ranks, limit, listed, quoted, rank_numbers

_NEAREST = 5


def fired(scenario: Scenario, launch: Launch) -> list[bool]:
    """For each fault of one launch's scenario, whether it fired on every rank that it names."""
    return [_missed(scenario, launch, index) is None for index in range(len(scenario.faults))]


def took_place(scenario: Scenario, launch: Launch) -> bool:
    """Whether each fault acted somewhere, if not on all its ranks."""
    all_fired = len({firing.index for firing in launch.firings}) == len(scenario.faults)
    return all_fired and not launch.blind and not any(_idle_aborts(scenario, launch))


def never_fired(scenario: Scenario, launch: Launch) -> Iterator[str]:
    for index in range(len(scenario.faults)):
        if (missed := _missed(scenario, launch, index)) is not None:
            yield _never_fired(scenario, launch, scenario.faults[index], missed)


def doubts(scenario: Scenario, launch: Launch) -> Iterator[str]:
    yield from launch.blind
    yield from never_fired(scenario, launch)
    yield from _idle_aborts(scenario, launch)
    yield from _unclean_exits(scenario, launch)
    yield from _pointless_holds(scenario, launch)
    yield from _unapplied_corruptions(scenario, launch)
    yield from _other_size(scenario, launch) if scenario.command else _absent_ranks(scenario, launch)
    yield from _not_distributed(scenario, launch)


def _scope(launch: Launch, fault: Fault) -> list[Process]:
    """The processes in which a fault could fire, whatever their rank."""
    role = "launcher" if fault.rank is None else "rank"
    return [
        process
        for process in launch.processes
        if process.role == role
        and fault.launcher in (None, process.launcher)
        and (role == "launcher" or fault.attempt in (None, process.attempt))
    ]


def _missed(scenario: Scenario, launch: Launch, index: int) -> set[int] | None:
    """The ranks on which a fault did not fire, which may be unknown; None if it fired wherever it should."""
    fault = scenario.faults[index]
    reached = {firing.process.rank for firing in launch.firings if firing.index == index}
    if fault.rank == "all" and fault.action.hits_all_at_once and reached:
        return None
    if fault.rank != "all":
        wanted = set(fault.rank or ())
    elif scenario.command:
        wanted = {process.rank or 0 for process in _scope(launch, fault)}
    else:
        wanted = set(range(scenario.ranks))
    if fault.rank == "all" and fault.group:
        wanted &= set(fault.group)
    elif fault.rank == "all":  # the ranks of two commands can have the same numbers
        struck = {firing.process.launcher for firing in launch.firings if firing.index == index}
        reached -= {process.rank for process in _scope(launch, fault) if process.launcher not in struck}
    return None if reached and wanted <= reached else {rank for rank in wanted if rank not in reached}


def _never_fired(scenario: Scenario, launch: Launch, fault: Fault, missed: set[int]) -> str:
    said = f"the fault {fault.describe()} never fired" + (f" on {rank_numbers(missed)}" if missed else "")
    there = [process for process in _scope(launch, fault) if fault.rank is None or process.rank in missed]
    fired_ids = {scenario.faults[firing.index].id for firing in launch.firings}
    if fault.follows is not None and fault.follows not in fired_ids:
        return f"{said}: it follows {quoted(fault.follows)}, which never fired"
    if not there:
        return f"{said}: no such process appeared"
    hit = {firing.process for firing in launch.firings if scenario.faults[firing.index] is fault}
    process = max(there, key=lambda process: (process not in hit, len(process.calls)))
    if fault.at is None:
        return f"{said}: {process.name} had ended by then"
    return f"{said}: {_reached(fault, fault.at, process)}"


def _reached(fault: Fault, point: str, process: Process) -> str:
    if point in process.unresolved:
        near = listed(process.unresolved[point], "or")
        return f"{point} names nothing that {process.name} loaded" + (f"; did you mean {near}?" * bool(near))
    counts = Counter(call.op for call in process.calls)
    if arrivals := sum(covers(point, call.op, call.detail.get("to")) for call in process.calls):
        return f"{process.name} reached {point} {counted(arrivals, 'time')}{_why_not(fault, point, process)}"
    others = [op for op, _ in counts.most_common() if op not in ("start", "exit")]
    nearest = list(dict.fromkeys(difflib.get_close_matches(point, others) + others))[:_NEAREST]
    points = listed([f"{op} ({counted(counts[op], 'time')})" for op in nearest])
    return f"{process.name} never reached {point}" + (f"; it reached {points}" if points else "")


def _why_not(fault: Fault, point: str, process: Process) -> str:
    if fault.key:
        arrivals = (call for call in process.calls if covers(point, call.op))
        keys = dict.fromkeys(key for call in arrivals for key in call.detail.get("keys", ()))
        return f", with keys such as {listed([quoted(key) for key in list(keys)[-_NEAREST:]])}"
    conditions = {
        f"on the group of {rank_numbers(fault.group or ())}": fault.group,
        f"after {quoted(fault.follows)} fired": fault.follows,
        "in a rank that has child processes": fault.effect.on_children,
        "seen blocked": fault.when == "blocked",
        "completed": fault.when == "after",
        f"{fault.bytes} bytes long": fault.bytes and counts_bytes(point),
        f"followed by {fault.bytes} bytes on its links": fault.bytes and not counts_bytes(point),
        f"still running {limit(fault.later)} later": fault.later,
    }
    unmet = [text for text, applies in conditions.items() if applies]
    return f", but the fault needs arrival {fault.nth}" + (f" to be {listed(unmet)}" if unmet else "")


def _idle_aborts(scenario: Scenario, launch: Launch) -> Iterator[str]:
    for index, fault in enumerate(scenario.faults):
        if fault.effect.aborts:
            aborted = {process for f in launch.firings if f.index == index for process in f.targets}
            met = {abort.process for abort in launch.aborts if abort.fault == index and abort.waits}
            if idle := aborted - met:
                yield (
                    f"the fault {fault.describe()} met no waiter on {describe_ranks(idle)}; "
                    "use `when: blocked`, and hold a peer back with a `hang` or `delay`"
                )


def _pointless_holds(scenario: Scenario, launch: Launch) -> Iterator[str]:
    for firing in launch.firings:
        fault, process = scenario.faults[firing.index], firing.process
        if not fault.effect.holds or any(p.rank_identity != process.rank_identity for p in launch.ranks):
            continue
        if not firing.is_aside and all(call.thread == firing.thread for call in process.calls):
            yield (
                f"nothing could race with the fault {fault.describe()}: there was no other rank, and no "
                "other thread reached a point; run two or more ranks"
            )
            return


def _unapplied_corruptions(scenario: Scenario, launch: Launch) -> Iterator[str]:
    """The rank says why where it can. An optimizer may also never call the closure that it was given."""
    for firing in () if launch.blind else launch.firings:
        if (fault := scenario.faults[firing.index]).effect.corrupts and not firing.damaged:
            yield f"the fault {fault.describe()} changed no tensor on {firing.process.name}"


def _unclean_exits(scenario: Scenario, launch: Launch) -> Iterator[str]:
    remained: dict[str, list[Process]] = {}
    for process in launch.processes:
        if process.leaving and process.leaving.how == "injected" and process.leaving.remained:
            remained.setdefault(listed(process.leaving.remained), []).append(process)
    for what, processes in remained.items():
        yield f"`do: exit` could not clean up {describe_ranks(processes)} in its grace; there remained {what}"


def _absent_ranks(scenario: Scenario, launch: Launch) -> Iterator[str]:
    if absent := set(range(scenario.ranks)) - {process.rank for process in launch.ranks}:
        yield f"{rank_numbers(rank for rank in absent if rank is not None)} never started"


def _other_size(scenario: Scenario, launch: Launch) -> Iterator[str]:
    """An elastic job has several sizes, and jobs that run side by side have a total too."""
    sizes = sorted({process.world_size or 0 for process in launch.ranks})
    is_stated = "ranks" in scenario.model_fields_set
    if is_stated and sizes and scenario.ranks not in (*sizes, len(launch.last_attempts)):
        yield (
            f"the scenario says `ranks: {scenario.ranks}`, but the command ran with a world size of "
            f"{listed([str(size) for size in sizes])}; a command starts its own ranks, so remove `ranks`"
        )


def _not_distributed(scenario: Scenario, launch: Launch) -> Iterator[str]:
    sizes = {member.size for group in launch.groups for member in group.members.values() if member.ready}
    if scenario.command:
        if not sizes and not _was_kept_from_forming(scenario, launch):
            yield "no rank below the command ever formed a process group"
        elif sizes == {1}:
            yield "the ranks trained alone: no process group had more than one member"
        return
    has_met = max(sizes, default=0) > 1 or _share_a_store(launch)
    if len(launch.ranks) > 1 and not has_met and (sizes or not _was_kept_from_forming(scenario, launch)):
        yield (
            f"the {len(launch.ranks)} ranks never met in a process group or at a store; "
            "call init_process_group, or set `ranks: 1` for a program that is not distributed"
        )


def _share_a_store(launch: Launch) -> bool:
    users = Counter(address for rank in launch.ranks for address in {store.address for store in rank.stores})
    return max(users.values(), default=0) > 1


def _was_kept_from_forming(scenario: Scenario, launch: Launch) -> bool:
    """Whether a fault struck a job of several that was on its way to a group, and no rank did without one."""
    harmed = any(not scenario.faults[firing.index].is_benign for firing in launch.firings)
    met = {call.process for call in launch.calls if call.op.partition(".")[0] in ("init", "connect", "store")}
    several = any((p.world_size or 0) > 1 for p in launch.ranks) or len({p.launcher for p in met}) > 1
    did_without = any(p.exit and p.exit.code == 0 and p not in met for p in launch.ranks)
    return harmed and bool(met) and several and not did_without
