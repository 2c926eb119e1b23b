"""Works out how to start a job on two nodes, and with another number of ranks.

faultlab can tell its own ranks, torch's elastic agent and `srun` where and how many ranks to start. A program
that starts its ranks itself has to be told by its own options. Their names only give a guess, and the run
then shows whether the ranks were really started so.
"""

from __future__ import annotations

import re
from typing import Any

from faultlab.audit.options import options_of, with_values, words_for
from faultlab.audit.profile import Profile
from faultlab.protocol.options import Option
from faultlab.system.sockets import LOOPBACK

_NODES = "(num|n)?nodes|num(machines|hosts)|worldsize"
_NODE_NUMBER = "(node|machine|host)?rank|nodeid|nr"
_RANKS = "(num|n)?(gpus?|devices|procs?|processes)(pernode)?|worldsize"
# Lightning reads these, as does `init_process_group` by default.
_VARIABLES = {"NODE_RANK": "${node}", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": "${port.master}"}


def world_size(profile: Profile) -> int:
    return len(profile.launch.last_attempts)


def starts_own_ranks(profile: Profile) -> bool:
    """Return whether the ranks are started by the program itself, as with `mp.spawn`."""
    ranks = profile.launch.ranks
    return not all(rank.is_elastic or rank.parent is None or rank.is_top for rank in ranks)


def on_nodes(profile: Profile, *, is_repeated: bool = False) -> dict[str, Any] | None:
    """Return the keys that spread the job over the fewest nodes that divide it evenly, if any are known.

    With `is_repeated`, each of two nodes gets as many ranks as the whole job has.
    """
    scenario, size = profile.run.scenario, world_size(profile)
    if profile.launch.nodes > 1:
        return {}
    if len(scenario.command) > 1:
        return {"nodes": len(scenario.command)}
    nodes = 2 if is_repeated else next(count for count in range(2, size + 1) if size % count == 0)
    keys: dict[str, Any] = {"nodes": nodes, "ranks": size * nodes if is_repeated else size}
    if not starts_own_ranks(profile):
        return keys
    if not (count := _options(profile, _NODES, 1)):
        return None
    values: list[tuple[Option, object]] = [(count[0], nodes)]
    values += [(option, "${node}") for option in _options(profile, _NODE_NUMBER, 0)]
    values += [(option, keys["ranks"] // nodes) for option in _options(profile, _RANKS, size)]
    return keys | with_values(scenario, values) | {"env": _VARIABLES | scenario.env}


def words_for_size(profile: Profile, size: int) -> tuple[str, ...] | None:
    """Return the arguments that the job needs to start this many ranks, or None if no way is known."""
    if not starts_own_ranks(profile):
        return ()
    options = _options(profile, _RANKS, world_size(profile))
    words = tuple(word for option in options for word in words_for(option, size))
    return words if words or profile.run.scenario.gpus else None  # It may count the GPUs.


def hosts_for_size(profile: Profile, size: int) -> tuple[int, ...] | None:
    """Return the hosts for this many ranks, if the job's batch script cannot keep its number of nodes.

    That is so if it has `srun` start one rank on each node, or if there would be more nodes than ranks.
    """
    launch = profile.launch
    are_tasks = all(rank.is_top and rank.parent is not None for rank in launch.ranks)
    has_one_each = are_tasks and launch.nodes == world_size(profile)
    is_short = launch.nodes > size and not profile.run.scenario.nodes
    is_slurm = profile.run.scenario.scheduled_by == "slurm"
    return tuple(range(size)) if is_slurm and (has_one_each or is_short) else None


def _options(profile: Profile, pattern: str, value: int) -> list[Option]:
    return [
        option
        for option in options_of(profile.run)
        if re.fullmatch(pattern, re.sub("[-_]", "", option["name"].rpartition(".")[2].lower()))
        if str(option["value"]) == str(value)
    ]
