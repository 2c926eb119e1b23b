"""The environment that torchrun gives its workers.

faultlab reads these variables to recognize a worker, and sets them for the ranks that it starts itself.
"""

from __future__ import annotations

import os

from faultlab.protocol.nodes import node_of, share

# These tell a worker its place in the job.
PLACEMENT_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)

RUN_VARIABLE = "TORCHELASTIC_RUN_ID"

# One of these changes when torchrun gives its workers other ranks in a world of the same size.
ROUND_VARIABLES = ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT")


def is_torchrun_worker() -> bool:
    """Return whether this process is one of torchrun's workers, or descends from one."""
    return RUN_VARIABLE in os.environ


def worker_variables(
    rank: int, world_size: int, address: str, port: int | None, *, agent_store: bool, nodes: int = 1
) -> dict[str, str]:
    """Return the variables that torchrun sets for a worker of a job with no restarts.

    The store is at `address` and `port`. With `agent_store`, it is already running, so rank 0 starts none.
    """
    node = node_of(rank, world_size, nodes)
    local = share(world_size, nodes, node)
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "LOCAL_RANK": str(rank - local.start),
        "LOCAL_WORLD_SIZE": str(len(local)),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(nodes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        RUN_VARIABLE: "none",
        "TORCHELASTIC_USE_AGENT_STORE": str(agent_store),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
