"""Finds the reasons why a run proves nothing, whatever the checks say about it.

`deviations` reports that the scenario did not take place as written: a fault never fired or had no effect, or
the job was not the distributed job that the scenario describes. `unobserved` reports that a process may have
blocked, or used a store, where faultlab could not see it.
"""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator
from math import inf

from faultlab.c10d import backends
from faultlab.checks.analysis.deadlines import overdue
from faultlab.checks.analysis.facts import LaunchFacts, eligible_processes, missed_ranks
from faultlab.findings import Untested
from faultlab.grouping import by_key
from faultlab.history.model import Call, Form, History, Launch, Process, Wait
from faultlab.protocol.points import (
    COLLECTIVES,
    POINT_TO_POINT,
    counts_bytes,
    covers,
    is_on_files,
    path_of,
    point_of,
)
from faultlab.scenario import Fault, Scenario
from faultlab.wording import (
    FILE_VERBS,
    at,
    call_at,
    counted,
    describe_ranks,
    limit,
    listed,
    measured,
    quoted,
    rank_numbers,
)

_MOST_SUGGESTIONS = 5  # points or keys that a message offers in place of the one that was never reached
_MOST_FILES = 8
_MOST_COMPARED = 2000  # A data loader may read millions of files, and comparing a name with a glob is slow.
_ASIDE = frozenset({"importlib", "compiler", "cache"})  # These mark the file operations of a library.


def took_place(scenario: Scenario, launch: Launch) -> bool:
    """Return whether every fault acted somewhere, even if not on all of its ranks."""
    all_fired = len({firing.index for firing in launch.firings}) == len(scenario.faults)
    are_idle = any(_idle_aborts(scenario, launch)) or any(each.why_undamaged for each in launch.firings)
    return all_fired and not (launch.blind or are_idle)


def out_of_memory(history: History) -> Untested | None:
    """Say so if the memory ran out in a launch or in a baseline. Whatever followed is not the job's bug."""
    launches = (launch for run in (history, *history.baselines) for launch in run.launches)
    event = next((launch.out_of_memory for launch in launches if launch.out_of_memory), None)
    if event is None:
        return None
    if not event["available"]:
        message = "the machine ran out of memory, and the run was ended"
    else:
        used, left = event["used"] / 2**30, event["available"] / 2**30
        message = (
            f"the run was stopped, as it had taken {used:.1f} GiB of memory and only {left:.1f} GiB were left"
        )
    return Untested("out-of-memory", f"{message}; make the model or the batch smaller, or free some memory")


def never_fired(scenario: Scenario, launch: Launch) -> Iterator[str]:
    """Yield an explanation for each fault that did not fire on all of its ranks."""
    for index, fault in enumerate(scenario.faults):
        missed = missed_ranks(scenario, launch, index)
        if missed is not None:
            yield _why_never_fired(scenario, launch, fault, missed)


def deviations(scenario: Scenario, launch: Launch) -> Iterator[Untested]:
    """Yield each way in which a launch did not take place as its scenario says."""
    wrong_ranks = _wrong_world_size if scenario.command else _absent_ranks
    for code, messages in (
        ("not-observed", launch.blind),
        ("fault-not-fired", never_fired(scenario, launch)),
        ("fault-without-effect", _idle_aborts(scenario, launch)),
        ("unclean-exit", _unclean_exits(launch)),
        ("fault-without-effect", _pointless_holds(scenario, launch)),
        ("fault-without-effect", _unapplied_corruptions(scenario, launch)),
        ("wrong-ranks", wrong_ranks(scenario, launch)),
        ("not-distributed", _not_distributed(scenario, launch)),
        ("not-spread", _not_spread(scenario, launch)),
    ):
        yield from (Untested(code, message) for message in messages)


def _why_never_fired(scenario: Scenario, launch: Launch, fault: Fault, missed: set[int]) -> str:
    headline = f"the fault {fault.describe()} never fired" + (f" on {rank_numbers(missed)}" if missed else "")
    candidates = [
        process
        for process in eligible_processes(launch, fault)
        if fault.rank is None or process.rank in missed
    ]
    fired_ids = {scenario.faults[firing.index].id for firing in launch.firings}
    if fault.follows is not None and fault.follows not in fired_ids:
        return f"{headline}: it follows {quoted(fault.follows)}, which never fired"
    if not candidates:
        return f"{headline}: no such process appeared"
    hit = {firing.process for firing in launch.firings if scenario.faults[firing.index] is fault}
    process = max(candidates, key=lambda process: (process not in hit, len(process.calls)))
    if fault.at is None:
        return f"{headline}: {process.name} had ended by then"
    return f"{headline}: {_what_was_reached(launch, fault, fault.at, process)}"


