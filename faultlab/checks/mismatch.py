"""The `mismatch` check: members of a group issued different collectives, or disagreed on creating the group.

The members' collectives are compared position by position, on one aspect after another: the operation, its
arguments, then its shapes. Only the first difference in a group counts, because the members are out of step
after it. Calls that were issued after the group had failed are not compared. `analysis.stray_calls` looks for
the line to change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from faultlab.c10d.errors import is_refusal
from faultlab.c10d.wrappers import WRAPPERS
from faultlab.checks.analysis.endings import is_clean
from faultlab.checks.analysis.facts import LaunchFacts, Results, merged
from faultlab.checks.analysis.order import Lane, completed
from faultlab.checks.analysis.stray_calls import (
    Stray,
    is_hidden,
    line_in_handler,
    stray_call,
    unanswered_call,
)
from faultlab.checks.hints import clash_hint, stray_hint
from faultlab.findings import Finding
from faultlab.grouping import grouped, minority
from faultlab.history.model import Abort, Call, Group, Process
from faultlab.protocol.events import Site
from faultlab.protocol.points import COLLECTIVES
from faultlab.wording import at, call_at, clipped, describe_ranks, listed, rank_numbers

_Aspect = tuple[str, Callable[[Call], Hashable]]  # its name, and a function that describes it for a call
_ARGUMENTS = {"root": "root", "dtype": "dtype", "reduction": "reduce"}
_EVERY_RANK = (
    "Every rank must call new_group for every group, in the same order, even one that it is no member of; "
    "or pass use_local_synchronization=True."
)
_UNEQUAL_AGENTS = (
    "With TORCH_ELASTIC_WORKER_IDENTICAL=1 each agent assumes that all have as many workers as it has."
)


def check(facts: LaunchFacts) -> Results:
    yield from _world_sizes(facts)
    yield from _new_groups(facts)
    broken_at: dict[Group | None, float] = {}
    for group, t in _failures(facts):
        broken_at[group] = min(t, broken_at.get(group, t))
    findings = (
        _first_clash(facts, lane, broken_at[lane[0]]) or _unanswered(facts, lane)
        for lane in facts.order.collectives
    )
    # The same line going wrong in every subgroup is one mistake.
    yield from map(merged, grouped(filter(None, findings), lambda finding: finding.signature))


def _failures(facts: LaunchFacts) -> Iterator[tuple[Group | None, float]]:
    """Yield each time at which a group failed or lost a member. Later calls come from error handlers."""
    launch = facts.launch
    for wait in launch.waits:
        # An exception raised in place of a call, or for its arguments, does the group no harm.
        if wait.ended in ("raised", "aborted") and not (wait.call.left_out or is_refusal(wait.error or "")):
            yield wait.call.group, facts.end_of(wait)
    yield from ((abort.group, abort.t) for abort in launch.aborts if _takes_effect(abort))
    for firing in launch.firings:
        if firing.call and facts.fault(firing).effect.replaces_call == "timeout":
            yield firing.call.group, firing.t
    # The harness hears of an exit later than the peers do.
    deaths = {p: f.t for f in launch.firings if facts.fault(f).effect.ends_process for p in f.targets}
    for group in launch.groups:
        yield group, min(deaths.get(m.process) or facts.gone_at(m.process) for m in group.members.values())


def _takes_effect(abort: Abort) -> bool:
    """Return whether an abort breaks its group. torch's own abort does nothing to gloo."""
    return abort.via == "faultlab" or (abort.group is not None and abort.group.is_queued)


def _first_clash(facts: LaunchFacts, lane: Lane, broken_at: float) -> Finding | None:
    """Return a finding for the first position at which the members of a group differ."""
    order, group = facts.order, lane[0]
    for position, row in enumerate(zip_longest(*order.collectives[lane].values())):
        calls = [call for call in row if call]
        op, detail = calls[0].op, calls[0].detail
        if op != "all_to_all" and all(call.op == op and call.detail == detail for call in calls):
            continue
        met = [call for call in calls if call.t < broken_at or completed(call)]
        if len(met) < 2:
            continue
        for name, describe in _aspects(facts, met):
            versions = {describe(call) for call in met} - {None}
            if len(versions) > 1:
                # Calls after the failure were never paired, but they show what most of the group meant to do.
                voters = [call for call in calls if describe(call) in versions]
                return _disagreement(
                    facts,
                    {call: str(describe(call)) for call in voters},
                    name,
                    f"as collective {position + 1} of the group of {rank_numbers(group.ranks)}",
                    omitted=order.omitted.get(group, ()),
                    stray=stray_call(calls, (_row(facts, lane, n) for n in reversed(range(position)))),
                )
    return None


