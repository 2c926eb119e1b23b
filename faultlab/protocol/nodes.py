"""What a process is told about the simulated node that it runs on.

A *node* is a place in the job, numbered from 0. A *host* is the machine that takes that place in one launch,
with its own name, temporary folder and local disk. A relaunch may put other hosts in the same places.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Storage = Literal["shared", "local", "nfs"]
Scheduler = Literal["slurm", "kubernetes"]

NODE_VARIABLE = "FAULTLAB_NODE"  # a `Node`, as JSON
NODE_GPUS_VARIABLE = "FAULTLAB_NODE_GPUS"  # the number of simulated GPUs on this node, if that is special
# With local storage, each host's copy of the run's folder lies in this folder of it, under the host's number.
DISKS_FOLDER = ".faultlab-hosts"

# These names are reserved for loopback, so even a resolver that faultlab does not see sends them nowhere.
_HOST_NAME = re.compile(r"node(\d+)(?:\.localhost)?")


def host_name(host: int) -> str:
    return f"node{host}.localhost"


def host_of(name: object) -> int | None:
    """Return the number of the simulated host that has this name, or None for any other name."""
    found = _HOST_NAME.fullmatch(name) if isinstance(name, str) else None
    return int(found[1]) if found else None


def share(total: int, nodes: int, node: int) -> range:
    """Return the ranks of one node. If they do not divide evenly, the first nodes get one more."""
    each, extra = divmod(total, nodes)
    start = node * each + min(node, extra)
    return range(start, start + each + (node < extra))


def node_of(rank: int, total: int, nodes: int) -> int:
    return next((node for node in range(nodes) if rank in share(total, nodes, node)), 0)


@dataclass(frozen=True)
class Node:
    host: int | None = None  # This is None if the launch only has another world size.
    number: int = 0
    # The same command runs on this many nodes, so a launcher that is set up for one node has to join them.
    spread_over: int = 1
    port: int = 0  # where those launchers meet
    ranks: int | None = None  # the world size that the launchers are to start, if it is not their own
    replaced: dict[str, str | None] = field(default_factory=dict)  # the variables as they are with no nodes

    @property
    def as_variable(self) -> dict[str, str]:
        return {NODE_VARIABLE: json.dumps(vars(self))}


def node_in(env: Mapping[str, str] = os.environ) -> Node | None:
    return _parse(env[NODE_VARIABLE]) if NODE_VARIABLE in env else None


@functools.lru_cache(4)
def _parse(text: str) -> Node:
    return Node(**json.loads(text))


def as_without_nodes(env: Mapping[str, str]) -> Mapping[str, str]:
    """Undo what a node changes in the variables, and that an import is taken not to depend on."""
    if not (node := node_in(env)):
        return env
    restored = {**env, **node.replaced, NODE_VARIABLE: None}
    return {name: value for name, value in restored.items() if value is not None}