def _what_was_reached(launch: Launch, fault: Fault, point: str, process: Process) -> str:
    if point in process.unresolved:
        near = listed(process.unresolved[point], "or")
        suggestion = f"; did you mean {near}?" if near else ""
        return f"{point} names nothing that {process.name} loaded{suggestion}"
    counts = Counter(call.op for call in process.calls)
    if arrivals := sum(covers(point, call.op, call.detail.get("to")) for call in process.calls):
        unmet = _unmet_conditions(fault, point, process)
        return f"{process.name} reached {point} {counted(arrivals, 'time')}{unmet}"
    if is_on_files(point):
        return f"{process.name} never reached {point}; {_files_reached(launch, point, process)}"
    others = [op for op, _ in counts.most_common() if op not in ("start", "exit")]
    nearest = list(dict.fromkeys(difflib.get_close_matches(point, others) + others))[:_MOST_SUGGESTIONS]
    points = listed([f"{op} ({counted(counts[op], 'time')})" for op in nearest])
    return f"{process.name} never reached {point}" + (f"; it reached {points}" if points else "")


def _files_reached(launch: Launch, point: str, process: Process) -> str:
    """Name the files of a rank's operations of this kind, and those that only other ranks had."""
    kind, glob = point_of(point), path_of(point) or ""
    assert kind
    calls = [
        call
        for call in launch.calls
        if covers(kind.name + "*" if glob else point, call.op)
        and (call.process is process or call.process.role == "rank")
    ]
    verb = FILE_VERBS.get(kind.name.removesuffix(":"), "changed")

    def paths_of(call: Call) -> list[str]:
        return [path for path in (path_of(call.op), call.detail.get("to")) if path]

    def named(of_calls: list[Call]) -> str:
        """A path that the glob nearly matches comes first, and a library's own files come last."""
        is_aside = {path: not _ASIDE.isdisjoint(c.detail) for c in of_calls for path in paths_of(c)}
        paths = list(is_aside)[:_MOST_COMPARED]
        paths.sort(key=lambda path: (is_aside[path], -difflib.SequenceMatcher(None, glob, path).ratio()))
        more = len(is_aside) - _MOST_FILES
        return listed([*paths[:_MOST_FILES], *([f"{more:,} more"] if more > 0 else [])])

    own = [call for call in calls if call.process is process]
    seen = {call.op for call in own}
    others = [call for call in calls if call.op not in seen]
    others = [call for call in others if covers(point, call.op, call.detail.get("to"))] or others
    text = f"it {verb} {named(own)}" if own else f"it {verb} nothing"
    return f"{text}; {describe_ranks(c.process for c in others)} {verb} {named(others)}" if others else text


def _unmet_conditions(fault: Fault, point: str, process: Process) -> str:
    if fault.key:
        arrivals = (call for call in process.calls if covers(point, call.op))
        keys = dict.fromkeys(key for call in arrivals for key in call.detail.get("keys", ()))
        return f", with keys such as {listed([quoted(key) for key in list(keys)[-_MOST_SUGGESTIONS:]])}"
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
        if not firing.spares_main_thread and all(call.thread == firing.thread for call in process.calls):
            yield (
                f"nothing could race with the fault {fault.describe()}: there was no other rank, and no "
                "other thread reached a point; run two or more ranks"
            )
            return


def _unapplied_corruptions(scenario: Scenario, launch: Launch) -> Iterator[str]:
    """Report a `corrupt` that changed nothing, as when an optimizer never calls its closure."""
    if launch.blind:  # The rank has already given a more exact reason.
        return
    for firing in launch.firings:
        fault = scenario.faults[firing.index]
        if fault.effect.corrupts and not firing.damaged:
            unchanged = f"the fault {fault.describe()} changed no tensor on {firing.process.name}"
            yield firing.why_undamaged or unchanged


def _unclean_exits(launch: Launch) -> Iterator[str]:
    exits = {p: p.leaving.remained for p in launch.processes if p.leaving and p.leaving.how == "injected"}
    for remained, processes in by_key(exits, exits.__getitem__).items():
        if remained:
            who = describe_ranks(processes)
            yield f"`do: exit` could not clean up {who} in its grace; there remained {listed(remained)}"


def _absent_ranks(scenario: Scenario, launch: Launch) -> Iterator[str]:
    started = {process.rank for process in launch.ranks}
    if absent := [rank for rank in range(scenario.ranks) if rank not in started]:
        yield f"{rank_numbers(absent)} never started"