def _row(facts: LaunchFacts, lane: Lane, position: int) -> list[Call]:
    return [calls[position] for calls in facts.order.collectives[lane].values() if position < len(calls)]


def _unanswered(facts: LaunchFacts, lane: Lane) -> Finding | None:
    """Report a wrapper's collective that failed because the other members went on without it.

    The hang or the crash is reported anyway, but on a line that shows no collective.
    """
    group, issued = lane[0], facts.order.collectives[lane]
    counts = {member.process: len(issued.get(member.process, ())) for member in group.members.values()}
    position = min(counts.values())
    row = _row(facts, lane, position)
    absent = [process for process, count in counts.items() if count == position]
    if not (row and facts.is_harmless and is_hidden(row[0])):
        return None
    has_failed = any(wait.ended != "completed" for call in row for wait in call.waits)
    if not (has_failed and all(_went_on(facts, process, group) for process in absent)):
        return None
    if not (stray := unanswered_call(row, absent)):
        return None
    return facts.finding(
        "mismatch",
        f"{_issued(row, row[0].op)}, and {describe_ranks(absent)} went on without it",
        code="collective-on-some-ranks",
        blame=stray.blame,
        t=min(call.t for call in row),
        processes=counts,
        culprits=stray.processes,
        calls=row,
        op=stray.call.op,
        site=stray.line,
        kind="collective-on-some-ranks",
        hint=stray_hint(stray),
    )


def _went_on(facts: LaunchFacts, process: Process, group: Group) -> bool:
    """Return whether a process finished, or got stuck in the teardown or in a collective of another group."""
    stuck = next((wait.call for wait in facts.waits[process] if wait.ended != "completed"), None)
    if stuck and (stuck.op == "destroy" or (stuck.op in COLLECTIVES and stuck.group is not group)):
        return not process.error or process.error.origin == "communication"
    return bool(process.exit and not process.exit.ended_as and is_clean(process, process.exit))


def _issued(calls: list[Call], what: str) -> str:
    """Say who issued an operation and where, and what is behind it if that line shows none."""
    call = calls[0]
    wrapper, signal = WRAPPERS.get(call.detail.get("by", "")), call.detail.get("handler")
    text = f"{describe_ranks(c.process for c in calls)} issued {clipped(what)}{at(call.site, call.library)}"
    if wrapper:
        text += f" ({wrapper.what})"
    return f"{text} in a {signal} handler" if signal else text


def _aspects(facts: LaunchFacts, calls: list[Call]) -> list[_Aspect]:
    aspects: list[_Aspect] = [("operation", lambda call: call.op)]
    if calls[0].op.endswith("barrier") or any(call.op != calls[0].op for call in calls):
        return aspects
    aspects += [(name, _argument(name, key)) for name, key in _ARGUMENTS.items()]
    if calls[0].op == "all_to_all" and (len(_variants(calls)) > 1 or any(map(_is_uneven, calls))):
        return [*aspects, *_all_to_all_aspects(facts, calls)]
    return [*aspects, ("shape", _shape(calls))]


def _argument(name: str, key: str) -> Callable[[Call], str | None]:
    return lambda call: None if call.detail.get(key) is None else f"{call.op} with {name} {call.detail[key]}"


def _variants(calls: list[Call]) -> set[str | None]:
    return {call.detail.get("variant") for call in calls}


