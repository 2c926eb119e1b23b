"""mismatch, second half: ranks disagreed on creating a group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

from faultlab.checks.analysis.disagreement import disagreement
from faultlab.checks.analysis.facts import LaunchFacts, grouped
from faultlab.checks.finding import Finding
from faultlab.checks.words import rank_numbers
from faultlab.history.model import Call, Group, Process

_EVERY_RANK = (
    "Every rank must call new_group for every group, in the same order, even one that it is no member of; "
    "or pass use_local_synchronization=True."
)
_UNEQUAL_AGENTS = (
    "With TORCH_ELASTIC_WORKER_IDENTICAL=1 each agent assumes that all have as many workers as it has."
)


def check(facts: LaunchFacts) -> Iterator[Finding]:
    calls = [call for call in facts.launch.calls if call.op == "init" or call.op == "new_group"]
    yield from _world_sizes(facts, [call for call in calls if call.op == "init" and call.waits])
    yield from _new_groups(facts, calls)


def _world_size(call: Call) -> int | None:
    members = call.group.members.values() if call.group else ()
    size = next((member.size for member in members if member.call is call), call.detail.get("world_size"))
    return size if size and size > 0 else call.process.world_size


def _store(call: Call) -> str | None:
    if call.group:
        return call.group.store
    return next((store.address for store in reversed(call.process.stores) if store.t >= call.t), None)


def _world_sizes(facts: LaunchFacts, inits: list[Call]) -> Iterator[Finding]:
    """A restart or a second init may change the size, so only those that tried to meet are compared."""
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
            yield disagreement(
                facts,
                {call: f"init with world size {sizes[call]}" for call in met},
                "world size",
                "on one store",
                hint=_UNEQUAL_AGENTS if identical else None,
            )


def _tried_to_meet(facts: LaunchFacts, one: Call, other: Call) -> bool:
    if one.group and other.group and one.group.prefix != other.group.prefix:
        return False
    return max(one.t, other.t) <= min(facts.end_of(one.waits[-1]), facts.end_of(other.waits[-1]))


def _new_groups(facts: LaunchFacts, calls: list[Call]) -> Iterator[Finding]:
    """torch names a group by how many came before it in the life of the default group."""
    worlds: dict[Process, Group | None] = {}
    made: dict[Group, dict[Process, list[Call]]] = defaultdict(lambda: defaultdict(list))
    omitted = []
    for call in calls:
        if call.op == "init":
            worlds[call.process] = call.group
        elif call.left_out:
            omitted.append(call)
        elif (world := worlds.get(call.process)) and not call.detail.get("local"):
            made[world][call.process].append(call)
    for world, lines in made.items():
        for position, row in enumerate(zip_longest(*lines.values())):
            members = {call: frozenset(call.detail.get("ranks") or world.ranks) for call in row if call}
            if len(set(members.values())) > 1:
                versions = {call: f"new_group of {rank_numbers(ranks)}" for call, ranks in members.items()}
                occasion = f"as their new group number {position + 1}"
                yield disagreement(facts, versions, "members", occasion, omitted=omitted, hint=_EVERY_RANK)
                break