def _wrong_world_size(scenario: Scenario, launch: Launch) -> Iterator[str]:
    """Report a stated `ranks` that is neither a world size of the job nor its total number of ranks."""
    sizes = sorted({process.world_size or 0 for process in launch.ranks})
    is_stated = "ranks" in scenario.model_fields_set
    if is_stated and sizes and scenario.ranks not in (*sizes, len(launch.last_attempts)):
        yield (
            f"the scenario says `ranks: {scenario.ranks}`, but the command ran with a world size of "
            f"{listed([str(size) for size in sizes])}; a command starts its own ranks, so remove `ranks`"
        )


def _not_distributed(scenario: Scenario, launch: Launch) -> Iterator[str]:
    sizes = {member.size for group in launch.groups for member in group.members.values() if member.ready}
    if launch.number > 1 and len(launch.ranks) == scenario.ranks == 1:
        return  # The job has been resized to one rank.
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


def _not_spread(scenario: Scenario, launch: Launch) -> Iterator[str]:
    """Report a command that has run a job of its own on each node, or all of its job on one."""
    is_apart = launch.groups and not any(group.spans_nodes for group in launch.groups)
    if (scenario.nodes or 1) > 1 and scenario.command and is_apart and not launch.firings:
        yield (
            f"no process group had ranks on two of the {scenario.nodes} nodes; a command that starts its "
            "ranks itself has to be told its node's number, which is ${node}"
        )


def _share_a_store(launch: Launch) -> bool:
    users = Counter(address for rank in launch.ranks for address in {store.address for store in rank.stores})
    return max(users.values(), default=0) > 1


def _was_kept_from_forming(scenario: Scenario, launch: Launch) -> bool:
    """Return whether a fault hit a job of several ranks on its way to a group, and no rank did without."""
    harmed = any(not scenario.faults[firing.index].is_harmless for firing in launch.firings)
    met = {call.process for call in launch.calls if call.op.partition(".")[0] in ("init", "connect", "store")}
    several = any((p.world_size or 0) > 1 for p in launch.ranks) or len({p.launcher for p in met}) > 1
    did_without = any(p.exit and p.exit.code == 0 and p not in met for p in launch.ranks)
    return harmed and bool(met) and several and not did_without


_WHY_UNSEEN = {
    None: "no wait for it was seen",
    "poll": "the program polled it",
    "callback": "the program had a callback on it",
    "then": "the program had a callback on it",
    "async": "any synchronization with the GPU would have waited for it",
}


def unobserved(facts: LaunchFacts) -> Iterator[Untested]:
    """Yield each expectation that cannot be judged because faultlab may have missed waits or store calls."""
    yield from _backends(facts)
    if facts.expect.unblocked_within is not None and "unblock" not in facts.expect.ignore:
        yield from _unseen_waits(facts, facts.expect.unblocked_within)


def _transports(launch: Launch) -> set[str]:
    """Return the names of the backends and other transports that were used. Old histories have none."""
    lists = {member.backend for group in launch.groups for member in group.members.values()}
    named = {backend.name for names in lists for backend in backends.listed_in(names)}
    return named.union(*(process.transports for process in launch.processes))


def _backends(facts: LaunchFacts) -> Iterator[Untested]:
    expect, used = facts.expect, _transports(facts.launch)
    has_nccl = any(group.is_queued for group in facts.launch.groups)
    has_nccl |= any(process.simulates_nccl for process in facts.launch.processes)
    if used and facts.scenario.backend == "nccl" and not has_nccl:
        yield Untested(
            "wrong-backend",
            f"the scenario has `backend: nccl`, but the program used only {listed(sorted(used))}; "
            "a script or command chooses its own backend in init_process_group",
        )
    outside_groups = {name for process in facts.launch.processes for name in process.transports}
    with_unseen_waits = {name for name in used if not backends.named(name).is_known} | outside_groups
    if unknown := _unknown_backends(facts.launch, with_unseen_waits):
        yield Untested(
            "unknown-backend",
            f"the program communicates over {listed(unknown)}, and faultlab does not know how that waits or "
            "fails; run it on gloo or NCCL",
        )
        return
    keys = []
    if expect.unblocked_within is not None and "unblock" not in expect.ignore:
        keys.append("unblocked_within")
    if (facts.launch.aborts or "abort_within" in expect.model_fields_set) and "abort" not in expect.ignore:
        keys.append("abort_within")
    if keys and with_unseen_waits:
        yield Untested(
            "unseen-wait",
            f"{listed(keys)} could not be judged: the program uses {listed(sorted(with_unseen_waits))}, "
            "and faultlab sees all waits only in gloo groups and in the NCCL groups that torch makes",
        )
    if expect.store_ops is not None and "store" not in expect.ignore and used - {"gloo"}:
        yield Untested(
            "not-observed",
            f"store_ops could not be judged: the program uses {listed(sorted(used - {'gloo'}))}, "
            "and faultlab sees all store calls only with gloo",
        )