def _shape(calls: list[Call]) -> Callable[[Call], str | None]:
    """Return the function that describes the shapes on which these calls must agree.

    Inputs are compared as a rule. But only a scatter's root has inputs, and in an uneven all_gather only the
    outputs are alike.
    """
    uneven = calls[0].op == "all_gather" and all(len(set(_sizes(call, "out_shapes"))) > 1 for call in calls)
    key = "out_shapes" if calls[0].op == "scatter" or uneven else "shapes"
    # The list and the flat variant of an operation lay the same data out differently.
    flat = len(_variants(calls)) > 1

    def describe(call: Call) -> str | None:
        shapes = call.detail.get(key)
        if not shapes:
            return None
        if flat:
            return f"{call.op} of {sum(_sizes(call, key))} elements"
        return f"{call.op} of shape {', '.join(str(list(shape)) for shape in shapes)}"

    return describe


def _sizes(call: Call, key: str) -> list[int]:
    return [prod(shape) for shape in call.detail.get(key) or ()]


def _is_uneven(call: Call) -> bool:
    return bool(call.detail.get("splits") or call.detail.get("out_splits")) or len(_sizes(call, "shapes")) > 1


def _portions(call: Call, prefix: str, size: int) -> list[int] | None:
    """Return how many elements an all_to_all sends to each member or, with "out_", expects from each."""
    sizes, splits = _sizes(call, f"{prefix}shapes"), call.detail.get(f"{prefix}splits") or [1] * size
    if len(sizes) == 1:
        sizes = [sizes[0] * split // (sum(splits) or 1) for split in splits]
    return sizes if len(sizes) == size else None


def _all_to_all_aspects(facts: LaunchFacts, calls: list[Call]) -> list[_Aspect]:
    """Find a receiver that expects a different portion than its sender sends. Portions may be uneven."""
    size = calls[0].group.size if calls[0].group else 0
    indices = {call: facts.order.index(call) for call in calls}
    indexed = [(index, call) for call, index in indices.items() if index is not None and index < size]
    expected = {call: _portions(call, "out_", size) for call in calls}
    for source, sender in indexed:
        sent = _portions(sender, "", size)
        for target, receiver in indexed:
            wanted = expected[receiver]
            if sent and wanted and source != target and sent[target] != wanted[source]:
                words = {
                    sender: f"all_to_all sending {sent[target]} elements to {receiver.process.name}",
                    receiver: f"all_to_all expecting {wanted[source]} elements from {sender.process.name}",
                }
                return [("shape", words.get)]
    return []


def _world_size(call: Call) -> int | None:
    members = call.group.members.values() if call.group else ()
    size = next((member.size for member in members if member.call is call), call.detail.get("world_size"))
    return size if size and size > 0 else call.process.world_size


def _store(call: Call) -> str | None:
    if call.group:
        return call.group.store
    return next((store.address for store in reversed(call.process.stores) if store.t >= call.t), None)


def _world_sizes(facts: LaunchFacts) -> Iterator[Finding]:
    """Compare the world sizes of inits that tried to meet. A restart or a second init may change the size."""
    inits = (call for call in facts.launch.calls if call.op == "init" and call.waits)
    sizes = {call: size for call in inits if (size := _world_size(call)) and _store(call)}
    for alike in grouped(sizes, lambda call: (_store(call), call.nth, call.process.attempt)):
        if len({sizes[call] for call in alike}) == 1:
            continue
        clashing = [
            a for a in alike if any(sizes[a] != sizes[b] and _tried_to_meet(facts, a, b) for b in alike)
        ]
        if clashing:
            identical = "TORCH_ELASTIC_WORKER_IDENTICAL" in str([facts.scenario.env, facts.scenario.command])
            met = [a for a in alike if any(_tried_to_meet(facts, a, b) for b in clashing)]
            yield _disagreement(
                facts,
                {call: f"init with world size {sizes[call]}" for call in met},
                "world size",
                "on one store",
                hint=_UNEQUAL_AGENTS if identical else None,
            )


def _tried_to_meet(facts: LaunchFacts, call: Call, other: Call) -> bool:
    if call.group and other.group and call.group.prefix != other.group.prefix:
        return False
    return max(call.t, other.t) <= min(facts.end_of(call.waits[-1]), facts.end_of(other.waits[-1]))


def _new_groups(facts: LaunchFacts) -> Iterator[Finding]:
    """Compare the new_group calls in order, as torch names a group by how many came before it since init."""
    worlds: dict[Process, Group | None] = {}
    made: dict[Group, dict[Process, list[Call]]] = defaultdict(lambda: defaultdict(list))
    omitted = []
    for call in (call for call in facts.launch.calls if call.op in ("init", "new_group")):
        if call.op == "init":
            worlds[call.process] = call.group
        elif call.left_out:
            omitted.append(call)
        elif (world := worlds.get(call.process)) and not call.detail.get("local"):
            made[world][call.process].append(call)
    for world, by_process in made.items():
        for position, row in enumerate(zip_longest(*by_process.values())):
            members = {call: frozenset(call.detail.get("ranks") or world.ranks) for call in row if call}
            if len(set(members.values())) > 1:
                versions = {call: f"new_group of {rank_numbers(ranks)}" for call, ranks in members.items()}
                occasion = f"as their new group number {position + 1}"
                yield _disagreement(facts, versions, "members", occasion, omitted=omitted, hint=_EVERY_RANK)
                break


_MOST_SIDES = 3  # More versions than this make a sentence unreadable.


class _Cause(NamedTuple):
    """What the history shows of why the ranks disagreed."""

    code: str = "mismatch"
    culprits: Sequence[Process] = ()
    blame: tuple[Site | None, Site | None] = (None, None)
    call: Call | None = None  # the call that is to blame


def _cause(calls: list[Call], sides: list[list[Call]], stray: Stray | None) -> _Cause:
    """Blame a call in a signal handler, or else the minority. Only a wrapper's stray call breaks a tie."""
    in_handler = [call for call in calls if "handler" in call.detail]
    if 0 < len(in_handler) < len(calls):
        first = in_handler[0]
        culprits = [call.process for call in in_handler]
        return _Cause(
            code="collective-in-handler",
            culprits=culprits,
            blame=line_in_handler(first, first.process.calls),
            call=first,
        )
    culprits = [call.process for call in minority(sides)]
    if not (stray and stray.is_blamed):
        return _Cause(culprits=culprits)
    if not culprits and is_hidden(stray.call):
        culprits = stray.processes
    return _Cause(code="collective-on-some-ranks", culprits=culprits, blame=stray.blame, call=stray.call)


def _disagreement(
    facts: LaunchFacts,
    versions: dict[Call, str],
    aspect: str,
    occasion: str,
    *,
    omitted: Iterable[Call] = (),
    stray: Stray | None = None,
    hint: str | None = None,
) -> Finding:
    """Build the finding for ranks that should all have made the same call, and did not.

    If a fault made some ranks leave a call out, they are the culprits. Otherwise `_cause` decides.
    """
    calls = sorted(versions, key=lambda call: call.process.id)
    sides = sorted(grouped(calls, versions.__getitem__), key=len)
    by_process = {call.process: call for call in calls}
    omissions = [c for c in omitted if c.process in by_process and c.t < by_process[c.process].t]
    skippers = {omission.process for omission in omissions}
    earlier, before = list[Call](), ""
    if 0 < len(skippers) < len(calls):
        cause, stray, earlier = _Cause(culprits=list(skippers)), None, omissions
        sides.sort(key=lambda side: side[0].process not in skippers)
        before = f"{describe_ranks(skippers)} left out {call_at(omissions[0])}; then "
    else:
        cause = _cause(calls, sides, stray)
    if stray and stray.call.t < by_process.get(stray.call.process, stray.call).t:
        earlier = stray.calls
        before = f"{_issued(earlier, stray.call.op)}, which paired with a call from another line; then "
    parts = [_issued(side, versions[side[0]]) for side in sides]
    rest = parts[1:] if len(parts) <= _MOST_SIDES else ["others differed too", parts[-1]]
    first = cause.call or min(calls, key=lambda call: (call.op, str(call.site)))
    return facts.finding(
        "mismatch",
        f"{before}{parts[0]} where {listed(rest)}, {occasion}",
        code=cause.code,
        blame=cause.blame,
        t=min(call.t for call in calls),
        processes=by_process,
        culprits=cause.culprits,
        calls=earlier + calls,
        op=first.op,
        site=cause.blame[0] or first.site,
        kind=cause.code if cause.call else aspect,  # What a wrong call clashes with is a matter of chance.
        detail=parts if len(parts) > _MOST_SIDES else (),
        hint=hint or clash_hint(calls, stray, are_unrelated=aspect in ("operation", "shape")),
    )