def _unknown_backends(launch: Launch, suspects: set[str]) -> list[str]:
    """Return those of the suspects on which ranks have exchanged data. A mesh may have unused groups."""
    shared = (call for call in launch.calls if not (call.group and call.group.size == 1)) if suspects else ()
    return sorted(suspects & {call.detail.get("backend") for call in shared})


def _unseen_waits(facts: LaunchFacts, allowed_s: float) -> Iterator[Untested]:
    """Time each span of possible blocking as if it were a wait. A late span proves nothing either way."""
    spans = dict(_possible_waits(facts, allowed_s))
    # If an operation's own wait was late, `unblock` reports it.
    unseen = (
        late
        for late in overdue(facts, allowed_s, spans)
        if not any(overdue(facts, allowed_s, late.wait.call.waits))
    )
    worst = max(unseen, key=lambda late: late.blocked_s, default=None)
    if worst is None:
        return
    call, seconds = worst.wait.call, measured(worst.blocked_s)
    how = spans[worst.wait]
    if why := _WHY_UNSEEN.get(how):
        what = f"{call_at(call)} on {call.process.name} was in flight for up to {seconds}, and {why}"
        hint = "block only in wait() on its Work or future to have it timed"
    elif how == "stream":
        what = f"{call.process.name} may have waited for NCCL{at(call.site)} for up to {seconds}"
        hint = "faultlab could not look meanwhile, as the program held the GIL or had ended"
    else:
        what = f"{call.process.name} spent {seconds} waiting for {how}{at(call.site)}"
        hint = "faultlab does not see the operations behind that"
    yield Untested(
        "unseen-wait", f"unblocked_within ({limit(allowed_s)}) could not be judged: {what}; {hint}"
    )


def _possible_waits(facts: LaunchFacts, allowed_s: float) -> Iterator[tuple[Wait, str | None]]:
    """Yield each span in which a thread may have been blocked, as a wait, with its watch's `how`."""
    launch = facts.launch
    for watch in launch.watches:
        if watch.call is None:
            call = Call(watch.process, watch.how, watch.start, 1, Form(watch.site, watch.thread, {}))
            yield Wait(call, watch.start, watch.thread, None, None, watch.end), watch.how
        elif not (watch.how == "then" and watch.call in launch.awaited):
            # A program that gives up on a poll or a callback, and then waits, was blocked throughout.
            waits = (wait.end or inf for wait in watch.call.waits if wait.start > watch.start)
            end = _latest_end(facts, watch.call, min([watch.end or inf, *waits]), allowed_s)
            yield Wait(watch.call, watch.start, watch.thread, None, None, end), watch.how
    accounted = launch.awaited | {watch.call for watch in launch.watches}
    # A process that learns that a group has failed drops its other operations on that group.
    failed_waits = (wait for wait in launch.waits if wait.ended in ("raised", "aborted"))
    failures = by_key(failed_waits, lambda wait: (wait.process, wait.call.group))
    for call in launch.calls:
        how = "async" if call.detail.get("async") else None
        is_unseen = how or (not (call.waits or call in accounted) and _can_be_awaited_unseen(call))
        if is_unseen and not call.left_out:
            ends = (wait.end for wait in failures[call.process, call.group] if wait.end is not None)
            failed = next((t for t in ends if t > call.t), inf)
            end = _latest_end(facts, call, failed, allowed_s)
            yield Wait(call, call.t, call.thread, None, None, end), how


def _can_be_awaited_unseen(call: Call) -> bool:
    """Return whether a call has a future, which can be awaited unseen. A Python send or recv has none."""
    return call.op in COLLECTIVES or (call.op in POINT_TO_POINT and bool(call.detail.get("native")))


def _latest_end(facts: LaunchFacts, call: Call, latest: float, allowed_s: float) -> float | None:
    """Return the time by which an operation was over, or None if it may have lasted as long as its process.

    The end can be noticed long afterwards. But unless a fault interferes, an operation ends once all members
    have issued it.
    """
    leaving = call.process.leaving
    end = min(latest, call.done or inf, leaving.t if leaving else inf)
    counterparts = facts.order.counterparts(call)
    all_issued = len(counterparts) == len(facts.order.peers(call))
    if call.group and len(call.group.members) == call.group.size and all_issued:
        issued = max(other.t for other in [call, *counterparts])
        interfering = (
            f for f in facts.launch.firings if facts.fault(f).is_network or not facts.fault(f).is_harmless
        )
        if not any(firing.t < issued + allowed_s for firing in interfering):
            end = min(end, issued)
    return None if end == inf else end
